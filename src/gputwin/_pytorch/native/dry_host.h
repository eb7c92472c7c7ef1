// In a dry run, this stands before the CPU's kernels, so that a model which is built, initialised
// or loaded on the CPU takes addresses but no memory.
#pragma once

#include "operator.h"

namespace gputwin {

class DryHostOperator final : public c10::OperatorKernel {
  const Kernel& kernel_;
  c10::SafeKernelFunction usual_;
  int64_t least_ =
      INT64_MAX;  // With a first argument of this size, it is skipped whatever its inputs.

  static bool is_weight(const at::Tensor& tensor) {
    return is_large(tensor) && tensor.is_floating_point();
  }

 public:
  DryHostOperator(Spec spec, const c10::OperatorHandle& op)
      : kernel_(*new Kernel(std::move(spec), op)),
        usual_(op.getComputedKernelForDispatchKey(c10::DispatchKey::CPU)) {
    const std::string& name = op.operator_name().name;
    if (name == "aten::copy_" || (kernel_.in_place && op.hasTag(at::Tag::nondeterministic_seeded)))
      least_ = 1 << 18;
    if (name == "aten::fill_" || name == "aten::zero_") least_ = 1 << 24;
  }

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    if (OnHost::active || forked) return usual_.callBoxed(op, keys, stack);
    Arguments arguments = kernel_.arguments(*stack);
    bool initialises = least_ < INT64_MAX && is_weight(arguments[0].toTensor()) &&
                       arguments[0].toTensor().numel() >= least_;
    bool unreal =
        any_tensor(arguments, [](const at::Tensor& t) { return skipped.of(t) == Value::Skipped; });
    if (initialises || (unreal && any_tensor(arguments, is_weight))) {
      if (skip(*stack)) return;
    } else if (unreal) {
      any_tensor(arguments, [](const at::Tensor& tensor) { return skipped.settle(tensor), false; });
      if (kernel_.spec.waits) ask("note_skipped_value", op.hasTag(at::Tag::dynamic_output_shape));
    }
    usual_.callBoxed(op, keys, stack);
  }

 private:
  bool skip(Stack& stack) const {
    Arguments arguments = kernel_.arguments(stack);
    if (any_tensor(arguments,
                   [](const at::Tensor& t) { return !t.is_cpu() || !HostView::is_dense(t); }))
      return false;
    std::shared_ptr<const Plan> plan = Plan::of(kernel_, arguments, {});
    if (!plan->known) return false;
    HostView view(c10::DispatchKey::CPU);
    size_t first = stack.size() - arguments.size();
    plan->apply(kernel_, stack, view);
    for (size_t i = first; i < stack.size(); ++i)
      replace_tensors(stack[i], [&](const at::Tensor& model) { return view.adopt(model); });
    view.for_each_use([](const at::Tensor& tensor, bool written) {
      if (written) skipped.mark(tensor, Value::Skipped);
    });
    return true;
  }
};

}  // namespace gputwin
