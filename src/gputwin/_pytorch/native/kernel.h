// Computing one operator on tensors that are not the device's: host aliases, or models with no
// data.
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

// How a kernel picks from its first argument.
enum class Indexing {
  None,
  Slices,    // A dimension and an index follow it, as in `index_select`.
  Elements,  // The same, as in `gather`.
  List,      // A list of indices and masks follows it.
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
  bool plain_pointwise = false;  // No rule applies to it, so `pointwise.h` may serve it.
  py::object kernel;
  When kernel_when = When::Always;
  Indexing indexing = Indexing::None;
  std::vector<std::pair<When, py::object>> checks;
  py::object footprint;  // Gives the `Script` of what CUDA's kernel allocates.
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

class Kernel {
 public:
  struct Slot {
    c10::TypeKind kind;
    bool written, out;
    bool promotes;  // As a number, it has a say in the result's dtype.
    bool chance;    // It is the probability of dropping an element.
  };

  const Spec& spec;  // Never destroyed: the dispatcher outlives the interpreter.
  const c10::OperatorHandle op;
  std::vector<Slot> slots;
  bool in_place = false, makes_tensors = false;

  Kernel(Spec given, const c10::OperatorHandle& handle)
      : spec(*new Spec(std::move(given))), op(handle), dense_key_(spec.key == "CUDA") {
    static const std::set<std::string> operands{"self",     "other", "min", "max",
                                                "exponent", "x",     "n"};
    bool random = op.hasTag(at::Tag::nondeterministic_seeded);
    for (const c10::Argument& argument : op.schema().arguments()) {
      c10::TypePtr type = argument.real_type();
      if (auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
      bool chance = random && (argument.name() == "p" || argument.name().starts_with("dropout"));
      slots.push_back({type->kind(), is_written(argument), argument.is_out(),
                       operands.contains(argument.name()), chance});
      in_place |= is_written(argument) && !argument.is_out();
    }
    for (const c10::Argument& result : op.schema().returns()) makes_tensors |= !result.alias_info();
  }

  Arguments arguments(const Stack& stack) const { return torch::jit::last(stack, slots.size()); }

  // The generator that a call draws from, if it draws.
  Generator* generator(Arguments arguments) const {
    for (size_t i = 0; i < slots.size(); ++i)
      if (slots[i].kind == c10::TypeKind::GeneratorType)
        return chosen_generator(arguments[i].toOptional<at::Generator>());
    for (size_t i = 0; i < slots.size(); ++i)
      if (slots[i].chance && arguments[i].isDouble() && arguments[i].toDouble() > 0)
        return chosen_generator({});
    return nullptr;
  }

  // Moves the arguments off the device: `map` gets each tensor, and whether it is written.
  template <class Map>
  void convert(Stack& stack, const Survey& survey, c10::DeviceType to, Map&& map) const {
    size_t first = stack.size() - slots.size();
    for (size_t i = 0; i < slots.size(); ++i) {
      c10::IValue& value = stack[first + i];
      if (slots[i].kind == c10::TypeKind::GeneratorType) {
        // A CUDA generator alone leads here too. The CPU's kernel then refuses it.
        if (survey.device >= 0) value = host_generator(value.toOptional<at::Generator>());
      } else if (slots[i].kind == c10::TypeKind::DeviceObjType) {
        if (!value.isNone()) value = c10::Device(to);
      } else {
        replace_tensors(value,
                        [&](const at::Tensor& tensor) { return map(tensor, slots[i].written); });
      }
    }
  }

  // The caller holds an `OnHost`.
  void compute(Stack& stack, const Survey& survey) const {
    try {
      survey.half ? compute_half(stack, survey) : compute_as_given(stack, survey);
    } catch (const c10::Error& error) {
      if (!rehearsing) ask("reword_failure", spec.name, error.what_without_backtrace());
      throw;
    } catch (const python_error& error) {
      if (!rehearsing) ask("reword_failure", spec.name, error.what());
      throw;
    }
  }

  void compute_shapes(Stack& stack, const Survey& survey) const {
    has_python_kernel(survey) ? call_python_kernel(stack) : op.callBoxed(stack);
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

  py::tuple to_python(Arguments arguments) const {
    py::tuple result(arguments.size());
    for (size_t i = 0; i < arguments.size(); ++i) {
      bool dtype = slots[i].kind == c10::TypeKind::ScalarTypeType && arguments[i].isInt();
      result[i] =
          dtype ? py::cast(arguments[i].toScalarType()) : torch::jit::toPyObject(arguments[i]);
    }
    return result;
  }

  void call_python_kernel(Stack& stack) const {
    WithoutTorchFunction plain;
    in_python([&] {
      py::object result = spec.kernel(*to_python(arguments(stack)));
      torch::jit::drop(stack, slots.size());
      const auto& returns = op.schema().returns();
      for (size_t i = 0; i < returns.size(); ++i) {
        py::object item = returns.size() == 1 ? result : py::object(py::tuple(result)[i]);
        stack.push_back(torch::jit::toIValue(item, returns[i].type(), std::nullopt));
      }
    });
  }

 private:
  bool dense_key_;

  bool has_python_kernel(const Survey& survey) const {
    return spec.kernel && applies(spec.kernel_when, survey);
  }

  void compute_as_given(Stack& stack, const Survey& survey) const {
    if (has_python_kernel(survey)) {
      call_python_kernel(stack);
    } else if (dense_key_) {
      op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
    } else {
      op.callBoxed(stack);
    }
  }

  void compute_half(Stack& stack, const Survey& survey) const {
    size_t first = stack.size() - slots.size();
    Stack arguments(stack.begin() + first, stack.end());
    std::optional<at::ScalarType> half = sole_half_type(arguments);
    if (!half || std::find(spec.widened.begin(), spec.widened.end(), *half) == spec.widened.end()) {
      try {
        return compute_as_given(stack, survey);
      } catch (const c10::NotImplementedError& error) {
        if (!half || error.msg().find("not implemented for") == std::string::npos) throw;
      }
    }
    call_widened(op.schema(), *half, arguments,
                 [&](Stack& wide) { compute_as_given(wide, survey); });
    stack.resize(first);
    stack.insert(stack.end(), arguments.begin(), arguments.end());
  }
};

}  // namespace gputwin
