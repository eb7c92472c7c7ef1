// The part of a tensor that an indexing kernel is sure to touch: what its first and its last index
// name. Taking the whole would make two streams that work on different rows look like a race.
#pragma once

#include <cstring>

#include "dispatch/kernel.h"
#include "dry_run/skipped.h"

namespace gputwin {

class Indexed {
  // A view of the tensor, which each index narrows.
  struct Part {
    const at::Tensor& whole;
    c10::DimVector sizes{whole.sizes()};
    int64_t offset = whole.storage_offset();

    bool select(int64_t dim, int64_t position) {
      if (dim < 0 || dim >= whole.dim() || position < -sizes[dim] || position >= sizes[dim])
        return false;
      offset += (position < 0 ? position + sizes[dim] : position) * whole.stride(dim);
      sizes[dim] = 1;
      return true;
    }
  };

  const c10::TensorImpl* tensor_ = nullptr;  // Null if the indices cannot be read.
  c10::SmallVector<Region, 2> parts_;

 public:
  Indexed(const Spec& spec, Arguments arguments) {
    Indexing how = spec.indexing;
    if (C10_LIKELY(how == Indexing::None) || !arguments[spec.indexed].toTensor().is_cuda()) return;
    const at::Tensor& tensor = arguments[spec.indexed].toTensor();
    const c10::IValue& index = arguments[spec.index];
    for (bool last : {false, true}) {
      Part part{tensor};
      bool known = how == Indexing::List ? by_list(part, index.toListRef(), last)
                                         : along(part, arguments[spec.index_dim].toInt(),
                                                 index.toTensor(), how, last);
      if (!known) return;
      parts_.emplace_back(tensor, part.sizes, part.offset);
    }
    tensor_ = tensor.unsafeGetTensorImpl();
  }

  void add_access(Accesses& accesses, const at::Tensor& tensor, Use use) const {
    if (tensor.unsafeGetTensorImpl() != tensor_)
      return void(accesses.emplace_back(Region(tensor), use));
    for (const Region& part : parts_) accesses.emplace_back(part, use);
  }

 private:
  static bool is_readable(const at::Tensor& index) {
    return CpuAliases::is_dense(index) && index.numel() && index.storage().data();
  }

  static bool by_value(Part& part, int64_t dim, const at::Tensor& index, bool last) {
    if (!is_readable(index)) return false;
    int64_t at = 0;
    for (int64_t n = 0; last && n < index.dim(); ++n) at += (index.size(n) - 1) * index.stride(n);
    if (index.scalar_type() == at::kInt) return part.select(dim, index.const_data_ptr<int>()[at]);
    return index.scalar_type() == at::kLong &&
           part.select(dim, index.const_data_ptr<int64_t>()[at]);
  }

  static bool by_mask(Part& part, int64_t dim, const at::Tensor& mask, bool last) {
    if (!is_readable(mask) || !mask.is_contiguous() || (process.dry && is_large(mask)))
      return false;
    const void* data = mask.const_data_ptr();
    const void* found = last ? memrchr(data, 1, mask.numel()) : memchr(data, 1, mask.numel());
    if (!found) return false;
    int64_t at = static_cast<const char*>(found) - static_cast<const char*>(data);
    for (int64_t n = mask.dim() - 1; n >= 0; at /= mask.size(n--))
      if (!part.select(dim + n, at % mask.size(n))) return false;
    return true;
  }

  static bool by_list(Part& part, Arguments indices, bool last) {
    int64_t dim = 0;
    for (const c10::IValue& item : indices) {
      bool given = item.isTensor() && item.toTensor().defined();
      bool mask = given && item.toTensor().itemsize() == 1;
      if (given && !(mask ? by_mask : by_value)(part, dim, item.toTensor(), last)) return false;
      dim += mask ? item.toTensor().dim() : 1;
    }
    return true;
  }

  static bool along(Part& part, int64_t dim, const at::Tensor& index, Indexing how, bool last) {
    if (dim < 0) dim += part.whole.dim();
    for (int64_t n = 0; how == Indexing::Elements && n < index.dim(); ++n)
      if (n != dim && !part.select(n, last ? index.size(n) - 1 : 0)) return false;
    return by_value(part, dim, index, last);
  }
};

}  // namespace gputwin
