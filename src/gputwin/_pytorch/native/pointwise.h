// A short way for pointwise operators on tiny tensors, where boxing the arguments and working out
// the result's shape on the device cost more than all the rest. Other calls take the usual way.
#pragma once

#include "operator.h"

namespace gputwin {

template <class... Rest>
class Pointwise final : public c10::OperatorKernel {
  using Tensor = at::Tensor;
  using Signature = Tensor(const Tensor&, const Rest&...);
  static constexpr int64_t kTiny = 1024;

  const c10::TypedOperatorHandle<Signature> op_;
  const uint64_t lacking_;  // A bit for each dtype that CUDA may have no kernel for.
  const c10::BoxedKernel usual_;

  static uint64_t dtypes_in(const std::vector<MissingKernel>& kernels) {
    uint64_t bits = 0;
    for (const auto& [types, text] : kernels)
      for (at::ScalarType type : types) bits |= 1ull << int(type);
    return bits;
  }

  bool suits(const at::Scalar&, c10::Device) const { return true; }
  bool suits(const Tensor& tensor, c10::Device device) const {
    if (tensor.device() != device) return tensor.unsafeGetTensorImpl()->is_wrapped_number();
    return tensor.numel() <= kTiny && tensor.storage().data() &&
           !(lacking_ >> int(tensor.scalar_type()) & 1);
  }

  static const at::Scalar& read(const at::Scalar& number, Uses&) { return number; }
  static Tensor read(const Tensor& tensor, Uses& uses) {
    if (!tensor.is_cuda()) return tensor;
    uses.emplace_back(Region(tensor), kRead);
    return HostView::for_reading(tensor);
  }

  // Nothing if it fails: the usual way then fails as CUDA would.
  Tensor on_host(Uses& uses, const Tensor& self, const Rest&... rest) const try {
    OnHost scope;
    return op_.redispatch(c10::DispatchKeySet(c10::DispatchKey::CPU), read(self, uses),
                          read(rest, uses)...);
  } catch (const c10::Error&) {
    return {};
  }

 public:
  Pointwise(Spec spec, const c10::OperatorHandle& op)
      : op_(op.typed<Signature>()),
        lacking_(dtypes_in(spec.missing)),
        usual_(c10::BoxedKernel::makeFromFunctor(std::make_unique<Operator>(std::move(spec), op))) {
  }

  Tensor operator()(c10::DispatchKeySet keys, const Tensor& self, const Rest&... rest) const {
    bool plain = self.is_cuda() && !dry && !access_log.tracing && !access_log.is_capturing();
    if (plain && suits(self, self.device()) && (suits(rest, self.device()) && ...)) {
      DeviceScope on(self.device().index());
      Uses uses;
      if (Tensor host = on_host(uses, self, rest...); host.defined()) {
        Site site;
        Tensor result = HostView::copy_to_device(host);
        uses.emplace_back(Region(result), kWrite);
        access_log.add(uses);
        return result;
      }
    }
    return c10::impl::BoxedKernelWrapper<Signature>::call(usual_, op_, keys, self, rest...);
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
  return first_that_fits<Pointwise<>, Pointwise<at::Tensor>, Pointwise<at::Tensor, at::Scalar>>(
      std::move(spec), op);
}

}  // namespace gputwin
