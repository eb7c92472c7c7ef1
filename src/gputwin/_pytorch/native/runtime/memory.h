// PyTorch's allocator interfaces, served by the runtime's caching allocator.
#pragma once

#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/StorageImpl.h>

#include <cstring>

#include "runtime/submit.h"

namespace gputwin {

// Allocation is the hot path, so it calls the compiled allocator directly, and not the backend.
struct RuntimeAllocator {
  py::handle allocate;  // `CachingAllocator.allocate`
  py::handle freed;     // `CachingAllocator.freed`, the list of addresses that it has yet to free.
  DeferredFrees<void*>& deferred = *new DeferredFrees<void*>;
};
inline RuntimeAllocator runtime_allocator;

inline void connect_allocator(py::handle allocator) {
  runtime_allocator.allocate = py::object(allocator.attr("allocate")).release();
  runtime_allocator.freed = py::object(allocator.attr("freed")).release();
  CallSite::number_stack =
      py::object(allocator.attr("history").attr("stacks").attr("here")).release();
}

inline void release(void* address) {
  if (!address || process.forked) return;
  work_queue.push_free(address);
  runtime_allocator.deferred.push(address);
}

// Needs the GIL. It runs no Python code, so no signal can make it lose an address.
inline void flush_frees() {
  c10::SmallVector<void*, 16> addresses;
  runtime_allocator.deferred.pop_all(addresses);
  for (void* address : addresses) {
    py::int_ number(reinterpret_cast<uintptr_t>(address));
    if (PyList_Append(runtime_allocator.freed.ptr(), number.ptr())) throw py::error_already_set();
  }
}

inline uintptr_t current_handle(c10::DeviceIndex device) {
  static thread_local std::array<std::pair<c10::StreamId, uintptr_t>, kMaxDevices> last{};
  c10::StreamId id = current.streams[device];
  if (last[device].first != id) last[device] = {id, backend.stream_handle(device, id)};
  return last[device].second;
}

inline void* allocate_on(c10::DeviceIndex device, size_t size) {
  uintptr_t stream = current.streams[device] ? current_handle(device) : 0;
  const NewTensor* tensor = NewTensor::take();
  return in_python([&] {
    int64_t site = CallSite::number_with_gil();
    auto [context, unnamed] = attribution.describe(tensor, size, CallSite::operator_name(), site);
    py::int_ arguments[] = {py::int_(int{device}), py::int_(size), py::int_(stream), py::int_(site),
                            py::int_(context)};
    flush_frees();
    auto address = py::reinterpret_steal<py::object>(PyObject_Vectorcall(
        runtime_allocator.allocate.ptr(), reinterpret_cast<PyObject**>(arguments), 5, nullptr));
    if (!address) throw py::error_already_set();
    void* block = PyLong_AsVoidPtr(address.ptr());
    if (C10_UNLIKELY(unnamed)) Attribution::await_kernel(block, unnamed);
    return block;
  });
}

class DeviceMemory final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t size) override {
    c10::DeviceIndex device = checked_device(-1);
    void* address = size ? allocate_on(device, size) : nullptr;
    return {address, address, &release, gpu(device)};
  }
  c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* target, const void* source, size_t size) const override {
    default_copy_data(target, source, size);
  }
  bool initialized() override { return process.device_count > 0; }
  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    guard.recordDataPtrOnStream(data, stream);
  }
  void emptyCache(c10::MempoolId_t) override { backend.empty_cache(); }
  void resetAccumulatedStats(c10::DeviceIndex device) override {
    backend.reset_accumulated(device);
  }
  void resetPeakStats(c10::DeviceIndex device) override { backend.reset_peaks(device); }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    return backend.memory_info(checked_device(device));
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
    TORCH_CHECK_NOT_IMPLEMENTED(false, "gputwin gives memory statistics to Python only");
  }
};

class PinnedMemory final : public at::HostAllocator {
 public:
  c10::DataPtr allocate(size_t size) override {
    // Calling the allocator itself leaves no Python frame in which a signal could lose the block.
    c10::DeviceIndex device = checked_device(-1);
    void* address = in_python([&] {
      py::object allocate = runtime_allocator.allocate.attr("__self__").attr("allocate_pinned");
      return PyLong_AsVoidPtr(allocate(int{device}, size).ptr());
    });
    return {address, address, &release, at::kCPU};
  }
  void copy_data(void* target, const void* source, size_t size) const override {
    default_copy_data(target, source, size);
  }
  bool record_event(void*, void* block, c10::Stream stream) override {
    guard.recordDataPtrOnStream({block, block, c10::detail::deleteNothing, at::kCPU}, stream);
    return true;
  }
  void empty_cache() override { backend.empty_pinned_cache(); }
  void reset_accumulated_stats() override { backend.reset_pinned_accumulated(); }
  void reset_peak_stats() override { backend.reset_pinned_peaks(); }
  at::HostStats get_stats() override {
    TORCH_CHECK_NOT_IMPLEMENTED(false, "gputwin gives memory statistics to Python only");
  }
};

inline DeviceMemory& device_memory = *new DeviceMemory;
inline PinnedMemory& pinned_memory = *new PinnedMemory;

inline void install_allocators() {
  c10::SetAllocator(at::kCUDA, &device_memory, UINT8_MAX);
  at::setHostAllocator(at::kCUDA, &pinned_memory, UINT8_MAX);
}

// As in `resize_bytes_cuda`, the old and the new block exist side by side for a moment.
inline void resize_storage(c10::StorageImpl* storage, size_t size) {
  TORCH_CHECK(storage->resizable(), "Trying to resize storage that is not resizable");
  DeviceScope on(storage->device().index());
  if (auto start = reinterpret_cast<uintptr_t>(storage->data()); size && start)
    backend.await_collectives(current.device, start, start + storage->nbytes());
  c10::DataPtr fresh = device_memory.allocate(size);
  if (size && storage->data() && !(process.dry && storage->nbytes() > 1 << 24))
    std::memcpy(fresh.get(), storage->data(), std::min(size, storage->nbytes()));
  storage->set_data_ptr_noswap(std::move(fresh));
  storage->set_nbytes(size);
}

}  // namespace gputwin
