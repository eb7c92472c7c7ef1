// The sizes and strides that `TensorIterator` gives the result of a pointwise operator.
#pragma once

#include <ATen/core/Tensor.h>

#include <numeric>

namespace gputwin {

struct PointwiseLayout {
  at::DimVector sizes, strides;
  std::array<at::DimVector, 2> operand_strides;  // With 0 where an operand is broadcast.
  int64_t count = 1;

  // False unless the operands can be broadcast, and the result is contiguous.
  bool find_contiguous(const at::Tensor& left, const at::Tensor& right) {
    size_t dims = std::max(left.dim(), right.dim());
    sizes.resize(dims, 1);
    strides.resize(dims);
    if (!broadcast_sizes(left) || !broadcast_sizes(right)) return false;
    broadcast_strides(left, operand_strides[0]);
    broadcast_strides(right, operand_strides[1]);
    at::DimVector order(dims);  // From the dimension that varies fastest.
    std::iota(order.rbegin(), order.rend(), 0);
    if (left.sizes() != right.sizes() || !left.is_contiguous() || !right.is_contiguous())
      follow_operands(order);
    int64_t previous = dims;
    for (int64_t dim : order) {
      if (sizes[dim] != 1 && std::exchange(previous, dim) < dim) return false;
      strides[dim] = count;
      count *= sizes[dim];
    }
    return true;
  }

 private:
  bool broadcast_sizes(const at::Tensor& operand) {
    auto size = sizes.end() - operand.dim();
    for (int64_t own : operand.sizes()) {
      if (*size == 1) *size = own;
      if (*size++ != own && own != 1) return false;
    }
    return true;
  }

  void broadcast_strides(const at::Tensor& operand, at::DimVector& steps) const {
    c10::IntArrayRef own_sizes = operand.sizes(), own_strides = operand.strides();
    steps.resize(sizes.size());
    for (size_t own = 0, dim = sizes.size() - own_sizes.size(); own < own_sizes.size();
         ++own, ++dim)
      if (own_sizes[own] == sizes[dim]) steps[dim] = own_strides[own];
  }

  // Whether `a` varies more slowly than `b`, by the first operand that tells.
  std::optional<bool> is_outside(int64_t a, int64_t b) const {
    for (const at::DimVector& steps : operand_strides) {
      if (!steps[a] || !steps[b]) continue;
      if (steps[a] != steps[b]) return steps[a] > steps[b];
      if (sizes[a] > sizes[b]) return true;
    }
    return std::nullopt;
  }

  // Each dimension moves towards the front, and passes over those that no operand orders it with.
  void follow_operands(at::DimVector& order) const {
    for (size_t next = 1; next < order.size(); ++next) {
      for (size_t at = next, other = next; other--;) {
        std::optional<bool> outside = is_outside(order[other], order[at]);
        if (outside == false) break;
        if (outside == true) std::swap(order[other], order[std::exchange(at, other)]);
      }
    }
  }
};

}  // namespace gputwin
