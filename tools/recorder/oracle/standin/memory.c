// Device memory: addresses are handed out in order, and never reused.

#include "standin.h"

#define PAGE_SIZE (2 * MIB)
#define LOWEST_ADDRESS 0x100000000000ull
#define HIGHEST_ADDRESS 0x500000000000ull

typedef struct {
  uint64_t base, size;
  int live;
} Range;

static Range* ranges;
static size_t range_count;
static uint64_t handed_out;

static uint64_t round_to_page(uint64_t n) { return (n + PAGE_SIZE - 1) / PAGE_SIZE * PAGE_SIZE; }

static uint64_t new_range(uint64_t size) {
  size = round_to_page(size);
  if (handed_out + size > HIGHEST_ADDRESS - LOWEST_ADDRESS) {
    fputs("the stand-in has run out of addresses\n", stderr);
    abort();
  }
  uint64_t base = descending() ? HIGHEST_ADDRESS - handed_out - size : LOWEST_ADDRESS + handed_out;
  handed_out += size;
  if (range_count % 1024 == 0) ranges = realloc(ranges, (range_count + 1024) * sizeof *ranges);
  ranges[range_count++] = (Range){base, size, 1};
  return base;
}

static Range* range_of(uint64_t address) {
  for (size_t i = range_count; i--;)
    if (address - ranges[i].base < ranges[i].size) return &ranges[i];
  return NULL;
}

static int on_device(const void* p) {
  return (uint64_t)p >= LOWEST_ADDRESS && (uint64_t)p < HIGHEST_ADDRESS;
}

// Ordinal of the cudaMalloc / cuMemAddressReserve range that holds address, or -1.
int64_t standin_locate(uint64_t address, uint64_t* offset) {
  LOCKED;
  Range* r = range_of(address);
  if (!r) return -1;
  *offset = address - r->base;
  return r - ranges;
}

cudaError_t cudaMalloc(void** out, size_t size) {
  LOCKED;
  *out = NULL;
  if (!size) return cudaSuccess;
  if (size > capacity() || used + round_to_page(size) > capacity())
    return fail(cudaErrorMemoryAllocation);
  used += round_to_page(size);
  *out = (void*)new_range(size);
  return cudaSuccess;
}

cudaError_t cudaFree(void* p) {
  LOCKED;
  if (!p) return cudaSuccess;
  Range* r = range_of((uint64_t)p);
  if (!r || !r->live || r->base != (uint64_t)p) return fail(cudaErrorInvalidValue);
  r->live = 0;
  used -= r->size;
  waits++;
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* available, size_t* total) {
  *available = capacity() - used;
  *total = capacity();
  return cudaSuccess;
}
cudaError_t cudaHostAlloc(void** out, size_t size, unsigned flags) {
  return posix_memalign(out, 4096, size) ? fail(cudaErrorMemoryAllocation) : cudaSuccess;
}
cudaError_t cudaFreeHost(void* p) {
  free(p);
  return cudaSuccess;
}
cudaError_t cudaHostRegister(void* p, size_t size, unsigned flags) { return cudaSuccess; }
cudaError_t cudaHostUnregister(void* p) { return cudaSuccess; }
cudaError_t cudaMemset(void* p, int value, size_t n) { return cudaSuccess; }
cudaError_t cudaMemsetAsync(void* p, int value, size_t n, cudaStream_t s) { return enqueue(s); }

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes* a, const void* p) {
  memset(a, 0, sizeof *a);
  if (on_device(p)) {
    a->type = cudaMemoryTypeDevice;
    a->devicePointer = (void*)p;
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t n, enum cudaMemcpyKind kind) {
  if (on_device(to)) return cudaSuccess;
  if (on_device(from)) {
    reads++;
    memset(to, 0, n);
  } else
    memmove(to, from, n);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t n, enum cudaMemcpyKind kind,
                            cudaStream_t s) {
  cudaMemcpy(to, from, n, kind);
  return enqueue(s);
}

CUresult cuMemGetAllocationGranularity(size_t* out, const CUmemAllocationProp* p,
                                       CUmemAllocationGranularity_flags f) {
  *out = PAGE_SIZE;
  return CUDA_SUCCESS;
}
CUresult cuMemAddressReserve(CUdeviceptr* out, size_t size, size_t align, CUdeviceptr hint,
                             unsigned long long flags) {
  LOCKED;
  *out = new_range(size);
  return CUDA_SUCCESS;
}
CUresult cuMemAddressFree(CUdeviceptr p, size_t size) {
  LOCKED;
  range_of(p)->live = 0;
  return CUDA_SUCCESS;
}
CUresult cuMemMap(CUdeviceptr p, size_t size, size_t offset, CUmemGenericAllocationHandle h,
                  unsigned long long flags) {
  return CUDA_SUCCESS;
}
CUresult cuMemSetAccess(CUdeviceptr p, size_t size, const CUmemAccessDesc* d, size_t n) {
  return CUDA_SUCCESS;
}
CUresult cuMemUnmap(CUdeviceptr p, size_t size) {
  LOCKED;
  waits++;
  return CUDA_SUCCESS;
}

// A handle is the size it stands for.
CUresult cuMemCreate(CUmemGenericAllocationHandle* out, size_t size, const CUmemAllocationProp* p,
                     unsigned long long flags) {
  LOCKED;
  if (used + size > capacity()) return CUDA_ERROR_OUT_OF_MEMORY;
  used += size;
  *out = size;
  return CUDA_SUCCESS;
}
CUresult cuMemRelease(CUmemGenericAllocationHandle h) {
  LOCKED;
  used -= h;
  return CUDA_SUCCESS;
}
