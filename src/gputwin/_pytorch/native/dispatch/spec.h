// What `ops/registration.py` tells C++ about one operator. C++ knows no operator by name.
#pragma once

#include "python/interpreter.h"

namespace gputwin {

enum class Route {
  Composite,  // PyTorch's kernel for any device runs on the CUDA tensors.
  Direct,     // The CPU's kernel runs on the CUDA tensors, since it touches only metadata.
  Host,       // The CPU's kernel, or one in Python, runs on CPU aliases.
  Python,     // A kernel in Python runs on the CUDA tensors.
};

// The calls that a Python kernel or a check applies to. Other calls do not enter Python for it.
enum class When {
  Always,
  Half,
  Deterministic,
  Tf32,
  // These are for a kernel with `operands`. See `operands.h`.
  UnsafeDivision,
  HalfWithDeviceScalar,
};

// What a pointwise operator computes, where `kernels/arithmetic.h` can do that.
enum class Arithmetic { Add, Subtract, Multiply, Negate, InverseRoot, Power };

// Which part of a tensor a kernel touches. Most kinds follow another argument, the index.
enum class Indexing {
  Slices,    // Along one dimension, as in `index_select`.
  Elements,  // One element for each index, as in `gather`.
  List,      // With a list of indices and masks, as in `x[a, b]`.
  Flat,      // As if the tensor had one dimension, as in `take`.
  Mask,      // Where a mask that is broadcast to it is true, as in `masked_fill_`.
  Shape,     // As much as the index's shape covers, as of the source of `scatter`.
  Consumed,  // One element for each that a mask sets in `self`, as in `masked_scatter_`.
  Diagonal,  // As in `trace`. It has no index.
  // Triangles, whose index is the number of a diagonal. The last two leave that diagonal out.
  Upper,
  Lower,
  Above,
  Below,
};

struct ArgumentPart {
  size_t argument;
  Indexing how;
  std::optional<size_t> index, dim;  // With no `dim`, it is the first.
};

enum class Touch { Nothing, Read, Write };

// What a kernel does to an argument. That may depend on whether another, the flag, is set: true,
// not zero, or a tensor.
struct ArgumentUse {
  size_t argument;
  std::optional<size_t> flag;
  Touch if_set, otherwise;
};

struct FootprintRules {
  std::vector<ArgumentUse> uses;
  std::vector<ArgumentPart> parts;
};

// A kernel that CUDA lacks: the distinct dtypes of its inputs, in order, and the error's text.
using MissingKernel = std::pair<std::vector<at::ScalarType>, std::string>;

// Each Python function here is called with a tuple of the operator's arguments, and the target.
// Arguments are identified by their positions, which Python has looked up by name.
struct Spec {
  Spec(std::string name, std::string key, Route route)
      : name(std::move(name)), key(std::move(key)), route(route) {}

  std::string name, key;  // As in "aten::add.Tensor" and "CUDA".

  // Computing
  Route route;
  std::string delegate;  // The out= operator that a composite calls, which need not check again.
  bool plain_pointwise = false;  // Few rules apply, so `pointwise.h` may serve it.
  std::optional<Arithmetic> arithmetic;
  std::optional<std::pair<size_t, size_t>> concatenates;  // These tensors, along this dimension.
  py::object kernel;
  When kernel_when = When::Always;
  bool traced = false;                                // See `trace.h`.
  std::optional<std::pair<size_t, size_t>> operands;  // If `kernel_when` depends on them.
  std::vector<at::ScalarType> widened;  // Inputs of these dtypes are computed in float32.
  py::object scratch;                   // Returns a `ScratchPlan`.
  bool synchronizes = false;            // The host needs a result, so it waits for the stream.
  py::object synchronizes_if;           // Likewise, for some shapes. It is asked once for each.
  py::object draws;                     // Returns how far a call moves its generator's offset.
  // Only if time is predicted. It gets the results as a third argument, and returns a number for
  // the kernels of the call.
  py::object cost;

  // Refusing
  py::object launch_limits;  // Raises if the shapes are too large. It is asked once for each.
  std::vector<std::pair<When, py::object>> checks;
  py::object check_devices;        // Called if the arguments are on several devices.
  bool allows_cpu_scalars = true;  // Inputs on the CPU with no dimensions do not count for that.
  std::vector<MissingKernel> missing_kernels;
  std::vector<size_t> promoting;  // A number given for one of these affects the result's dtype.

  // What the kernel touches
  py::object inspect;  // Gets the CPU aliases after the kernel has run on real values.
  FootprintRules footprint;

  // Dry runs
  bool overwrites_self = false;    // It does not read the tensor that it writes.
  bool true_when_skipped = false;  // Its result is true if its input was not computed.
  // Fills in results that are not real, which it gets as a third argument. Returns the number of
  // choices that it has spread indices over, or 0.
  py::object stand_in;
  // On the CPU, it may be skipped though its inputs were computed, from so many elements on.
  std::optional<int64_t> cpu_skippable_from;
};

inline c10::OperatorName parse_name(const std::string& name) {
  size_t dot = name.find('.');
  return {name.substr(0, dot), dot == std::string::npos ? "" : name.substr(dot + 1)};
}

}  // namespace gputwin
