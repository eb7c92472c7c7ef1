// Joining small tensors with no CPU kernel, as a language model's cache does for each new token.
#pragma once

#include <c10/core/WrapDimMinimal.h>

#include "runtime/submit.h"
#include "work/row_copy.h"

namespace gputwin {

// The arguments must be valid, and `out` new. Returns false if the general path is needed.
inline bool concatenate(const Label& label, c10::ArrayRef<c10::IValue> parts, int64_t dim,
                        const at::Tensor& out) {
  auto is_small = [&](const c10::IValue& part) {
    return part.toTensor().dim() == out.dim() && RowCopy(out, part.toTensor()).applies();
  };
  if (!work_queue.only_computes() || !std::ranges::all_of(parts, is_small)) return false;
  dim = c10::maybe_wrap_dim(dim, out.dim());
  submit(label, [&](Work& work) {
    int64_t offset = 0;
    for (const c10::IValue& item : parts) {
      const at::Tensor& part = item.toTensor();
      RowCopy(out, part).run(offset);
      offset += part.size(dim) * out.stride(dim);
      work.accesses.emplace_back(Region(part), kRead);
    }
    work.accesses.emplace_back(Region(out), kWrite);
  });
  return true;
}

}  // namespace gputwin
