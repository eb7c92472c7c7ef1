// Asking an operator's cost rule which kernels a call launches, once for each set of shapes.
#pragma once

#include "dispatch/shapes.h"
#include "runtime/launch_log.h"

namespace gputwin {

// It is made before the call, which consumes the arguments, and asked after it.
class CallCost {
  const Kernel& kernel_;
  std::optional<Stack> arguments_;

 public:
  CallCost(const Kernel& kernel, const Stack& stack) : kernel_(kernel) {
    if (C10_UNLIKELY(kernel.spec.cost) && launch_log.takes_launches())
      arguments_ = kernel.arguments(stack).vec();
  }

  explicit operator bool() const { return arguments_.has_value(); }

  // The call's number in the runtime's `Schedule`, or 0 if it launches nothing.
  int64_t number(Arguments results, const ArgSummary& summary) const {
    auto ask = [&] {
      InCpuKernel scope;
      return kernel_.call_with_results(kernel_.spec.cost, *arguments_, results);
    };
    static auto& numbers = *new CacheByShapes<int64_t>;
    bool shapes_tell = summary.dense && !kernel_.spec.synchronizes;
    return shapes_tell ? *numbers.get(kernel_, *arguments_, ask) : ask();
  }
};

}  // namespace gputwin
