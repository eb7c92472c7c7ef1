// Computing one operator on CPU aliases or on meta tensors.
#pragma once

#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "dispatch/operands.h"
#include "dispatch/shape_cache.h"
#include "dispatch/spec.h"
#include "dispatch/trace.h"
#include "dispatch/widening.h"
#include "runtime/generator.h"

// Declared here because their header doubles the time to compile.
namespace torch::jit {
py::object toPyObject(c10::IValue value);
c10::IValue toIValue(py::handle object, const c10::TypePtr& type, std::optional<int32_t> length);
}  // namespace torch::jit

namespace gputwin {

using torch::jit::Stack;
using Arguments = c10::ArrayRef<c10::IValue>;

// What one pass over the arguments tells.
struct ArgSummary {
  c10::DeviceIndex device = -1;
  bool to_host = false;  // A `device=` argument names the CPU.
  bool cpu_scalars = false, other_devices = false, half = false, dense = true;
  bool plain = true;  // All tensors are dense, on one GPU, and neither subclasses nor lazy views.
};

class Kernel {
 public:
  struct Parameter {
    c10::TypeKind kind;
    bool written, out;
  };

  const Spec& spec;  // Never destroyed: the dispatcher outlives the interpreter.
  const c10::OperatorHandle op;
  const Label label{"kernel", spec.name.c_str()};
  std::vector<Parameter> parameters;
  std::optional<size_t> generator_position;
  bool in_place = false, makes_tensors = false;

  Kernel(Spec given, const c10::OperatorHandle& handle)
      : spec(*new Spec(std::move(given))), op(handle), dense_key_(spec.key == "CUDA") {
    for (const c10::Argument& argument : op.schema().arguments()) {
      c10::TypePtr type = argument.real_type();
      if (auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
      if (type->kind() == c10::TypeKind::GeneratorType) generator_position = parameters.size();
      parameters.push_back({type->kind(), is_written(argument), argument.is_out()});
      in_place |= is_written(argument) && !argument.is_out();
    }
    for (const c10::Argument& result : op.schema().returns()) makes_tensors |= !result.alias_info();
  }

  Arguments arguments(const Stack& stack) const {
    return torch::jit::last(stack, parameters.size());
  }

  // What the kernel gets in place of a CUDA generator. One in Python asks `Draw` for its state.
  c10::IValue generator_argument(const ArgSummary& summary) const {
    return has_python_kernel(summary) ? c10::IValue() : host_generator();
  }

  // Moves the arguments off the device: `map` gets each tensor, and whether it is written.
  template <class Map>
  void convert(Stack& stack, const ArgSummary& summary, c10::DeviceType to, Map&& map) const {
    size_t first = stack.size() - parameters.size();
    for (size_t i = 0; i < parameters.size(); ++i) {
      c10::IValue& value = stack[first + i];
      if (parameters[i].kind == c10::TypeKind::GeneratorType) {
        // CPU tensors with a CUDA generator are dispatched here too. Left as it is, the generator
        // is refused by the CPU's kernel.
        if (summary.device >= 0) value = generator_argument(summary);
      } else if (parameters[i].kind == c10::TypeKind::DeviceObjType) {
        if (!value.isNone()) value = c10::Device(to);
      } else {
        replace_tensors(
            value, [&](const at::Tensor& tensor) { return map(tensor, parameters[i].written); });
      }
    }
  }

  // The caller must hold an `InCpuKernel`.
  void compute(Stack& stack, const ArgSummary& summary) const {
    try {
      summary.half ? compute_half(stack, summary) : compute_as_given(stack, summary);
    } catch (const c10::Error& error) {
      if (!TrialRun::active) backend.raise_as_cuda(spec.name, error.what_without_backtrace());
      throw;
    } catch (const python_error& error) {
      if (!TrialRun::active) backend.raise_as_cuda(spec.name, error.what());
      throw;
    }
  }

  // As `compute`, for values that are not a dry run's stand-ins.
  void compute_real(Stack& stack, const ArgSummary& summary) const {
    if (C10_LIKELY(!spec.inspect)) return compute(stack, summary);
    Stack given = arguments(stack).vec();
    compute(stack, summary);
    WithoutTorchFunction plain;
    in_python([&] { call_rule(spec.inspect, given); });
  }

  void compute_shapes(Stack& stack, const ArgSummary& summary) const {
    has_python_kernel(summary) ? call_python_kernel(stack) : op.callBoxed(stack);
  }

  static bool applies(When when, const ArgSummary& summary) {
    at::Context& context = at::globalContext();
    switch (when) {
      case When::Half:
        return summary.half;
      case When::Deterministic:
        return context.deterministicAlgorithms();
      case When::Tf32:
        return !summary.half && allows_tf32(at::Float32Op::MATMUL) &&
               !at::NoTF32Guard::should_disable_tf32();
      default:
        return true;
    }
  }

  // Calls one of the spec's functions. Needs the GIL.
  py::object call_rule(py::handle rule, Arguments arguments) const {
    return rule(to_python(arguments), targets.current());
  }

  int64_t call_with_results(py::handle rule, Arguments arguments, Arguments results) const {
    WithoutTorchFunction plain;
    return in_python([&] {
      py::list outs;
      for (const c10::IValue& result : results) outs.append(torch::jit::toPyObject(result));
      return rule(to_python(arguments), targets.current(), outs).cast<int64_t>();
    });
  }

  void call_python_kernel(Stack& stack) const {
    WithoutTorchFunction plain;
    in_python([&] {
      py::object result = call_rule(spec.kernel, arguments(stack));
      torch::jit::drop(stack, parameters.size());
      const auto& returns = op.schema().returns();
      for (size_t i = 0; i < returns.size(); ++i) {
        py::object item = returns.size() == 1 ? result : py::object(py::tuple(result)[i]);
        stack.push_back(torch::jit::toIValue(item, returns[i].type(), std::nullopt));
      }
    });
  }

 private:
  bool dense_key_;

  py::tuple to_python(Arguments arguments) const {
    py::tuple result(arguments.size());
    for (size_t i = 0; i < arguments.size(); ++i) {
      bool dtype = parameters[i].kind == c10::TypeKind::ScalarTypeType && arguments[i].isInt();
      result[i] =
          dtype ? py::cast(arguments[i].toScalarType()) : torch::jit::toPyObject(arguments[i]);
    }
    return result;
  }

  bool has_python_kernel(const ArgSummary& summary) const {
    if (generator_position && summary.device < 0) return false;  // See `convert`.
    return spec.kernel && !spec.operands && applies(spec.kernel_when, summary);
  }

  bool has_kernel_for_operands(const Stack& stack, const ArgSummary& summary) const {
    // A dry run's stand-in divisor of 0 must not give a huge quotient.
    if (C10_LIKELY(!spec.operands) || TrialRun::active) return false;
    Arguments given = arguments(stack);
    return operands_match(spec.kernel_when, given[spec.operands->first].toTensor(),
                          given[spec.operands->second].toTensor(), !summary.cpu_scalars);
  }

  void call_or_replay_kernel(Stack& stack, const ArgSummary& summary) const {
    if (!spec.traced || !summary.dense || !KernelTrace::can_record())
      return call_python_kernel(stack);
    // A kernel may ask whether its float32 arguments stand for half precision.
    static auto& traces = *new std::array<CacheByShapes<KernelTrace>, 2>;
    bool has_run = false;
    auto trace = traces[widened_from.has_value()].get(this, true, arguments(stack), [&] {
      has_run = true;
      return KernelTrace(stack, parameters.size(), [&] { call_python_kernel(stack); });
    });
    if (!has_run) trace->can_replay() ? trace->replay(stack) : call_python_kernel(stack);
  }

  void compute_as_given(Stack& stack, const ArgSummary& summary) const {
    if (has_python_kernel(summary) || has_kernel_for_operands(stack, summary)) {
      call_or_replay_kernel(stack, summary);
    } else if (dense_key_) {
      op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
    } else {
      op.callBoxed(stack);
    }
  }

  void compute_half(Stack& stack, const ArgSummary& summary) const {
    size_t first = stack.size() - parameters.size();
    Stack arguments(stack.begin() + first, stack.end());
    std::optional<at::ScalarType> half = sole_half_type(arguments);
    if (!half || std::find(spec.widened.begin(), spec.widened.end(), *half) == spec.widened.end()) {
      try {
        return compute_as_given(stack, summary);
      } catch (const c10::NotImplementedError& error) {
        if (!half || error.msg().find("not implemented for") == std::string::npos) throw;
      }
    }
    call_widened(op.schema(), *half, arguments,
                 [&](Stack& wide) { compute_as_given(wide, summary); });
    stack.resize(first);
    stack.insert(stack.end(), arguments.begin(), arguments.end());
  }
};

}  // namespace gputwin
