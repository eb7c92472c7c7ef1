// The kernel that stands in for each of CUDA's. Python decides what it does for an operator, in a
// Spec; this is only the part that runs on every call.
#pragma once

#include "launch.h"

namespace gputwin {

inline c10::OperatorName parse_name(const std::string& name) {
  size_t dot = name.find('.');
  return {name.substr(0, dot), dot == std::string::npos ? "" : name.substr(dot + 1)};
}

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
    Survey survey = look_at(arguments);
    DeviceScope on(survey.device);
    bool vouched = vouched_for && *vouched_for == op;
    if (vouched) {
      vouched_for = nullptr;
    } else {
      check(arguments, survey);
    }
    Site site;
    switch (spec_.route) {
      case Route::Composite: {
        Vouch vouch(delegate_);
        return composite_->callBoxed(op, keys, stack);
      }
      case Route::Direct:
        return op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
      case Route::Host:
        return Launch(kernel_, *stack, survey, vouched).run();
      case Route::Python:
        return kernel_.call_python_kernel(*stack);
    }
  }

 private:
  static inline thread_local const c10::OperatorHandle* vouched_for = nullptr;

  class Vouch {
    const c10::OperatorHandle* previous_;

   public:
    explicit Vouch(const std::optional<c10::OperatorHandle>& op)
        : previous_(std::exchange(vouched_for, op ? &*op : nullptr)) {}
    ~Vouch() { vouched_for = previous_; }
  };

  const Kernel& kernel_;  // Never destroyed: a graph may outlive the dispatcher's entry.
  const Spec& spec_ = kernel_.spec;
  const std::vector<Kernel::Slot>& slots_ = kernel_.slots;
  std::optional<c10::OperatorHandle> delegate_;
  std::optional<c10::SafeKernelFunction> composite_;

  Survey look_at(Arguments arguments) const {
    Survey survey;
    std::optional<c10::DeviceIndex> named;
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (arguments[i].isDevice()) {
        c10::Device device = arguments[i].toDevice();
        if (device.is_cuda()) named = device.index();
        survey.to_host = !device.is_cuda();
      }
      for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
        survey.half |= is_half(tensor.scalar_type());
        survey.dense &= HostView::is_dense(tensor);
        c10::Device device = tensor.device();
        if (device.is_cuda()) {
          if (survey.device < 0) survey.device = device.index();
          survey.other_devices |= survey.device != device.index();
        } else if (device.is_cpu() && tensor.dim() == 0 && !slots_[i].written) {
          survey.cpu_scalars = true;
        } else {
          survey.other_devices = true;
        }
      });
    }
    if (named && (*named >= 0 || survey.device < 0)) survey.device = *named;
    return survey;
  }

  void check(Arguments arguments, const Survey& survey) const {
    if (spec_.mixing != Mixing::Any &&
        (survey.other_devices || (survey.cpu_scalars && spec_.mixing == Mixing::Ask))) {
      WithoutTorchFunction plain;
      in_python([&] {
        interpreter.backend.attr("check_devices")(spec_.name, spec_.key,
                                                  kernel_.to_python(arguments));
      });
    }
    if (!spec_.missing.empty()) check_dtypes(arguments);
    for (const auto& [when, function] : spec_.checks) {
      if (!Kernel::applies(when, survey)) continue;
      WithoutTorchFunction plain;
      in_python([&, &function = function] { function(*kernel_.to_python(arguments)); });
    }
  }

  void check_dtypes(Arguments arguments) const {
    c10::SmallVector<at::ScalarType, 4> types;
    int number_kind = 0;
    auto kind_of = [](at::ScalarType type) {
      return (type != at::kBool) + !c10::isIntegralType(type, true) + c10::isComplexType(type);
    };
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (slots_[i].out || arguments[i].isNone()) continue;
      if (slots_[i].kind == c10::TypeKind::ScalarTypeType) return;
      if (slots_[i].promotes && arguments[i].isScalar())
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
      if (empty) return;  // So do kernels, before they look at the dtype.
    }
    // A Python number may promote the tensor to a type that has a kernel.
    if (types.empty() || number_kind > kind_of(types[0])) return;
    for (const auto& [lacking, text] : spec_.missing)
      TORCH_CHECK_NOT_IMPLEMENTED(c10::ArrayRef(lacking) != c10::ArrayRef<at::ScalarType>(types),
                                  text);
  }
};

}  // namespace gputwin
