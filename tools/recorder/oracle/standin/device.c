// The one device, and its context.

#include "standin.h"

#include <dlfcn.h>

typedef struct {
  int capability, multiprocessors, threads, blocks, shared_kib, l2_mib, bus_bits;
} Card;

// In order: V100, T4, A100, RTX 3090, RTX 4090, H100, B200 and RTX 5090.
static const Card cards[] = {
    {70, 80, 2048, 32, 96, 6, 4096},      {75, 40, 1024, 16, 64, 4, 256},
    {80, 108, 2048, 32, 164, 40, 5120},   {86, 82, 1536, 16, 100, 6, 384},
    {89, 128, 1536, 24, 100, 72, 384},    {90, 132, 2048, 32, 228, 50, 5120},
    {100, 148, 2048, 32, 228, 126, 7680}, {120, 170, 1536, 24, 100, 96, 512},
};

// A capability that is not listed gets the sizes of the nearest card below it.
static Card card(void) {
  size_t i = sizeof cards / sizeof *cards - 1;
  while (i && cards[i].capability > capability()) i--;
  return cards[i];
}

struct cudaDeviceProp properties(void) {
  Card c = card();
  struct cudaDeviceProp p = {
      .totalGlobalMem = capacity(),
      .major = capability() / 10,
      .minor = capability() % 10,
      .warpSize = 32,
      .multiProcessorCount = c.multiprocessors,
      .maxThreadsPerMultiProcessor = c.threads,
      .maxBlocksPerMultiProcessor = c.blocks,
      .sharedMemPerMultiprocessor = c.shared_kib * 1024,
      .l2CacheSize = c.l2_mib * MIB,
      .sharedMemPerBlock = 48 * 1024,
      .reservedSharedMemPerBlock = capability() >= 80 ? 1024 : 0,
      .totalConstMem = 65536,
      .regsPerBlock = 65536,
      .regsPerMultiprocessor = 65536,
      .maxThreadsPerBlock = 1024,
      .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {2147483647, 65535, 65535},
      .memPitch = 2147483647,
      .textureAlignment = 512,
      .memoryBusWidth = c.bus_bits,
      .concurrentKernels = 1,
      .unifiedAddressing = 1,
      .canMapHostMemory = 1,
      .cooperativeLaunch = 1,
      .streamPrioritiesSupported = 1,
      .pciBusID = 1,
  };
  p.sharedMemPerBlockOptin = p.sharedMemPerMultiprocessor - p.reservedSharedMemPerBlock;
  snprintf(p.name, sizeof p.name, "Stand-in sm_%d", capability());
  return p;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp* p, int device) {
  if (device) return fail(cudaErrorInvalidDevice);
  *p = properties();
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* out, enum cudaDeviceAttr what, int device) {
  if (device) return fail(cudaErrorInvalidDevice);
  struct cudaDeviceProp p = properties();
  switch (what) {
    case cudaDevAttrMultiProcessorCount:
      *out = p.multiProcessorCount;
      break;
    case cudaDevAttrComputeCapabilityMajor:
      *out = p.major;
      break;
    case cudaDevAttrComputeCapabilityMinor:
      *out = p.minor;
      break;
    case cudaDevAttrWarpSize:
      *out = p.warpSize;
      break;
    case cudaDevAttrMaxThreadsPerBlock:
      *out = p.maxThreadsPerBlock;
      break;
    case cudaDevAttrMaxThreadsPerMultiProcessor:
      *out = p.maxThreadsPerMultiProcessor;
      break;
    case cudaDevAttrMaxBlocksPerMultiprocessor:
      *out = p.maxBlocksPerMultiProcessor;
      break;
    case cudaDevAttrMaxGridDimX:
      *out = p.maxGridSize[0];
      break;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ:
      *out = p.maxGridSize[1];
      break;
    case cudaDevAttrMaxSharedMemoryPerBlock:
      *out = p.sharedMemPerBlock;
      break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      *out = p.sharedMemPerBlockOptin;
      break;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      *out = p.sharedMemPerMultiprocessor;
      break;
    case cudaDevAttrReservedSharedMemoryPerBlock:
      *out = p.reservedSharedMemPerBlock;
      break;
    case cudaDevAttrL2CacheSize:
      *out = p.l2CacheSize;
      break;
    case cudaDevAttrClockRate:
    case cudaDevAttrMemoryClockRate:
      *out = 1400000;
      break;
    default:
      *out = 0;
  }
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* n) {
  *n = 1;
  return cudaSuccess;
}
cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}
cudaError_t cudaSetDevice(int device) {
  return device ? fail(cudaErrorInvalidDevice) : cudaSuccess;
}
cudaError_t cudaDriverGetVersion(int* v) {
  *v = CUDART_VERSION;
  return cudaSuccess;
}
cudaError_t cudaRuntimeGetVersion(int* v) {
  *v = CUDART_VERSION;
  return cudaSuccess;
}
cudaError_t cudaDeviceCanAccessPeer(int* can, int a, int b) {
  *can = 0;
  return a || b ? fail(cudaErrorInvalidDevice) : cudaSuccess;
}
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

static CUresult unsupported(void) { return CUDA_ERROR_NOT_SUPPORTED; }

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** out, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult* status) {
  void* found = dlsym(dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD), name);
  *out = found ? found : (void*)unsupported;
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

#if CUDART_VERSION < 13000
cudaError_t cudaGetDriverEntryPoint(const char* name, void** out, unsigned long long flags,
                                    enum cudaDriverEntryPointQueryResult* status) {
  return cudaGetDriverEntryPointByVersion(name, out, CUDART_VERSION, flags, status);
}
#endif

/* No cuInit, on purpose: NVRTC and the other real libraries then conclude that there is no driver.
 */
CUresult cuDeviceGet(CUdevice* out, int ordinal) {
  *out = ordinal;
  return ordinal ? CUDA_ERROR_INVALID_DEVICE : CUDA_SUCCESS;
}
CUresult cuDeviceGetAttribute(int* out, CUdevice_attribute what, CUdevice d) {
  return (CUresult)cudaDeviceGetAttribute(out, (int)what, d);
}
CUresult cuCtxGetCurrent(CUcontext* out) {
  *out = (CUcontext)dummy_handle;
  return CUDA_SUCCESS;
}
CUresult cuCtxSetCurrent(CUcontext c) { return CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* out, CUdevice d) { return cuCtxGetCurrent(out); }
CUresult cuDevicePrimaryCtxGetState(CUdevice d, unsigned* flags, int* active) {
  *flags = 0;
  *active = !d;
  return CUDA_SUCCESS;
}
CUresult cuGetErrorString(CUresult e, const char** text) {
  *text = e == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "stand-in error";
  return CUDA_SUCCESS;
}

#if CUDART_VERSION >= 12090
CUresult cuLogsRegisterCallback(CUlogsCallback f, void* data, CUlogsCallbackHandle* out) {
  if (out) *out = (CUlogsCallbackHandle)dummy_handle;
  return CUDA_SUCCESS;
}
CUresult cuLogsUnregisterCallback(CUlogsCallbackHandle h) { return CUDA_SUCCESS; }
#endif
