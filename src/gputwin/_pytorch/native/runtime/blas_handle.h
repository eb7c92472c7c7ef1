// A thread's cuBLAS handle, and its need for workspaces.
#pragma once

#include "runtime/submit.h"

namespace gputwin {

// cuBLAS has a workspace for each handle and stream. As in `DeviceThreadHandlePool`, each thread
// has a handle, which is reused once the thread has ended.
class BlasHandle {
  static inline auto& mutex_ = *new std::mutex;
  static inline auto& spare_ = *new std::vector<int>;
  static inline int made_ = 0;

  // The backend's last answer, which holds until the stream or the workspaces change.
  struct Answer {
    int64_t generation = -1, stream = -1;
    size_t size_per_call = 0;
  };
  int number_;
  Answer blas_, lt_;

  BlasHandle() {
    std::lock_guard<std::mutex> lock(mutex_);
    if (spare_.empty()) spare_.push_back(made_++);
    number_ = spare_.back();
    spare_.pop_back();
  }
  ~BlasHandle() {
    std::lock_guard<std::mutex> lock(mutex_);
    spare_.push_back(number_);
  }

 public:
  static inline std::atomic<int64_t>
      generation;  // It changes when workspaces are freed or resized.

  static BlasHandle& of_thread() {
    static thread_local BlasHandle handle;
    return handle;
  }

  int number() const { return number_; }

  // Allocates the workspaces that are kept. Returns the bytes that each call needs besides.
  size_t need_workspace(bool lt) {
    Answer& last = lt ? lt_ : blas_;
    if (last.generation != generation || last.stream != current_stream_key()) {
      size_t size = backend.need_blas_workspace(number_, current.device, lt);
      last = {generation, current_stream_key(), size};
    }
    return last.size_per_call;
  }
};

}  // namespace gputwin
