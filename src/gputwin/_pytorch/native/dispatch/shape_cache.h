// Caching a rule's answer by the shapes of a call's arguments.
#pragma once

#include "dispatch/target.h"

namespace gputwin {

// Hashes all that a call's allocations can depend on. Floating-point arguments are left out for
// operators that work in place, since an optimizer's step size is new in every call.
inline void add_shape(Hash& hash, const c10::IValue& value, bool with_floats) {
  if (value.isTensor() && value.toTensor().defined()) {
    const at::Tensor& tensor = value.toTensor();
    hash.add(tensor.key_set().raw_repr() + tensor.unsafeGetTensorImpl()->is_wrapped_number());
    hash.add(int(tensor.scalar_type()) << 16 | tensor.dim() << 8 | tensor.storage_offset() % 16);
    for (int64_t dim = 0; dim < tensor.dim(); ++dim)
      hash.add(mix_bits(tensor.size(dim)) + tensor.stride(dim));
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) add_shape(hash, item, with_floats);
    hash.add(value.toListRef().size());
  } else if (value.isInt() || value.isBool()) {
    hash.add(value.isInt() ? value.toInt() * 4 : value.toBool() + 1);
  } else if (value.isDouble()) {
    hash.add(with_floats ? std::bit_cast<uint64_t>(value.toDouble()) + 3 : 3);
  } else if (value.isComplexDouble() && with_floats) {
    hash.add(std::bit_cast<uint64_t>(value.toComplexDouble().real()) + 5);
    hash.add(std::bit_cast<uint64_t>(value.toComplexDouble().imag()));
  } else {
    hash.add(value.isString() ? std::hash<std::string>{}(value.toStringRef())
                              : 7 + 4 * value.isNone());
  }
}

// Caches an answer for each kernel, target, and shapes of the arguments.
template <class Answer>
class CacheByShapes {
  using Arguments = c10::ArrayRef<c10::IValue>;

  std::mutex mutex_;
  ska::flat_hash_map<uint64_t, std::shared_ptr<const Answer>> answers_;

 public:
  template <class Kernel, class Make>
  std::shared_ptr<const Answer> get(const Kernel& kernel, Arguments arguments, Make&& make) {
    return get(&kernel, !kernel.in_place, arguments, make);
  }

  template <class Make>
  std::shared_ptr<const Answer> get(const void* owner, bool with_floats, Arguments arguments,
                                    Make&& make) {
    Hash hash{reinterpret_cast<uintptr_t>(owner)};
    hash.add(targets.current_key());
    hash.add(int(c10::get_default_dtype_as_scalartype()));
    for (const c10::IValue& value : arguments) add_shape(hash, value, with_floats);
    {
      std::lock_guard<std::mutex> lock(mutex_);
      if (auto found = answers_.find(hash.value); found != answers_.end()) return found->second;
    }
    auto answer = std::make_shared<const Answer>(make());
    decltype(answers_) evicted;  // Dropping a tensor may need the GIL, so not under the lock.
    std::lock_guard<std::mutex> lock(mutex_);
    if (answers_.size() > 1 << 15) evicted.swap(answers_);
    return answers_.emplace(hash.value, answer).first->second;
  }
};

}  // namespace gputwin
