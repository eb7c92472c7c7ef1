// Visiting and replacing the tensors among boxed arguments.
#pragma once

#include <ATen/core/ivalue.h>
#include <c10/util/FunctionRef.h>

namespace gputwin {

template <class Visit>
void for_each_tensor(const c10::IValue& value, Visit&& visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) {
      if (item.isTensor()) {
        if (item.toTensor().defined()) visit(item.toTensor());
      } else if (!item.isNone()) {
        return;
      }
    }
  }
}

inline bool any_tensor(c10::ArrayRef<c10::IValue> values,
                       c10::function_ref<bool(const at::Tensor&)> predicate) {
  bool found = false;
  for (const c10::IValue& value : values)
    for_each_tensor(value, [&](const at::Tensor& tensor) { found = found || predicate(tensor); });
  return found;
}

// Lists are copied first, since the caller may still hold them.
template <class Map>
void replace_tensors(c10::IValue& value, Map&& map) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) value = map(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    c10::impl::GenericList list = value.toList().copy();
    for (size_t i = 0; i < list.size(); ++i) {
      c10::IValue item = list.get(i);
      if (item.isTensor() && item.toTensor().defined()) list.set(i, map(item.toTensor()));
    }
    value = std::move(list);
  }
}

}  // namespace gputwin
