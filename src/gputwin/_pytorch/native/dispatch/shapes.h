// The shapes and strides of a kernel's results, found without computing them.
#pragma once

#include <ATen/EmptyTensor.h>

#include "dispatch/kernel.h"

namespace gputwin {

// Whether `action` ran to its end. Only exceptions such as KeyboardInterrupt are passed on.
template <class Action>
bool succeeds(Action&& action) {
  try {
    action();
    return true;
  } catch (py::error_already_set& error) {
    InPython scope;
    if (!error.matches(PyExc_Exception)) throw;
  } catch (python_error& error) {
    InPython scope;
    error.restore();
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) throw;
    PyErr_Clear();
  } catch (const std::exception&) {
  }
  return false;
}

struct ShapePlan {
  bool known = false;                 // False if shapes depend on values, or if the call is wrong.
  std::vector<at::Tensor> meta_args;  // As the meta kernel has left them.
  Stack results;

  static std::shared_ptr<const ShapePlan> of(const Kernel& kernel, Arguments arguments,
                                             const ArgSummary& summary) {
    static auto& plans = *new CacheByShapes<ShapePlan>;
    if (!summary.dense || summary.to_host || kernel.spec.synchronizes)
      return std::make_shared<const ShapePlan>();
    return plans.get(kernel, arguments, [&] { return ShapePlan(kernel, arguments, summary); });
  }

  ShapePlan() = default;

  // Resizes the `out=` tensors, and replaces the arguments on the stack by the meta results.
  void apply(const Kernel& kernel, Stack& stack, CpuAliases& aliases) const {
    auto meta = meta_args.begin();
    Arguments arguments = kernel.arguments(stack);
    for (size_t i = 0; i < arguments.size(); ++i) {
      for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
        aliases.pair(tensor, *meta++, kernel.parameters[i].written);
      });
    }
    aliases.resize_paired();
    torch::jit::drop(stack, arguments.size());
    stack.insert(stack.end(), results.begin(), results.end());
  }

 private:
  // Several fused optimizers have no meta kernel, and need none.
  static bool only_updates(const Kernel& kernel) {
    return kernel.in_place && kernel.op.schema().returns().empty() &&
           !kernel.op.hasKernelForDispatchKey(c10::DispatchKey::Meta) &&
           !kernel.op.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd);
  }

  ShapePlan(const Kernel& kernel, Arguments arguments, const ArgSummary& summary)
      : results(arguments.vec()) {
    c10::InferenceMode normal(false);  // The cached tensors outlive inference mode.
    InCpuKernel scope;
    TrialRun trial;
    WithoutTorchFunction plain;
    std::vector<at::Tensor> written;
    kernel.convert(results, summary, at::kMeta, [&](const at::Tensor& tensor, bool writes) {
      at::Tensor meta =
          at::detail::empty_strided_meta(tensor.sizes(), tensor.strides(), tensor.scalar_type());
      if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) meta = tensor;
      if (writes) written.push_back(meta);
      return meta_args.emplace_back(meta);
    });
    if (kernel.parameters.back().out)
      written.erase(written.begin(),
                    written.end() - std::min(written.size(), kernel.op.schema().returns().size()));
    if (only_updates(kernel)) {
      results.clear();
      known = true;
      return;
    }
    known = succeeds([&] { kernel.compute_shapes(results, summary); });
    // Some meta kernels return a copy of what they write.
    for (size_t n = 0; known && !kernel.makes_tensors && n < results.size() && n < written.size();
         ++n)
      if (results[n].isTensor()) results[n] = written[n];
    for (const c10::IValue& result : results) {
      for_each_tensor(result, [&](const at::Tensor& tensor) {
        known = known && CpuAliases::is_dense(tensor);
        for (const at::Tensor& meta : meta_args)
          known = known && (tensor.is_same(meta) || !tensor.is_alias_of(meta));
      });
    }
  }
};

}  // namespace gputwin
