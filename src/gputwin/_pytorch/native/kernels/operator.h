// The kernel that is registered in place of each of CUDA's. It checks a call, and sends it along
// the route that the operator's `Spec` names.
#pragma once

#include "kernels/result_layouts.h"
#include "kernels/concatenation.h"
#include "work/launch.h"

namespace gputwin {

template <class Functor>
c10::KernelFunction boxed(Spec spec, const c10::OperatorHandle& op) {
  return c10::KernelFunction::makeFromBoxedKernel(
      c10::BoxedKernel::makeFromFunctor(std::make_unique<Functor>(std::move(spec), op)));
}

class Operator final : public c10::OperatorKernel {
 public:
  Operator(Spec spec, const c10::OperatorHandle& handle)
      : kernel_(*new Kernel(std::move(spec), handle)) {
    if (!spec_.delegate.empty())
      delegate_ = c10::Dispatcher::singleton().findSchema(parse_name(spec_.delegate));
    // PyTorch has no kernels of its own for this backend, so its table holds the generic one.
    if (spec_.route == Route::Composite)
      composite_.emplace(handle.getComputedKernelForDispatchKey(c10::DispatchKey::VE));
  }

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    Arguments arguments = kernel_.arguments(*stack);
    ArgSummary summary = summarize(arguments);
    DeviceScope on(summary.device);
    if (spec_.route != Route::Direct || kernel_.in_place) in_flight.await(arguments);
    bool already_checked = delegation.op && *delegation.op == op;
    if (already_checked) {
      if (ResultLayouts* layouts = std::exchange(delegation, {}).layouts)
        layouts->record(kernel_, arguments);
    } else {
      check(arguments, summary);
    }
    if (spec_.launch_limits) check_launch_limits(arguments);
    // A direct operator only resizes a tensor, for the kernel that comes next.
    CallSite site(spec_.route == Route::Direct ? nullptr : spec_.name.c_str());
    if (spec_.route == Route::Host) return Launch(kernel_, *stack, summary, already_checked).run();
    CallCost cost(kernel_, *stack);
    if (C10_LIKELY(!cost)) return call_others(op, keys, stack, summary);
    size_t first = stack->size() - parameters_.size();
    {
      LaunchLog::Suppress theirs;
      call_others(op, keys, stack, summary);
    }
    schedule_call(cost.number(Arguments(*stack).slice(first), summary));
  }

 private:
  // The routes on which the work is that of other operators.
  void call_others(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack,
                   const ArgSummary& summary) {
    Arguments arguments = kernel_.arguments(*stack);
    switch (spec_.route) {
      case Route::Composite:
        return call_composite(op, keys, stack, summary);
      case Route::Direct: {
        std::optional<NewTensor> resized;
        if (kernel_.in_place && summary.dense && arguments[0].isTensor())
          resized.emplace(arguments[0].toTensor());
        return op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
      }
      default:
        return kernel_.call_python_kernel(*stack);
    }
  }

  void call_composite(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack,
                      const ArgSummary& summary) {
    auto call_whole = [&](ResultLayouts* layouts) {
      SkipDelegateChecks skip(delegate_, layouts);
      composite_->callBoxed(op, keys, stack);
    };
    // A profile lists the operators that are called, which must not depend on earlier calls.
    if (!delegate_ || !summary.plain || InCpuKernel::is_hidden) return call_whole(nullptr);
    static auto& known = *new CacheByShapes<ResultLayouts>;
    bool has_run = false;
    auto layouts = known.get(kernel_, kernel_.arguments(*stack), [&] {
      ResultLayouts recorded;
      call_whole(&recorded);
      has_run = true;
      return recorded;
    });
    if (has_run) return;
    if (!layouts->known()) return call_whole(nullptr);
    layouts->push_new_results(*stack);
    if (spec_.concatenates && concatenate_small(*stack)) return;
    SkipDelegateChecks skip(delegate_, nullptr);
    delegate_->redispatchBoxed(kCudaKeys, stack);
  }

  // The result is on the stack, above the arguments.
  bool concatenate_small(Stack& stack) const {
    auto first = stack.end() - parameters_.size() - 1;
    auto [parts, dim] = *spec_.concatenates;
    if (!concatenate(kernel_.label, first[parts].toListRef(), first[dim].toInt(),
                     stack.back().toTensor()))
      return false;
    stack.erase(first, stack.end() - 1);
    return true;
  }

  struct Delegation {
    const c10::OperatorHandle* op;
    ResultLayouts* layouts;  // If they are to be recorded.
  };
  static inline thread_local Delegation delegation{};

  // A structured operator has checked its arguments and sized its results when it calls its `out=`
  // form, which therefore skips both.
  class SkipDelegateChecks {
    Delegation previous_;

   public:
    SkipDelegateChecks(const std::optional<c10::OperatorHandle>& op, ResultLayouts* layouts)
        : previous_(std::exchange(delegation, {op ? &*op : nullptr, layouts})) {}
    ~SkipDelegateChecks() { delegation = previous_; }
  };

  const Kernel& kernel_;  // Never destroyed: a graph may outlive the dispatcher's entry.
  const Spec& spec_ = kernel_.spec;
  const std::vector<Kernel::Parameter>& parameters_ = kernel_.parameters;
  std::optional<c10::OperatorHandle> delegate_;
  std::optional<c10::SafeKernelFunction> composite_;

  static bool is_plain(const at::Tensor& tensor) {
    using Key = c10::DispatchKey;
    static constexpr c10::DispatchKeySet usual{Key::CUDA, Key::AutogradCUDA, Key::AutocastCUDA,
                                               Key::ADInplaceOrView};
    return !(tensor.key_set().raw_repr() & ~usual.raw_repr());
  }

  ArgSummary summarize(Arguments arguments) const {
    ArgSummary summary;
    std::optional<c10::DeviceIndex> named;
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (arguments[i].isDevice()) {
        c10::Device device = arguments[i].toDevice();
        if (device.is_cuda()) named = device.index();
        summary.to_host = !device.is_cuda();
      }
      for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
        summary.half |= is_half(tensor.scalar_type());
        summary.dense &= CpuAliases::is_dense(tensor);
        summary.plain &= is_plain(tensor);
        c10::Device device = tensor.device();
        if (device.is_cuda()) {
          if (summary.device < 0) summary.device = device.index();
          summary.other_devices |= summary.device != device.index();
        } else if (device.is_cpu() && tensor.dim() == 0 && !parameters_[i].written) {
          summary.cpu_scalars = true;
        } else {
          summary.other_devices = true;
        }
      });
    }
    summary.plain &= !summary.other_devices;
    if (named && (*named >= 0 || summary.device < 0)) summary.device = *named;
    return summary;
  }

  void check(Arguments arguments, const ArgSummary& summary) const {
    bool mixed = summary.other_devices || (summary.cpu_scalars && !spec_.allows_cpu_scalars);
    if (mixed && spec_.check_devices) run_check(spec_.check_devices, arguments);
    if (!spec_.missing_kernels.empty()) check_dtypes(arguments);
    for (const auto& [when, function] : spec_.checks)
      if (Kernel::applies(when, summary)) run_check(function, arguments);
    if (spec_.synchronizes_if && synchronizes(arguments)) Launch::synchronize();
  }

  bool synchronizes(Arguments arguments) const {
    static auto& answers = *new CacheByShapes<bool>;
    return *answers.get(kernel_, arguments, [&] {
      WithoutTorchFunction plain;
      return in_python(
          [&] { return bool(py::bool_(kernel_.call_rule(spec_.synchronizes_if, arguments))); });
    });
  }

  void check_launch_limits(Arguments arguments) const {
    static auto& passed = *new CacheByShapes<bool>;
    passed.get(kernel_, arguments, [&] {
      run_check(spec_.launch_limits, arguments);
      return true;
    });
  }

  void run_check(py::handle function, Arguments arguments) const {
    WithoutTorchFunction plain;
    in_python([&] { kernel_.call_rule(function, arguments); });
  }

  // Raises the error of `AT_DISPATCH_*` if CUDA has no kernel for the inputs' dtypes.
  void check_dtypes(Arguments arguments) const {
    c10::SmallVector<at::ScalarType, 4> types;
    int number_kind = 0;
    auto kind_of = [](at::ScalarType type) {
      return (type != at::kBool) + !c10::isIntegralType(type, true) + c10::isComplexType(type);
    };
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (parameters_[i].out || arguments[i].isNone()) continue;
      if (parameters_[i].kind == c10::TypeKind::ScalarTypeType) return;
      if (arguments[i].isScalar() && std::ranges::count(spec_.promoting, i))
        number_kind = std::max(number_kind, kind_of(arguments[i].toScalar().type()));
      bool empty = false;
      for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
        empty |= tensor.numel() == 0;
        if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
          number_kind = std::max(number_kind, kind_of(tensor.scalar_type()));
        } else if (std::find(types.begin(), types.end(), tensor.scalar_type()) == types.end()) {
          types.push_back(tensor.scalar_type());
        }
      });
      if (empty) return;  // CUDA's kernels return before they look at the dtype.
    }
    // A Python number may promote the tensor to a type that has a kernel.
    if (types.empty() || number_kind > kind_of(types[0])) return;
    for (const auto& [lacking, text] : spec_.missing_kernels)
      TORCH_CHECK_NOT_IMPLEMENTED(c10::ArrayRef(lacking) != c10::ArrayRef<at::ScalarType>(types),
                                  text);
  }
};

}  // namespace gputwin
