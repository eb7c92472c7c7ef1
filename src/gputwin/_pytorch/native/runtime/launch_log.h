// The entries of the runtime's `Schedule`, in order. It is only kept when time is predicted.
#pragma once

#include <ATen/record_function.h>

#include "python/backend.h"

namespace gputwin {

class LaunchLog {
  static constexpr int64_t kLaunch = 0;  // As in `_timing/entries.py`.
  static constexpr size_t kMostNumbers = 1 << 18;
  static inline thread_local int suppressed_ = 0;

  std::mutex mutex_;
  std::vector<int64_t> numbers_;  // Four for each entry.
  int64_t count_ = 0;
  std::atomic<bool> enabled_;

 public:
  std::atomic<bool> profiling;

  // While one exists, the thread's launches are part of an operator that has a cost of its own.
  struct Suppress {
    Suppress() { ++suppressed_; }
    ~Suppress() { --suppressed_; }
  };

  bool takes_launches() const { return enabled_.load(std::memory_order_relaxed) && !suppressed_; }

  void add_launch(int64_t stream, int64_t call, int64_t site) {
    if (add(kLaunch, stream, call, site) > kMostNumbers) backend.flush_schedule();
  }

  // Returns how many numbers are waiting.
  size_t add(int64_t kind, int64_t stream, int64_t value, int64_t site) {
    std::unique_lock<std::mutex> lock(mutex_);
    numbers_.insert(numbers_.end(), {kind, stream, value, site});
    int64_t place = count_++;
    size_t waiting = numbers_.size();
    lock.unlock();
    if (profiling) {  // This event shows `torch.profiler` which operator the entry belongs to.
      RECORD_FUNCTION("gputwin#" + std::to_string(place), c10::ArrayRef<const c10::IValue>());
    }
    return waiting;
  }

  std::vector<int64_t> take() {
    std::lock_guard<std::mutex> lock(mutex_);
    return std::exchange(numbers_, {});
  }

  void start(int64_t count) {
    std::lock_guard<std::mutex> lock(mutex_);
    count_ = count;
    enabled_ = true;
  }
};

inline LaunchLog& launch_log = *new LaunchLog;

}  // namespace gputwin
