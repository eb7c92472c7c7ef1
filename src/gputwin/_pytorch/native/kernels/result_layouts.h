// The results that a structured operator allocates, so that later calls with the same shapes need
// not run its meta function on the device. The CPU's kernel runs that again in any case.
#pragma once

#include "dispatch/kernel.h"
#include "kernels/primitives.h"

namespace gputwin {

class ResultLayouts {
  struct Layout {
    at::DimVector sizes, strides;
    at::ScalarType dtype;
  };
  c10::SmallVector<Layout, 1> layouts_;
  int64_t launches_before_ = work_queue.advance(0);

 public:
  // With the arguments of the `out=` operator, as it begins. A meta function that has launched a
  // kernel, as that of `index` does for a mask, must run every time.
  void record(const Kernel& delegate, Arguments arguments) {
    if (work_queue.advance(0) != launches_before_) return;
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (!delegate.parameters[i].out) continue;
      const at::Tensor& out = arguments[i].toTensor();
      if (!out.defined() || !out.is_cuda()) return layouts_.clear();
      layouts_.push_back(
          {at::DimVector(out.sizes()), at::DimVector(out.strides()), out.scalar_type()});
    }
  }

  bool known() const { return !layouts_.empty(); }

  void push_new_results(Stack& stack) const {
    for (const auto& [sizes, strides, dtype] : layouts_)
      stack.emplace_back(empty_strided(sizes, strides, dtype, {}, {}, {}));
  }
};

}  // namespace gputwin
