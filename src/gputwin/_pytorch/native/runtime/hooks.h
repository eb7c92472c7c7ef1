// What PyTorch's CPU library asks about CUDA.
#pragma once

#include <ATen/detail/CUDAHooksInterface.h>

#include "runtime/generator.h"
#include "runtime/memory.h"

namespace gputwin {

struct Hooks final : at::CUDAHooksInterface {
  static inline std::atomic<int64_t> fft_plan_limit = 4096;

  void init() const override { checked_device(-1); }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return hasCUDA(); }
  bool hasCUDA() const override { return deviceCount() > 0; }
  c10::DeviceIndex deviceCount() const override { return guard.deviceCount(); }
  int getNumGPUs() const override { return deviceCount(); }
  std::string showConfig() const override { return "  - CUDA: virtual GPUs of gputwin\n"; }

  c10::DeviceIndex current_device() const override { return current.device; }
  c10::DeviceIndex getCurrentDevice() const override { return current.device; }
  void setCurrentDevice(c10::DeviceIndex device) const override {
    current.device = checked_device(device);
  }
  c10::DeviceIndex exchangeDevice(c10::DeviceIndex device) const override {
    return std::exchange(current.device, checked_device(device));
  }
  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex device) const override {
    return exchangeDevice(device);
  }
  bool hasPrimaryContext(c10::DeviceIndex device) const override {
    return process.device_count && backend.has_context(device);
  }
  void deviceSynchronize(c10::DeviceIndex device) const override {
    guard.synchronizeDevice(device);
  }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override {
    return default_generator(device);
  }
  at::Generator getNewGenerator(c10::DeviceIndex device) const override {
    return at::make_generator<Generator>(device, std::make_shared<RandomState>());
  }

  c10::Allocator* getCUDADeviceAllocator() const override { return &device_memory; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  bool isPinnedPtr(const void* data) const override {
    return process.device_count && backend.is_pinned(reinterpret_cast<uintptr_t>(data));
  }
  c10::Device getDeviceFromPtr(void* data) const override {
    return gpu(backend.pointer_device(reinterpret_cast<uintptr_t>(data)));
  }

  bool hasCUDART() const override { return true; }
  bool hasMAGMA() const override { return true; }
  bool hasCuDNN() const override { return true; }
  bool hasCuSOLVER() const override { return true; }
  bool hasCuBLASLt() const override { return true; }
  bool compiledWithCuDNN() const override { return true; }
  bool supportsDilatedConvolutionWithCuDNN() const override { return true; }
  bool supportsDepthwiseConvolutionWithCuDNN() const override { return true; }
  bool supportsBFloat16ConvolutionWithCuDNNv8() const override { return has_bfloat16(); }
  bool supportsBFloat16RNNWithCuDNN() const override { return has_bfloat16(); }
  double batchnormMinEpsilonCuDNN() const override { return 0.0; }
  long versionCuDNN() const override { return backend.cudnn_version(); }
  long versionRuntimeCuDNN() const override { return versionCuDNN(); }
  long versionCUDART() const override { return backend.cuda_version(); }

  // No plans are ever made, so only the limit has any state.
  int64_t cuFFTGetPlanCacheMaxSize(c10::DeviceIndex) const override { return fft_plan_limit; }
  void cuFFTSetPlanCacheMaxSize(c10::DeviceIndex, int64_t size) const override {
    fft_plan_limit = size;
  }
  int64_t cuFFTGetPlanCacheSize(c10::DeviceIndex) const override { return 0; }
  void cuFFTClearPlanCache(c10::DeviceIndex) const override {}

 private:
  static bool has_bfloat16() { return backend.has_bfloat16(); }
};

// PyTorch creates its hooks on import and never looks them up again, so ours are constructed in
// place of that object.
inline void install_hooks() {
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
}

}  // namespace gputwin
