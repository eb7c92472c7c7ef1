// The memory that CUDA's kernel would take for itself, in the order that a Python rule gives.
#pragma once

#include "plan.h"

namespace gputwin {

enum class Step {
  Take,    // So many bytes.
  Drop,    // What the nth Take took.
  Result,  // The nth result is allocated now.
  OnHost,  // The nth result is a CPU tensor, unless a graph needs it.
  Blas,    // cuBLAS needs its workspace.
};
using Script = std::vector<std::pair<Step, int64_t>>;

// cuBLAS has a workspace for each handle and stream. A thread's handle is reused once it has ended.
class BlasHandle {
  static inline auto& mutex_ = *new std::mutex;
  static inline auto& spare_ = *new std::vector<int>;
  static inline int made_ = 0;
  int number_;
  int64_t generation_ = -1, stream_ = -1;  // Of the workspace that it is known to have.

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
  static inline std::atomic<int64_t> generation;  // It changes when workspaces are dropped.

  static int need_workspace() {
    static thread_local BlasHandle handle;
    if (handle.generation_ == generation && handle.stream_ == current_stream_key())
      return handle.number_;
    ask("need_blas_workspace", handle.number_, int{current.device});
    handle.generation_ = generation;
    handle.stream_ = current_stream_key();
    return handle.number_;
  }
};

class Scratch {
  std::shared_ptr<const Script> script_;

 public:
  Scratch(const Kernel& kernel, Arguments arguments, const Survey& survey) {
    if (C10_LIKELY(!kernel.spec.footprint) || !survey.dense) return;
    static auto& scripts = *new ByShape<Script>;
    script_ = scripts.get(kernel, arguments, [&] {
      WithoutTorchFunction plain;
      OnHost scope;
      return in_python(
          [&] { return kernel.spec.footprint(*kernel.to_python(arguments)).cast<Script>(); });
    });
  }

  // Moves the results, from `first` on, to the device. Temporaries count as written.
  void deliver(Stack& stack, size_t first, HostView& view) const {
    c10::SmallVector<bool, 8> done(stack.size() - first, false);
    auto place = [&](size_t n) {
      if (n < done.size() && !std::exchange(done[n], true))
        replace_tensors(stack[first + n],
                        [&](const at::Tensor& result) { return view.adopt(result); });
    };
    if (script_) {
      std::vector<c10::DataPtr> taken;
      for (auto [step, number] : *script_) {
        if (step == Step::Take) {
          taken.push_back(device_memory.allocate(number));
          access_log.add({{Region(taken.back().get(), number), kWrite}});
        } else if (step == Step::Drop) {
          taken.at(number).clear();
        } else if (step == Step::Blas) {
          BlasHandle::need_workspace();
        } else if (step == Step::Result || access_log.is_capturing()) {
          place(number);
        } else {
          done[number] = true;
          replace_tensors(stack[first + number], [](const at::Tensor& result) {
            return result.is_meta() ? result.new_zeros(result.sizes(), at::kCPU) : result;
          });
        }
      }
    }
    for (size_t n = 0; n < done.size(); ++n) place(n);
  }
};

}  // namespace gputwin
