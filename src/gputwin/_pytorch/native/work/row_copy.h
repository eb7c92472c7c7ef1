// Copying a small tensor row by row, which takes less time than setting up the CPU's kernel.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstring>

namespace gputwin {

// A row is as many of the last dimensions as are contiguous on both sides.
class RowCopy {
  static constexpr int64_t kMostRows = 256, kMostBytes = 1 << 17;

  const at::Tensor &target_, &source_;
  const c10::IntArrayRef sizes_ = source_.sizes(), to_ = target_.strides(),
                         from_ = source_.strides();
  const int64_t itemsize_ = source_.itemsize();
  size_t outer_dims_ = sizes_.size();
  int64_t row_ = 1;

 public:
  // The source may be shorter than the target. Both are dense, with as many dimensions.
  RowCopy(const at::Tensor& target, const at::Tensor& source) : target_(target), source_(source) {
    for (; outer_dims_; --outer_dims_) {
      size_t dim = outer_dims_ - 1;
      if (sizes_[dim] != 1 && (to_[dim] != row_ || from_[dim] != row_)) break;
      row_ *= sizes_[dim];
    }
  }

  bool applies() const {
    int64_t count = source_.numel();
    return count && count <= kMostRows * row_ && count * itemsize_ <= kMostBytes &&
           target_.dtype() == source_.dtype() && target_.is_non_overlapping_and_dense() &&
           holds_its_values(target_) && holds_its_values(source_) && !target_.is_alias_of(source_);
  }

  // `offset` is in elements, from the target's first.
  void run(int64_t offset = 0) const {
    char* to = static_cast<char*>(target_.mutable_data_ptr()) + offset * itemsize_;
    copy_from_dim(0, to, static_cast<const char*>(source_.const_data_ptr()));
  }

 private:
  static bool holds_its_values(const at::Tensor& tensor) {
    return tensor.storage().data() && !tensor.is_conj() && !tensor.is_neg();
  }

  void copy_from_dim(size_t dim, char* to, const char* from) const {
    if (dim == outer_dims_) return void(std::memmove(to, from, row_ * itemsize_));
    for (int64_t i = 0; i < sizes_[dim]; ++i)
      copy_from_dim(dim + 1, to + i * to_[dim] * itemsize_, from + i * from_[dim] * itemsize_);
  }
};

}  // namespace gputwin
