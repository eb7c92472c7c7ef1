// The shapes and strides of a kernel's results, found without computing them.
#pragma once

#include <ATen/EmptyTensor.h>

#include "kernel.h"

namespace gputwin {

// All that a call's allocations can depend on. An optimizer's step size is new in every call, so
// an operator that works in place is taken not to depend on real numbers.
inline void add_shape(Hash& hash, const c10::IValue& value, bool with_reals) {
  if (value.isTensor() && value.toTensor().defined()) {
    const at::Tensor& tensor = value.toTensor();
    hash.add(tensor.key_set().raw_repr() + tensor.unsafeGetTensorImpl()->is_wrapped_number());
    hash.add(int(tensor.scalar_type()) << 16 | tensor.dim() << 8 | tensor.storage_offset() % 16);
    for (int64_t dim = 0; dim < tensor.dim(); ++dim)
      hash.add(scramble(tensor.size(dim)) + tensor.stride(dim));
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) add_shape(hash, item, with_reals);
    hash.add(value.toListRef().size());
  } else if (value.isInt() || value.isBool()) {
    hash.add(value.isInt() ? value.toInt() * 4 : value.toBool() + 1);
  } else if (value.isDouble()) {
    hash.add(with_reals ? std::bit_cast<uint64_t>(value.toDouble()) + 3 : 3);
  } else {
    hash.add(value.isString() ? std::hash<std::string>{}(value.toStringRef())
                              : 7 + 4 * value.isNone());
  }
}

// Remembers an answer for each form of call.
template <class Answer>
class ByShape {
  std::mutex mutex_;
  ska::flat_hash_map<uint64_t, std::shared_ptr<const Answer>> answers_;

 public:
  template <class Make>
  std::shared_ptr<const Answer> get(const Kernel& kernel, Arguments arguments, Make&& make) {
    Hash hash{reinterpret_cast<uintptr_t>(&kernel) + at::globalContext().deterministicAlgorithms()};
    hash.add(int(c10::get_default_dtype_as_scalartype()) * 2 +
             at::globalContext().userEnabledCuDNN());
    for (const c10::IValue& value : arguments) add_shape(hash, value, !kernel.in_place);
    {
      std::lock_guard<std::mutex> lock(mutex_);
      if (auto found = answers_.find(hash.value); found != answers_.end()) return found->second;
    }
    auto answer = std::make_shared<const Answer>(make());
    decltype(answers_) evicted;  // Dropping a tensor may need the GIL, so not under the lock.
    std::lock_guard<std::mutex> lock(mutex_);
    if (answers_.size() > 1 << 15) evicted.swap(answers_);
    return answers_.emplace(hash.value, answer).first->second;
  }
};

class Rehearsal {
  bool outer_ = std::exchange(rehearsing, true);

 public:
  ~Rehearsal() { rehearsing = outer_; }
};

// Whether `action` ran to its end. Only a signal's exception gets past.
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

struct Plan {
  bool known = false;  // Not where shapes depend on values, nor where the call is wrong.
  std::vector<at::Tensor> models;  // Of the arguments, as the kernel leaves them.
  Stack results;

  static std::shared_ptr<const Plan> of(const Kernel& kernel, Arguments arguments,
                                        const Survey& survey) {
    static auto& plans = *new ByShape<Plan>;
    if (!survey.dense || survey.to_host || kernel.spec.waits) return std::make_shared<const Plan>();
    return plans.get(kernel, arguments, [&] { return Plan(kernel, arguments, survey); });
  }

  Plan() = default;

  // Resizes the `out=` tensors, and puts models of the results in the arguments' place.
  void apply(const Kernel& kernel, Stack& stack, HostView& view) const {
    auto model = models.begin();
    Arguments arguments = kernel.arguments(stack);
    for (size_t i = 0; i < arguments.size(); ++i) {
      for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
        view.pair(tensor, *model++, kernel.slots[i].written);
      });
    }
    view.resize_paired();
    torch::jit::drop(stack, arguments.size());
    stack.insert(stack.end(), results.begin(), results.end());
  }

 private:
  // Several fused optimizers have no kernel for models, and need none.
  static bool only_updates(const Kernel& kernel) {
    return kernel.in_place && kernel.op.schema().returns().empty() &&
           !kernel.op.hasKernelForDispatchKey(c10::DispatchKey::Meta) &&
           !kernel.op.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd);
  }

  Plan(const Kernel& kernel, Arguments arguments, const Survey& survey) : results(arguments.vec()) {
    c10::InferenceMode normal(false);  // The models outlive it.
    OnHost scope;
    Rehearsal rehearsal;
    WithoutTorchFunction plain;
    std::vector<at::Tensor> written;
    kernel.convert(results, survey, at::kMeta, [&](const at::Tensor& tensor, bool writes) {
      at::Tensor model =
          at::detail::empty_strided_meta(tensor.sizes(), tensor.strides(), tensor.scalar_type());
      if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) model = tensor;
      if (writes) written.push_back(model);
      return models.emplace_back(model);
    });
    if (kernel.slots.back().out)
      written.erase(written.begin(),
                    written.end() - std::min(written.size(), kernel.op.schema().returns().size()));
    if (only_updates(kernel)) {
      results.clear();
      known = true;
      return;
    }
    known = succeeds([&] { kernel.compute_shapes(results, survey); });
    // Some kernels for models return a copy of what they write.
    for (size_t n = 0; known && !kernel.makes_tensors && n < results.size() && n < written.size();
         ++n)
      if (results[n].isTensor()) results[n] = written[n];
    for (const c10::IValue& result : results) {
      for_each_tensor(result, [&](const at::Tensor& tensor) {
        known = known && HostView::is_dense(tensor);
        for (const at::Tensor& model : models)
          known = known && (tensor.is_same(model) || !tensor.is_alias_of(model));
      });
    }
  }
};

}  // namespace gputwin
