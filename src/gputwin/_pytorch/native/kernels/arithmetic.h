// Sums, differences and products of tiny float32 tensors, computed straight into device memory.
// These are a third of a small model's kernels, and setting up the CPU's costs more than they do.
#pragma once

#include "kernels/primitives.h"

namespace gputwin {

class TinyArithmetic {
  const at::Tensor &left_, &right_;
  const bool is_number_ = right_.unsafeGetTensorImpl()->is_wrapped_number();
  at::DimVector sizes_;

 public:
  // `left` is on the device, and so is `right` unless it is a Python number.
  TinyArithmetic(const at::Tensor& left, const at::Tensor& right) : left_(left), right_(right) {}

  // Whether the result is a contiguous float32 tensor of 1 to `most` elements.
  bool applies(int64_t most) {
    at::ScalarType type = right_.scalar_type();
    if (left_.scalar_type() != at::kFloat ||
        (is_number_ ? type != at::kDouble && type != at::kLong : type != at::kFloat))
      return false;
    // As in `TensorIterator`, the strides of dimensions of size 1 matter only when broadcasting.
    bool alike = left_.sizes() == right_.sizes() && left_.is_contiguous() && right_.is_contiguous();
    if (!alike && !(has_plain_strides(left_) && has_plain_strides(right_))) return false;
    sizes_.resize(std::max(left_.dim(), right_.dim()));
    int64_t count = 1;
    for (size_t back = 1; back <= sizes_.size(); ++back) {
      int64_t a = size_at(left_, back), b = size_at(right_, back);
      if (a != b && a != 1 && b != 1) return false;
      count *= sizes_[sizes_.size() - back] = a == 1 ? b : a;
    }
    return count && count <= most;
  }

  at::Tensor compute(Arithmetic operation) const {
    NewTensor described(sizes_, at::kFloat);
    at::Tensor result =
        at::detail::empty_generic(sizes_, &device_memory, kCudaKeys, at::kFloat, {});
    if (operation == Arithmetic::Add) fill(result, [](auto a, auto b) { return a + b; });
    if (operation == Arithmetic::Subtract) fill(result, [](auto a, auto b) { return a - b; });
    if (operation == Arithmetic::Multiply) fill(result, [](auto a, auto b) { return a * b; });
    return result;
  }

 private:
  static int64_t size_at(const at::Tensor& tensor, size_t back) {
    c10::IntArrayRef sizes = tensor.sizes();
    return back <= sizes.size() ? sizes[sizes.size() - back] : 1;
  }

  static bool has_plain_strides(const at::Tensor& tensor) {
    c10::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
    int64_t expected = 1;
    for (size_t dim = sizes.size(); dim--; expected *= sizes[dim])
      if (strides[dim] != expected) return false;
    return true;
  }

  // Where a row of the result, along its last dimension, begins in an operand.
  int64_t row_start(const at::Tensor& operand, int64_t row) const {
    int64_t start = 0, stride = size_at(operand, 1);
    for (size_t back = 2; back <= operand.sizes().size(); ++back) {
      int64_t size = sizes_[sizes_.size() - back], own = size_at(operand, back);
      if (own > 1) start += row % size * stride;
      row /= size, stride *= own;
    }
    return start;
  }

  template <class Operation>
  void fill(const at::Tensor& result, Operation operation) const {
    using Four = float __attribute__((vector_size(16), aligned(4), may_alias));
    float number = 0;
    if (is_number_)
      number = right_.scalar_type() == at::kLong ? float(*right_.const_data_ptr<int64_t>())
                                                 : float(*right_.const_data_ptr<double>());
    const float* left = static_cast<const float*>(left_.const_data_ptr());
    const float* right = is_number_ ? &number : static_cast<const float*>(right_.const_data_ptr());
    auto* out = static_cast<float*>(result.mutable_data_ptr());
    const int64_t count = result.numel();
    auto is_whole_or_one = [&](const at::Tensor& t) {
      return t.numel() == count || t.numel() == 1;
    };
    const bool flat = is_whole_or_one(left_) && is_whole_or_one(right_);
    const int64_t length = flat ? count : sizes_.back();
    const bool a_moves = (flat ? left_.numel() : size_at(left_, 1)) > 1;
    const bool b_moves = (flat ? right_.numel() : size_at(right_, 1)) > 1;
    auto four = [](const float* first, int64_t i, bool moves) -> Four {
      return moves ? *reinterpret_cast<const Four*>(first + i)
                   : Four{*first, *first, *first, *first};
    };
    for (int64_t row = 0; row * length < count; ++row, out += length) {
      const float *a = left + (row ? row_start(left_, row) : 0),
                  *b = right + (row ? row_start(right_, row) : 0);
      int64_t i = 0;
      for (; i + 4 <= length; i += 4)
        *reinterpret_cast<Four*>(out + i) = operation(four(a, i, a_moves), four(b, i, b_moves));
      for (; i < length; ++i) out[i] = operation(a[a_moves ? i : 0], b[b_moves ? i : 0]);
    }
  }
};

}  // namespace gputwin
