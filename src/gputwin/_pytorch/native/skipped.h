// Which bytes a dry run has not computed, and what stands in for them.
#pragma once

#include <atomic>
#include <map>

#include "host_view.h"

namespace gputwin {

enum class Value {
  Real,
  Derived,  // Computed from stand-ins.
  Skipped,  // Whatever the memory held.
};

constexpr int64_t kMostReals = 1 << 16, kMostIntegers = 1 << 21;

// Masks, positions and token ids steer a program, so far more of them are computed than of reals.
inline bool is_large(const at::Tensor& tensor) {
  if (!HostView::is_dense(tensor)) return false;
  return tensor.numel() >
         (c10::isIntegralType(tensor.scalar_type(), true) ? kMostIntegers : kMostReals);
}

class Skipped {
  struct Marks {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;  // Keeps its address from being reused.
    std::map<int64_t, Value> from{{0, Value::Real}};    // By offset, each up to the next.
  };
  std::mutex mutex_;
  std::unordered_map<const c10::StorageImpl*, Marks> marks_;
  size_t next_sweep_ = 1024;

  static bool has_bytes(const at::Tensor& tensor) {
    return HostView::is_dense(tensor) && tensor.has_storage() && tensor.numel();
  }

 public:
  // The least real that any of a tensor's bytes are.
  Value of(const at::Tensor& tensor) {
    if (!has_bytes(tensor)) return Value::Real;
    std::lock_guard<std::mutex> lock(mutex_);
    auto found = marks_.find(tensor.storage().unsafeGetStorageImpl());
    if (found == marks_.end()) return Value::Real;
    Region region(tensor);
    const auto& from = found->second.from;
    Value worst = Value::Real;
    auto end = from.lower_bound(region.end() - region.base);
    for (auto mark = std::prev(from.upper_bound(region.address - region.base)); mark != end; ++mark)
      worst = std::max(worst, mark->second);
    return worst;
  }

  void mark(const at::Tensor& tensor, Value value) {
    if (!has_bytes(tensor)) return;
    Region region(tensor);
    if (region.dims) value = std::max(value, of(tensor));  // The bytes between keep what they had.
    std::lock_guard<std::mutex> lock(mutex_);
    const c10::StorageImpl* key = tensor.storage().unsafeGetStorageImpl();
    if (value == Value::Real && !marks_.contains(key)) return;
    if (marks_.size() >= next_sweep_) {
      std::erase_if(marks_, [](const auto& entry) { return entry.second.storage.expired(); });
      next_sweep_ = 2 * marks_.size() + 1024;
    }
    auto& from =
        marks_.try_emplace(key, Marks{tensor.storage().getWeakStorageImpl()}).first->second.from;
    int64_t start = region.address - region.base, end = region.end() - region.base;
    from.try_emplace(end, std::prev(from.upper_bound(end))->second);
    from.erase(from.lower_bound(start), from.find(end));
    if (!start || std::prev(from.find(end))->second != value) from[start] = value;
  }

  // Makes a tensor safe to compute with, and tells whether it is real. A skipped integer is 0,
  // which is a valid index, and a skipped real is 1, which can be divided by.
  bool settle(const at::Tensor& tensor) {
    Value value = of(tensor);
    bool whole = c10::isIntegralType(tensor.scalar_type(), true);
    if (value == Value::Skipped && (whole || !is_large(tensor))) {
      HostView view;
      OnHost scope;
      view.lend(tensor, false).fill_(whole ? 0 : 1);
      if (!Region(tensor).dims) mark(tensor, Value::Derived);
    }
    return value == Value::Real;
  }
};

inline Skipped& skipped = *new Skipped;

// Computing on so many stand-ins would only cost time and memory.
inline bool is_worth_skipping(const at::Tensor& tensor) {
  return is_large(tensor) || (tensor.numel() > kMostReals && skipped.of(tensor) == Value::Skipped);
}

// Calls the methods of `dry_run.observer.Observer`, any of which may end the program.
class DryRunObserver {
  static constexpr int64_t kLaunchesPerCall = 256;
  py::handle observer_;
  std::atomic<int64_t> launches_ = 0;

 public:
  void connect(py::object observer) { observer_ = observer.release(); }

  void count_launch() {
    if (int64_t count = ++launches_; count % kLaunchesPerCall == 0)
      call_method<void>(observer_, "note_launches", count);
  }

  void note_download() { call_method<void>(observer_, "note_download"); }

  void note_skipped_cpu_data() { call_method<void>(observer_, "note_skipped_cpu_data"); }

  // An operator has handed the host a `result` that it computed from stand-ins. To end a loop that
  // waits for another answer, the observer may have a number or a flag inverted.
  void note_result(const c10::OperatorHandle& op, c10::IValue& result) {
    if (op.hasTag(at::Tag::dynamic_output_shape))
      return call_method<void>(observer_, "note_dynamic_shape");
    if (!call_method<bool>(observer_, "note_read")) return;
    if (result.isBool()) result = !result.toBool();
    if (result.isInt()) result = int64_t{!result.toInt()};
    if (result.isDouble()) result = result.toDouble() == 0 ? 1.0 : 0.0;
  }
};

inline DryRunObserver& dry_run_observer = *new DryRunObserver;

}  // namespace gputwin
