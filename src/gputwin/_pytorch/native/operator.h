// The kernel that stands in for each of CUDA's. Python decides what it does for an operator, in a
// Spec; this is only the part that runs on every call.
#pragma once

#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <set>

#include "generator.h"
#include "widening.h"

// Declared here because their header doubles the time to compile.
namespace torch::jit {
py::object toPyObject(c10::IValue value);
c10::IValue toIValue(py::handle object, const c10::TypePtr& type, std::optional<int32_t> length);
}  // namespace torch::jit

namespace gputwin {

using torch::jit::Stack;
using Arguments = c10::ArrayRef<c10::IValue>;

enum class Route {
  Composite,  // PyTorch's kernel for any device, on the device's tensors.
  Direct,     // The CPU's kernel on the device's tensors, where it touches metadata only.
  Host,       // The CPU's kernel, or a Python one, on host aliases.
  Python,     // A Python kernel on the device's tensors.
};

enum class When { Always, Half, Deterministic, Tf32 };

// What happens when the arguments are not all on one device.
enum class Mixing {
  Any,      // Nothing.
  Scalars,  // Inputs on the CPU with no dimensions pass. Otherwise as Ask.
  Ask,      // The backend decides.
};

// A kernel that CUDA lacks: the distinct dtypes of its inputs, in order, and the error's text.
using MissingKernel = std::pair<std::vector<at::ScalarType>, std::string>;

struct Spec {
  Spec(std::string name, std::string key, Route route, Mixing mixing)
      : name(std::move(name)), key(std::move(key)), route(route), mixing(mixing) {}

  std::string name, key;
  Route route;
  Mixing mixing;
  std::string delegate;  // The out= operator that a Composite calls, which need not check again.
  py::object kernel;
  When kernel_when = When::Always;
  std::vector<std::pair<When, py::object>> checks;
  std::vector<MissingKernel> missing;
  std::vector<at::ScalarType> widened;  // These are computed in float32 from the start.
  bool waits = false;                   // The host needs a result, so it waits for the stream.
};

// What one pass over the arguments tells.
struct Survey {
  c10::DeviceIndex device = -1;
  bool to_host = false;  // A `device=` argument names the CPU.
  bool cpu_scalars = false, other_devices = false, half = false, dense = true;
};

class Operator final : public c10::OperatorKernel {
 public:
  static void install(Spec spec) {
    c10::OperatorName name = parse_name(spec.name);
    c10::DispatchKey key = c10::parseDispatchKey(spec.key);
    c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
    std::optional<c10::OperatorHandle> handle = dispatcher.findSchema(name);
    if (!handle) return;
    auto functor = std::make_unique<Operator>(std::move(spec), *handle, key);
    auto kernel = c10::KernelFunction::makeFromBoxedKernel(
        c10::BoxedKernel::makeFromFunctor(std::move(functor)));
    new c10::RegistrationHandleRAII(
        dispatcher.registerImpl(name, key, std::move(kernel), std::nullopt, nullptr, "gputwin"));
  }

  Operator(Spec spec, const c10::OperatorHandle& handle, c10::DispatchKey key)
      : spec_(*new Spec(std::move(spec))), dense_key_(key == c10::DispatchKey::CUDA) {
    for (const c10::Argument& argument : handle.schema().arguments()) {
      c10::TypePtr type = argument.real_type();
      if (auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
      static const std::set<std::string> operands{"self", "other", "min", "max", "exponent", "x", "n"};
      slots_.push_back({type->kind(), is_written(argument), argument.is_out(), operands.contains(argument.name())});
    }
    if (!spec_.delegate.empty())
      delegate_ = c10::Dispatcher::singleton().findSchema(parse_name(spec_.delegate));
    // PyTorch has no kernels of its own for this backend, so its table holds the generic one.
    if (spec_.route == Route::Composite)
      composite_.emplace(handle.getComputedKernelForDispatchKey(c10::DispatchKey::VE));
  }

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    Arguments arguments = torch::jit::last(*stack, slots_.size());
    Survey survey = look_at(arguments);
    DeviceScope on(survey.device);
    if (vouched_for && *vouched_for == op) {
      vouched_for = nullptr;
    } else {
      check(op, arguments, survey);
    }
    switch (spec_.route) {
      case Route::Composite: {
        Vouch vouch(delegate_);
        return composite_->callBoxed(op, keys, stack);
      }
      case Route::Direct:
        return op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
      case Route::Host:
        return run_on_host(op, *stack, survey);
      case Route::Python:
        return call_python_kernel(op, *stack);
    }
  }

 private:
  struct Slot {
    c10::TypeKind kind;
    bool written, out;
    bool promotes;  // As a number, it has a say in the result's dtype.
  };

  static inline thread_local const c10::OperatorHandle* vouched_for = nullptr;

  class Vouch {
    const c10::OperatorHandle* previous_;

   public:
    explicit Vouch(const std::optional<c10::OperatorHandle>& op)
        : previous_(std::exchange(vouched_for, op ? &*op : nullptr)) {}
    ~Vouch() { vouched_for = previous_; }
  };

  const Spec& spec_;  // Never destroyed: the dispatcher outlives the interpreter.
  bool dense_key_;
  std::vector<Slot> slots_;
  std::optional<c10::OperatorHandle> delegate_;
  std::optional<c10::SafeKernelFunction> composite_;

  static c10::OperatorName parse_name(const std::string& name) {
    size_t dot = name.find('.');
    return {name.substr(0, dot), dot == std::string::npos ? "" : name.substr(dot + 1)};
  }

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

  static bool applies(When when, const Survey& survey) {
    at::Context& context = at::globalContext();
    switch (when) {
      case When::Half:
        return survey.half;
      case When::Deterministic:
        return context.deterministicAlgorithms();
      case When::Tf32:
        return context.float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) ==
            at::Float32Precision::TF32;
      default:
        return true;
    }
  }

  void check(const c10::OperatorHandle& op, Arguments arguments, const Survey& survey) const {
    if (spec_.mixing != Mixing::Any &&
        (survey.other_devices || (survey.cpu_scalars && spec_.mixing == Mixing::Ask))) {
      WithoutTorchFunction plain;
      in_python([&] {
        interpreter.backend.attr("check_devices")(spec_.name, spec_.key, to_python(arguments));
      });
    }
    if (!spec_.missing.empty()) check_dtypes(arguments);
    for (const auto& [when, function] : spec_.checks) {
      if (!applies(when, survey)) continue;
      WithoutTorchFunction plain;
      in_python([&, &function = function] { function(*to_python(arguments)); });
    }
    if (spec_.waits) guard.synchronizeStream(guard.getStream(gpu(current.device)));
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
      TORCH_CHECK_NOT_IMPLEMENTED(c10::ArrayRef(lacking) != c10::ArrayRef<at::ScalarType>(types), text);
  }

  py::tuple to_python(Arguments arguments) const {
    py::tuple result(arguments.size());
    for (size_t i = 0; i < arguments.size(); ++i) {
      bool dtype = slots_[i].kind == c10::TypeKind::ScalarTypeType && arguments[i].isInt();
      result[i] = dtype ? py::cast(arguments[i].toScalarType()) : torch::jit::toPyObject(arguments[i]);
    }
    return result;
  }

  void call_python_kernel(const c10::OperatorHandle& op, Stack& stack) const {
    WithoutTorchFunction plain;
    in_python([&] {
      py::object result = spec_.kernel(*to_python(torch::jit::last(stack, slots_.size())));
      torch::jit::drop(stack, slots_.size());
      const auto& returns = op.schema().returns();
      for (size_t i = 0; i < returns.size(); ++i) {
        py::object item = returns.size() == 1 ? result : py::object(py::tuple(result)[i]);
        stack.push_back(torch::jit::toIValue(item, returns[i].type(), std::nullopt));
      }
    });
  }

  void run_on_host(const c10::OperatorHandle& op, Stack& stack, const Survey& survey) const {
    static std::atomic<bool> noted;
    if (C10_UNLIKELY(!noted.load(std::memory_order_relaxed)) && !noted.exchange(true))
      ask("note_first_kernel");
    HostView view;
    size_t first = stack.size() - slots_.size();
    for (size_t i = 0; i < slots_.size(); ++i) {
      c10::IValue& value = stack[first + i];
      if (slots_[i].kind == c10::TypeKind::GeneratorType) {
        // A CUDA generator alone leads here too. The CPU's kernel then refuses it.
        if (survey.device < 0) continue;
        value = host_generator(value.toOptional<at::Generator>());
      } else if (slots_[i].kind == c10::TypeKind::DeviceObjType) {
        if (!value.isNone()) value = c10::Device(at::kCPU);
      } else {
        replace_tensors(value, [&](const at::Tensor& t) { return view.lend(t, slots_[i].written); });
      }
    }
    try {
      OnHost scope;
      if (survey.half) {
        compute_half(op, stack, survey);
      } else {
        compute(op, stack, survey);
      }
    } catch (const c10::Error& error) {
      ask("reword_failure", spec_.name, error.what_without_backtrace());
      throw;
    }
    view.write_back();
    if (survey.to_host) return;
    for (size_t i = first; i < stack.size(); ++i)
      replace_tensors(stack[i], [&](const at::Tensor& result) { return view.adopt(result); });
  }

  void compute(const c10::OperatorHandle& op, Stack& stack, const Survey& survey) const {
    if (spec_.kernel && applies(spec_.kernel_when, survey)) {
      call_python_kernel(op, stack);
    } else if (dense_key_) {
      op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
    } else {
      op.callBoxed(stack);
    }
  }

  void compute_half(const c10::OperatorHandle& op, Stack& stack, const Survey& survey) const {
    size_t first = stack.size() - slots_.size();
    Stack arguments(stack.begin() + first, stack.end());
    std::optional<at::ScalarType> half = sole_half_type(arguments);
    if (!half || std::find(spec_.widened.begin(), spec_.widened.end(), *half) == spec_.widened.end()) {
      try {
        return compute(op, stack, survey);
      } catch (const c10::NotImplementedError& error) {
        if (!half || error.msg().find("not implemented for") == std::string::npos) throw;
      }
    }
    call_widened(op.schema(), *half, arguments, [&](Stack& wide) { compute(op, wide, survey); });
    stack.resize(first);
    stack.insert(stack.end(), arguments.begin(), arguments.end());
  }
};

}  // namespace gputwin
