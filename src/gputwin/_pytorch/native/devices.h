// Devices, streams and events, as PyTorch's device guards and its autograd engine see them.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <pthread.h>
#include <torch/csrc/utils/device_lazy_init.h>

#include <array>
#include <mutex>
#include <vector>

#include "interpreter.h"

namespace gputwin {

constexpr int kMaxDevices = 64;

// The runtime's selection lives here, so that an operator reads it without Python.
struct Selection {
  c10::DeviceIndex device;
  std::array<c10::StreamId, kMaxDevices> streams;
};
inline thread_local Selection current{};

inline int device_count = 0;  // 0 until the runtime is initialised, and again in a forked child.
inline bool forked = false;

inline void watch_for_forks() {
  static std::once_flag once;
  std::call_once(once, [] {
    torch::utils::register_fork_handler_for_device_init(at::kCUDA);
    pthread_atfork(nullptr, nullptr, [] {
      forked = true;
      device_count = 0;
    });
  });
}

// A device's index, once the runtime is up and has such a device.
inline c10::DeviceIndex usable(c10::DeviceIndex device) {
  if (device < 0) device = current.device;
  if (C10_UNLIKELY(device >= device_count)) ask("require_device", int{device});
  return device;
}

class DeviceScope {
  c10::DeviceIndex previous_ = current.device;

 public:
  explicit DeviceScope(c10::DeviceIndex device) { current.device = usable(device); }
  ~DeviceScope() { current.device = previous_; }
};

// What destructors give up. They may run anywhere, so they never wait for the GIL.
template <class Item>
class Dropped {
  std::mutex mutex_;
  std::vector<Item> items_;

 public:
  void push(Item item) {
    if (forked) return;
    std::lock_guard<std::mutex> lock(mutex_);
    items_.push_back(item);
  }
  bool pop_all(c10::SmallVectorImpl<Item>& taken) {
    std::lock_guard<std::mutex> lock(mutex_);
    taken.append(items_.begin(), items_.end());
    items_.clear();
    return !taken.empty();
  }
};

inline c10::Device gpu(c10::DeviceIndex index) { return {at::kCUDA, index}; }

inline c10::Stream stream_of(c10::DeviceIndex device, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, gpu(device), id);
}

// An event is a strong reference to the runtime's Event.
class Guard final : public c10::impl::DeviceGuardImplInterface {
  mutable Dropped<PyObject*> dropped_events_;

  static py::handle event(void* pointer) { return static_cast<PyObject*>(pointer); }

  template <class Result = void, class... Rest>
  static Result on(const c10::Stream& stream, const char* method, Rest&&... rest) {
    return ask<Result>(method, int{usable(stream.device_index())}, stream.id(), rest...);
  }

 public:
  c10::DeviceType type() const override { return at::kCUDA; }

  c10::DeviceIndex deviceCount() const noexcept override {
    if (device_count) return device_count;
    // Nothing can be thrown from here, and the autograd engine keeps the answer for good.
    for (int attempt = 0; attempt < 3; ++attempt) {
      try {
        return ask<int>("count_devices");
      } catch (python_error&) {  // A signal's handler has raised.
      }
    }
    return 0;
  }

  c10::Device getDevice() const override { return gpu(forked ? usable(-1) : current.device); }
  void setDevice(c10::Device device) const override { current.device = usable(device.index()); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    current.device = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    c10::Device previous = gpu(current.device);
    setDevice(device);
    return previous;
  }

  c10::Stream getStream(c10::Device device) const override {
    c10::DeviceIndex index = usable(device.index());
    return stream_of(index, current.streams[index]);
  }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return stream_of(usable(device.index()), 0);
  }
  c10::Stream getNewStream(c10::Device device, int priority) const override {
    c10::DeviceIndex index = usable(device.index());
    return stream_of(index, ask<int64_t>("new_stream", int{index}, priority));
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool urgent) const override {
    return getNewStream(device, urgent ? INT_MIN : 0);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    c10::DeviceIndex index = stream.device_index();
    return stream_of(index, std::exchange(current.streams.at(index), stream.id()));
  }
  void* getStreamNativeHandle(const c10::Stream stream) const override {
    return reinterpret_cast<void*>(on<uintptr_t>(stream, "stream_handle"));
  }
  bool queryStream(const c10::Stream& stream) const override {
    return on<bool>(stream, "query_stream");
  }
  bool isStreamCapturing(const c10::Stream& stream) const override {
    return on<bool>(stream, "is_capturing");
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    on(stream, "synchronize_stream");
  }
  void synchronizeDevice(c10::DeviceIndex device) const override {
    ask("synchronize_device", int{usable(device)});
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    on(stream, "record_stream", reinterpret_cast<uintptr_t>(data.get_context()));
  }

  void record(void** slot, const c10::Stream& stream, c10::DeviceIndex,
              c10::EventFlag flag) const override {
    if (!*slot) {
      *slot = in_python([&] {
        c10::SmallVector<PyObject*, 8> dropped;
        dropped_events_.pop_all(dropped);
        for (PyObject* old : dropped) Py_DECREF(old);
        bool timing = flag == c10::EventFlag::BACKEND_DEFAULT;
        return interpreter.backend.attr("new_event")(timing).release().ptr();
      });
    }
    on(stream, "record_event", event(*slot));
  }
  void block(void* pointer, const c10::Stream& stream) const override {
    if (pointer) on(stream, "wait_event", event(pointer));
  }
  bool queryEvent(void* pointer) const override {
    return !pointer || ask<bool>("query_event", event(pointer));
  }
  void synchronizeEvent(void* pointer) const override {
    if (pointer) ask("synchronize_event", event(pointer));
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    return ask<double>("elapsed_time", event(start), event(end));
  }
  void destroyEvent(void* pointer, c10::DeviceIndex) const noexcept override {
    if (pointer) dropped_events_.push(event(pointer).ptr());
  }
};

inline Guard& guard = *new Guard;

inline void install_devices() {
  c10::impl::device_guard_impl_registry[static_cast<size_t>(at::kCUDA)].store(&guard);
}

}  // namespace gputwin
