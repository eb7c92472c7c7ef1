// Allocating a kernel's temporaries and results, in the order that its Python rule gives.
#pragma once

#include <bitset>

#include "dispatch/shapes.h"
#include "runtime/blas_handle.h"

namespace gputwin {

enum class ScratchStep {
  Alloc,          // So many bytes.
  Free,           // The nth block that was allocated.
  Result,         // The nth result is allocated now.
  HostResult,     // The nth result is a CPU tensor, unless a graph is being captured.
  OpaqueResult,   // As `Result`, for one of which only the first bytes have a meaning.
  BlasWorkspace,  // cuBLAS needs its workspace, or cuBLASLt does if the number is 1.
  Workspace,  // Python chooses the size at each call, by what is free. The number says for what.
};

struct ScratchPlan {
  using Steps = std::vector<std::pair<ScratchStep, int64_t>>;
  using Answer = std::pair<Steps, std::vector<std::string>>;

  explicit ScratchPlan(Answer answer)
      : steps(std::move(answer.first)), caveats(std::move(answer.second)) {}

  Steps steps;
  std::vector<std::string> caveats;  // Noted once a call has proved valid.
  mutable std::atomic<bool> noted = false;
};

class Scratch {
  static constexpr size_t kOpaqueBytes = 64;
  std::shared_ptr<const ScratchPlan> plan_;

 public:
  // A temporary is freed before its kernel's record is complete, so it has a record of its own.
  static c10::DataPtr allocate_temporary(size_t size) {
    static constexpr Label kLabel{"temporary", ""};
    c10::DataPtr block = device_memory.allocate(size);
    submit(kLabel,
           [&](Work& work) { work.accesses.emplace_back(Region(block.get(), size), kWrite); });
    return block;
  }

  Scratch(const Kernel& kernel, Arguments arguments, const ArgSummary& summary) {
    if (C10_LIKELY(!kernel.spec.scratch) || !summary.dense) return;
    static auto& plans = *new CacheByShapes<ScratchPlan>;
    plan_ = plans.get(kernel, arguments, [&] {
      WithoutTorchFunction plain;
      InCpuKernel scope;
      return in_python([&] {
        return kernel.call_rule(kernel.spec.scratch, arguments).cast<ScratchPlan::Answer>();
      });
    });
  }

  // Moves the results, which are on the stack from `first` on, to the device.
  void move_results(Stack& stack, size_t first, CpuAliases& aliases) const {
    size_t count = stack.size() - first;
    std::bitset<64> moved;
    auto move = [&](size_t n) {
      if (n >= count || moved.test(n)) return;
      moved.set(n);
      replace_tensors(stack[first + n],
                      [&](const at::Tensor& result) { return aliases.to_device(result); });
    };
    if (plan_) {
      if (!plan_->caveats.empty() && !plan_->noted.exchange(true))
        for (const std::string& caveat : plan_->caveats) backend.note_caveat(caveat);
      std::vector<c10::DataPtr> blocks;
      for (auto [step, number] : plan_->steps) {
        if (step == ScratchStep::Alloc) {
          blocks.push_back(allocate_temporary(number));
        } else if (step == ScratchStep::Free) {
          blocks.at(number).clear();
        } else if (step == ScratchStep::BlasWorkspace) {
          if (size_t size = BlasHandle::of_thread().need_workspace(number))
            allocate_temporary(size);
        } else if (step == ScratchStep::Workspace) {
          backend.allocate_workspace(number);
        } else if (step == ScratchStep::OpaqueResult) {
          aliases.most_bytes_copied = kOpaqueBytes;
          move(number);
          aliases.most_bytes_copied = SIZE_MAX;
        } else if (step == ScratchStep::Result || work_queue.is_capturing()) {
          move(number);
        } else {
          moved.set(number);
          replace_tensors(stack[first + number], [](const at::Tensor& result) {
            return result.is_meta() ? result.new_zeros(result.sizes(), at::kCPU) : result;
          });
        }
      }
    }
    for (size_t n = 0; n < count; ++n) move(n);
  }
};

}  // namespace gputwin
