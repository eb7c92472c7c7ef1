// Arithmetic on tiny float32 tensors, computed straight into device memory. These are half of a
// small model's kernels, and setting up the CPU's costs more than they do. Each operation here is
// rounded exactly, so the results are the CPU's.
#pragma once

#include "kernels/pointwise_layout.h"
#include "kernels/primitives.h"

namespace gputwin {

class TinyArithmetic {
  using Four = float __attribute__((vector_size(16), aligned(4), may_alias));

  const at::Tensor &left_, &right_;
  const bool is_number_ = right_.unsafeGetTensorImpl()->is_wrapped_number();
  PointwiseLayout layout_;

 public:
  // `left` is on the device, and so is `right` unless it is a Python number. An operation with one
  // operand gets that twice.
  TinyArithmetic(const at::Tensor& left, const at::Tensor& right) : left_(left), right_(right) {}

  // Whether the result is a contiguous float32 tensor of 1 to `most` elements.
  bool applies(int64_t most) {
    at::ScalarType type = right_.scalar_type();
    return left_.scalar_type() == at::kFloat &&
           (is_number_ ? type == at::kDouble || type == at::kLong : type == at::kFloat) &&
           layout_.find_contiguous(left_, right_) && layout_.count && layout_.count <= most;
  }

  at::Tensor compute(Arithmetic operation) const {
    NewTensor described(layout_.sizes, at::kFloat);
    at::Tensor result = at::detail::empty_strided_generic(layout_.sizes, layout_.strides,
                                                          &device_memory, kCudaKeys, at::kFloat);
    auto* out = static_cast<float*>(result.mutable_data_ptr());
    switch (operation) {
      case Arithmetic::Add:
        return fill(out, [](auto a, auto b) { return a + b; }), result;
      case Arithmetic::Subtract:
        return fill(out, [](auto a, auto b) { return a - b; }), result;
      case Arithmetic::Negate:
        return fill(out, [](auto a, auto) { return -a; }), result;
      case Arithmetic::InverseRoot:
        return fill(out, [](auto a, auto) { return 1 / root(a); }), result;
      default:  // The only power is a square.
        return fill(out, [](auto a, auto b) { return a * b; }), result;
    }
  }

 private:
  static float root(float x) { return std::sqrt(x); }
  static Four root(Four x) { return Four{root(x[0]), root(x[1]), root(x[2]), root(x[3])}; }

  static Four load(const float* first, int64_t step) {
    if (step == 1) return *reinterpret_cast<const Four*>(first);
    return Four{first[0], first[step], first[2 * step], first[3 * step]};
  }

  // The last dimensions, through which each operand moves in even steps.
  struct Row {
    size_t first_dim;
    int64_t length = 1, left_step = 0, right_step = 0;
  };

  Row longest_row() const {
    const auto& [left, right] = layout_.operand_strides;
    Row row{layout_.sizes.size()};
    for (; row.first_dim; row.length *= layout_.sizes[--row.first_dim]) {
      size_t dim = row.first_dim - 1;
      if (row.length == 1) row.left_step = left[dim], row.right_step = right[dim];
      if (layout_.sizes[dim] != 1 &&
          (left[dim] != row.left_step * row.length || right[dim] != row.right_step * row.length))
        break;
    }
    return row;
  }

  template <class Operation>
  void fill(float* out, Operation operation) const {
    float number = 0;
    if (is_number_)
      number = right_.scalar_type() == at::kLong ? float(*right_.const_data_ptr<int64_t>())
                                                 : float(*right_.const_data_ptr<double>());
    const float* a = static_cast<const float*>(left_.const_data_ptr());
    const float* b = is_number_ ? &number : static_cast<const float*>(right_.const_data_ptr());
    const auto& [left, right] = layout_.operand_strides;
    const auto [outer_dims, length, a_step, b_step] = longest_row();
    at::DimVector position(outer_dims);
    for (float* end = out + layout_.count; out < end; out += length) {
      int64_t i = 0;
      for (; i + 4 <= length; i += 4)
        *reinterpret_cast<Four*>(out + i) =
            operation(load(a + i * a_step, a_step), load(b + i * b_step, b_step));
      for (; i < length; ++i) out[i] = operation(a[i * a_step], b[i * b_step]);
      for (size_t dim = outer_dims; dim--;) {
        int64_t move =
            ++position[dim] < layout_.sizes[dim] ? 1 : 1 - std::exchange(position[dim], 0);
        a += move * left[dim], b += move * right[dim];
        if (move == 1) break;
      }
    }
  }
};

}  // namespace gputwin
