// In a dry run, this wraps the CPU's kernels, so that a model which is built, initialised
// or loaded on the CPU takes addresses but no memory.
#pragma once

#include <c10/util/ScopeExit.h>

#include "kernels/operator.h"

namespace gputwin {

class DryCpuOperator final : public c10::OperatorKernel {
  const Kernel& kernel_;
  c10::SafeKernelFunction original_;
  // Set for copies, fills and random fills, which overwrite their first argument: the number of
  // elements from which one may be skipped though its inputs are real.
  std::optional<int64_t> skippable_from_ = kernel_.spec.cpu_skippable_from;

  // Until a tensor is a parameter, weights cannot be told from data, so this many bytes of them
  // are still computed.
  static inline std::atomic<int64_t> data_budget = int64_t{128} << 20;
  // What a kernel calls for itself must be computed, since it reads the results directly.
  static inline thread_local bool inside_kernel = false;

  static bool is_weight(const at::Tensor& tensor) {
    return is_large(tensor) && tensor.is_floating_point();
  }

 public:
  DryCpuOperator(Spec spec, const c10::OperatorHandle& op)
      : kernel_(*new Kernel(std::move(spec), op)),
        original_(op.getComputedKernelForDispatchKey(c10::DispatchKey::CPU)) {
    if (kernel_.in_place && op.hasTag(at::Tag::nondeterministic_seeded)) skippable_from_ = 1 << 18;
  }

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    if (InCpuKernel::active || inside_kernel || process.forked)
      return original_.callBoxed(op, keys, stack);
    Arguments arguments = kernel_.arguments(*stack);
    Arguments inputs = arguments.slice(skippable_from_ ? 1 : 0);
    bool real =
        !any_tensor(inputs, [](const at::Tensor& t) { return skipped.of(t) != Value::Real; });
    if (real ? skip_initialisation(*stack) : skip_on_skipped_inputs(*stack, inputs)) return;
    if (!real)
      any_tensor(inputs, [](const at::Tensor& t) { return skipped.fill_stand_ins(t), false; });
    size_t first = stack->size() - arguments.size();
    {
      auto restore = c10::make_scope_exit([] { inside_kernel = false; });
      inside_kernel = true;
      original_.callBoxed(op, keys, stack);
    }
    if (real && !skippable_from_) return;
    for (const c10::IValue& result : Arguments(*stack).slice(first)) {
      for_each_tensor(result, [&](const at::Tensor& tensor) {
        skipped.mark(tensor, real ? Value::Real : Value::Derived);
      });
    }
    if (!real && kernel_.spec.synchronizes && stack->size() > first)
      note_derived_result(op, stack->back());
  }

 private:
  bool skip_initialisation(Stack& stack) const {
    if (!skippable_from_) return false;
    at::Tensor target = kernel_.arguments(stack)[0].toTensor();
    if (!is_weight(target) || target.numel() < *skippable_from_ || is_shared(target)) return false;
    if (target.requires_grad() || skipped.of(target) == Value::Skipped) return skip(stack);
    if (int64_t size = target.nbytes(); size <= data_budget) return data_budget -= size, false;
    if (!skip(stack)) return false;
    dry_run_observer.note_skipped_cpu_data();
    return true;
  }

  bool skip_on_skipped_inputs(Stack& stack, Arguments inputs) const {
    Arguments arguments = kernel_.arguments(stack);
    if (kernel_.in_place && arguments[0].isTensor() && is_shared(arguments[0].toTensor()))
      dry_run_observer.note_download();
    auto is_skipped = [](const at::Tensor& t) { return skipped.of(t) == Value::Skipped; };
    auto is_costly = [&](const at::Tensor& t) {
      return is_weight(t) || (is_large(t) && is_skipped(t));  // Quantized weights are integers.
    };
    return any_tensor(inputs, is_skipped) && any_tensor(arguments, is_costly) && skip(stack);
  }

  // Whether NumPy or a file shares the bytes, and so reads them with no operator. PyTorch makes
  // such a storage unresizable.
  static bool is_shared(const at::Tensor& tensor) {
    return tensor.has_storage() && !tensor.storage().resizable();
  }

  bool skip(Stack& stack) const {
    Arguments arguments = kernel_.arguments(stack);
    if (any_tensor(arguments,
                   [](const at::Tensor& t) { return !t.is_cpu() || !CpuAliases::is_dense(t); }))
      return false;
    std::shared_ptr<const ShapePlan> plan = ShapePlan::of(kernel_, arguments, {});
    if (!plan->known) return false;
    CpuAliases aliases(c10::DispatchKey::CPU);
    size_t first = stack.size() - arguments.size();
    plan->apply(kernel_, stack, aliases);
    for (size_t i = first; i < stack.size(); ++i)
      replace_tensors(stack[i], [&](const at::Tensor& meta) { return aliases.to_device(meta); });
    aliases.for_each_access([](const at::Tensor& tensor, bool written) {
      if (written) skipped.mark(tensor, Value::Skipped);
    });
    return true;
  }
};

}  // namespace gputwin
