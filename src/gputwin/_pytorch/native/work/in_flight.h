// The memory that unfinished collectives will write. A kernel runs at its launch, so one that uses
// such memory must first wait for them.
#pragma once

#include "dispatch/cpu_aliases.h"
#include "runtime/devices.h"

namespace gputwin {

class InFlight {
 public:
  using Ranges = std::vector<std::pair<uintptr_t, uintptr_t>>;

 private:
  std::mutex mutex_;
  Ranges ranges_;
  std::atomic<bool> any_;

  void await_range(uintptr_t start, uintptr_t end) {
    {
      std::lock_guard<std::mutex> lock(mutex_);
      auto overlaps = [&](const auto& range) { return start < range.second && range.first < end; };
      if (std::ranges::none_of(ranges_, overlaps)) return;
    }
    backend.await_collectives(current.device, start, end);
  }

 public:
  void watch(Ranges ranges) {
    std::lock_guard<std::mutex> lock(mutex_);
    ranges_ = std::move(ranges);
    any_ = !ranges_.empty();
  }

  bool any() const { return C10_UNLIKELY(any_.load(std::memory_order_relaxed)); }

  // For a kernel that may use any memory.
  void await_all() {
    if (any()) await_range(0, UINTPTR_MAX);
  }

  void await(const at::Tensor& tensor) {
    if (!any() || !tensor.is_cuda()) return;
    if (!CpuAliases::is_dense(tensor)) return await_all();
    Region region(tensor);
    await_range(region.address, region.end());
  }

  void await(c10::ArrayRef<c10::IValue> arguments) {
    if (!any()) return;
    for (const c10::IValue& argument : arguments)
      for_each_tensor(argument, [&](const at::Tensor& tensor) { await(tensor); });
  }
};

inline InFlight& in_flight = *new InFlight;

}  // namespace gputwin
