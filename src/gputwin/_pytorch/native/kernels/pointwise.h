// A fast path for pointwise operators on tiny tensors, where boxing the arguments and working out
// the result's shape on the device cost more than all the rest. Other calls go to `Operator`.
#pragma once

#include "kernels/arithmetic.h"
#include "kernels/operator.h"

namespace gputwin {

template <class... Rest>
class Pointwise final : public c10::OperatorKernel {
  using Tensor = at::Tensor;
  using Signature = Tensor(const Tensor&, const Rest&...);
  static constexpr int64_t kTiny = 4096;

  const c10::TypedOperatorHandle<Signature> op_;
  const uint64_t missing_dtypes_;          // A bit for each dtype that CUDA may have no kernel for.
  const std::optional<When> kernel_when_;  // The operands that a kernel in Python takes.
  const std::optional<Arithmetic> arithmetic_;
  const Label& label_;
  const c10::BoxedKernel general_;

  static uint64_t dtypes_in(const std::vector<MissingKernel>& kernels) {
    uint64_t bits = 0;
    for (const auto& [types, text] : kernels)
      for (at::ScalarType type : types) bits |= 1ull << int(type);
    return bits;
  }

  bool qualifies(const at::Scalar&, c10::Device) const { return true; }
  bool qualifies(const Tensor& tensor, c10::Device device) const {
    if (tensor.device() != device) return tensor.unsafeGetTensorImpl()->is_wrapped_number();
    return tensor.numel() <= kTiny && tensor.storage().data() &&
           !(missing_dtypes_ >> int(tensor.scalar_type()) & 1);
  }

  static const at::Scalar& on_cpu(const at::Scalar& number) { return number; }
  static Tensor on_cpu(const Tensor& tensor) {
    return tensor.is_cuda() ? CpuAliases::alias_for_reading(tensor) : tensor;
  }

  static void add_read(Work&, const at::Scalar&) {}
  static void add_read(Work& work, const Tensor& tensor) {
    if (tensor.is_cuda()) work.accesses.emplace_back(Region(tensor), kRead);
  }

  bool needs_python(const Tensor&, const at::Scalar&) const { return false; }
  bool needs_python(const Tensor& self, const Tensor& other) const {
    return operands_match(*kernel_when_, self, other, other.is_cuda());
  }

  // Undefined if the CPU's kernel will not do. The general path then gives CUDA's result or error.
  Tensor on_host(const Tensor& self, const Rest&... rest) const try {
    InCpuKernel scope;
    if (kernel_when_ && (needs_python(self, rest) || ...)) return {};
    return op_.redispatch(c10::DispatchKeySet(c10::DispatchKey::CPU), on_cpu(self),
                          on_cpu(rest)...);
  } catch (const c10::Error&) {
    return {};
  }

  template <class Compute>
  Tensor launch(Compute&& compute, const Tensor& self, const Rest&... rest) const {
    CallSite site(label_.name);
    Tensor result;
    submit(label_, [&](Work& work) {
      result = compute();
      add_read(work, self);
      (add_read(work, rest), ...);
      work.accesses.emplace_back(Region(result), kWrite);
    });
    return result;
  }

  // The second operand for `TinyArithmetic`, or null if it does not take these arguments.
  static const Tensor* second_operand(const Tensor& self) { return &self; }
  static const Tensor* second_operand(const Tensor&, const Tensor& other) { return &other; }
  static const Tensor* second_operand(const Tensor&, const Tensor& other, const at::Scalar& alpha) {
    return alpha.isIntegral(false) && alpha.equal(1) ? &other : nullptr;
  }
  static const Tensor* second_operand(const Tensor& self, const at::Scalar& exponent) {
    return !exponent.isComplex() && !exponent.isBoolean() && exponent.equal(2) ? &self : nullptr;
  }

  // Undefined unless `TinyArithmetic` takes the call.
  Tensor as_arithmetic(const Tensor& self, const Rest&... rest) const {
    const Tensor* other = arithmetic_ ? second_operand(self, rest...) : nullptr;
    if (!other) return {};
    TinyArithmetic operands(self, *other);
    if (!operands.applies(kTiny)) return {};
    return launch([&] { return operands.compute(*arithmetic_); }, self, rest...);
  }

 public:
  Pointwise(Spec spec, const c10::OperatorHandle& op)
      : op_(op.typed<Signature>()),
        missing_dtypes_(dtypes_in(spec.missing_kernels)),
        kernel_when_(spec.operands ? std::optional(spec.kernel_when) : std::nullopt),
        arithmetic_(spec.arithmetic),
        label_(*new Label{"kernel", strdup(spec.name.c_str())}),
        general_(
            c10::BoxedKernel::makeFromFunctor(std::make_unique<Operator>(std::move(spec), op))) {}

  Tensor operator()(c10::DispatchKeySet keys, const Tensor& self, const Rest&... rest) const {
    bool plain = self.is_cuda() && work_queue.only_computes();
    if (plain && qualifies(self, self.device()) && (qualifies(rest, self.device()) && ...)) {
      DeviceScope on(self.device().index());
      if (in_flight.any()) in_flight.await({c10::IValue(self), c10::IValue(rest)...});
      if (Tensor result = as_arithmetic(self, rest...); result.defined()) return result;
      if (Tensor host = on_host(self, rest...); host.defined())
        return launch([&] { return CpuAliases::copy_to_device(host); }, self, rest...);
    }
    return c10::impl::BoxedKernelWrapper<Signature>::call(general_, op_, keys, self, rest...);
  }

  static bool fits(const c10::OperatorHandle& op) {
    std::vector<c10::TypePtr> wanted{c10::getTypePtr<Tensor>(), c10::getTypePtr<Rest>()...};
    return op.schema().returns().size() == 1 &&
           std::ranges::equal(
               op.schema().arguments(), wanted,
               [](const auto& given, const auto& type) { return *given.real_type() == *type; });
  }
};

template <class... Forms>
c10::KernelFunction first_that_fits(Spec spec, const c10::OperatorHandle& op) {
  std::optional<c10::KernelFunction> kernel;
  ((Forms::fits(op) && kernel
                           .emplace(c10::KernelFunction::makeFromUnboxedFunctor<false, Forms>(
                               std::make_unique<Forms>(std::move(spec), op)))
                           .isValid()) ||
   ...);
  return kernel ? *kernel : boxed<Operator>(std::move(spec), op);
}

inline c10::KernelFunction pointwise(Spec spec, const c10::OperatorHandle& op) {
  return first_that_fits<Pointwise<>, Pointwise<at::Tensor>, Pointwise<at::Scalar>,
                         Pointwise<at::Tensor, at::Scalar>>(std::move(spec), op);
}

}  // namespace gputwin
