// The bytes that a tensor covers. `_checks/regions.py` has the Python counterpart.
#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>

#include "python/interpreter.h"

namespace gputwin {

// A run of bytes, repeated along up to four dimensions. For a tensor that needs more, the region
// covers only part of it.
struct Region {
  static constexpr int kMostDims = 4;
  uintptr_t base, address;  // `base` is where the storage begins.
  int64_t run;
  int dims = 0;
  std::array<std::pair<int64_t, int64_t>, kMostDims> steps;  // A stride in bytes, and a count.

  Region(const void* block, int64_t size)
      : base(reinterpret_cast<uintptr_t>(block)), address(base), run(size) {}

  explicit Region(const at::TensorBase& tensor)
      : Region(tensor.storage().data(), tensor.itemsize()) {
    address += tensor.storage_offset() * run;
    if (!tensor.numel() || tensor.is_non_overlapping_and_dense()) {
      run *= tensor.numel();
    } else {
      repeat(tensor.sizes(), tensor.strides());
    }
  }

  // A view with the tensor's strides.
  Region(const at::TensorBase& tensor, c10::IntArrayRef sizes, int64_t offset)
      : Region(tensor.storage().data(), tensor.numel() ? tensor.itemsize() : 0) {
    address += offset * run;
    repeat(sizes, tensor.strides());
  }

  void repeat(c10::IntArrayRef sizes, c10::IntArrayRef strides) {
    c10::SmallVector<std::pair<int64_t, int64_t>, 8> sorted;
    for (size_t dim = 0; dim < sizes.size(); ++dim)
      if (sizes[dim] > 1 && strides[dim]) sorted.emplace_back(strides[dim] * run, sizes[dim]);
    std::sort(sorted.begin(), sorted.end());
    for (auto [stride, count] : sorted) {
      if (!dims && stride <= run) {
        run += stride * (count - 1);
      } else if (dims && stride == steps[dims - 1].first * steps[dims - 1].second) {
        steps[dims - 1].second *= count;
      } else if (dims < kMostDims) {
        steps[dims++] = {stride, count};
      }
    }
  }

  uintptr_t end() const {
    uintptr_t last = address + run;
    for (int dim = 0; dim < dims; ++dim) last += steps[dim].first * (steps[dim].second - 1);
    return last;
  }

  py::tuple to_python() const {
    py::list repeats;
    for (int dim = 0; dim < dims; ++dim)
      repeats.append(py::make_tuple(steps[dim].first, steps[dim].second));
    return py::make_tuple(base, address, run, repeats);
  }
};

}  // namespace gputwin

template <>
struct pybind11::detail::type_caster<gputwin::Region> {
  static constexpr auto name = const_name("tuple");
  static handle cast(const gputwin::Region& region, return_value_policy, handle) {
    return region.to_python().release();
  }
};
