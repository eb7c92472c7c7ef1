// Kernels that a graph has captured, over the addresses that they had then.
#pragma once

#include "dispatch/draws.h"
#include "work/in_flight.h"
#include "dry_run/observer.h"
#include "dry_run/skipped.h"

namespace gputwin {

class Tape {
  std::vector<std::function<void(Stack&)>> nodes_;

 public:
  // Adds a node to the graph that the current stream is capturing. An empty one does nothing.
  static void append(std::function<void(Stack&)> node) {
    in_python([&] {
      auto tape = py::reinterpret_steal<py::object>(backend.capture_tape(current.device));
      if (node) tape.cast<Tape&>().nodes_.push_back(std::move(node));
    });
  }

  // For a kernel that a dry run skips. Each replay still moves its generator's offset.
  static void append_skipped(std::optional<RandomDemand> demand) {
    if (!demand) return append(nullptr);
    capture_draw(*demand);
    append([=](Stack&) { Draw(*demand).take(); });
  }

  // `results` are on the device. On each replay, the kernel's new results are copied into them.
  static void append(const Kernel& kernel, Stack arguments, Arguments results, ArgSummary summary,
                     std::optional<RandomDemand> demand) {
    if (demand) capture_draw(*demand);
    CpuAliases aliases;
    std::vector<const void*> given;
    {
      TrialRun trial;
      InCpuKernel scope;
      kernel.convert(arguments, summary, at::kCPU, [&](const at::Tensor& tensor, bool written) {
        TORCH_CHECK_NOT_IMPLEMENTED(!written || CpuAliases::is_dense(tensor), kRefusal);
        given.push_back(tensor.unsafeGetTensorImpl());
        if (tensor.is_cuda()) return aliases.alias_as_cpu(tensor, written);
        at::Tensor frozen = tensor.clone();  // A CPU scalar is a launch parameter.
        if (tensor.unsafeGetTensorImpl()->is_wrapped_number())
          frozen.unsafeGetTensorImpl()->set_wrapped_number(true);
        return frozen;
      });
    }
    std::vector<at::Tensor> targets;
    for (const c10::IValue& result : results) {
      for_each_tensor(result, [&](const at::Tensor& tensor) {
        TORCH_CHECK_NOT_IMPLEMENTED(CpuAliases::is_dense(tensor), kRefusal);
        bool fresh = !std::count(given.begin(), given.end(), tensor.unsafeGetTensorImpl());
        targets.push_back(fresh ? aliases.alias_as_cpu(tensor, true) : at::Tensor());
      });
    }
    append([=, &kernel, device = current.device](Stack& stack) {
      stack = arguments;
      current.device = device;
      std::optional<Draw> draw;
      if (demand) {
        draw.emplace(*demand).take();
        if (kernel.generator_position)
          stack[*kernel.generator_position] = kernel.generator_argument(summary);
      }
      process.dry ? kernel.compute(stack, summary) : kernel.compute_real(stack, summary);
      if (!kernel.makes_tensors) return;
      auto target = targets.begin();
      for (const c10::IValue& result : stack) {
        for_each_tensor(result, [&](const at::Tensor& tensor) {
          if (target != targets.end() && (target++)->defined()) target[-1].copy_(tensor);
        });
      }
    });
  }

  void play() const {
    if (process.dry) count_dry_launch();
    DeviceScope restore(-1);
    InCpuKernel scope;
    Stack stack;
    for (const auto& node : nodes_) {
      if (process.dry) {
        succeeds([&] { node(stack); });  // It may have met skipped values.
      } else {
        node(stack);
      }
    }
  }

 private:
  // Replays draw from the state that the generator has now, even after `graphsafe_set_state`.
  static void capture_draw(RandomDemand& demand) {
    demand.generator = c10::make_intrusive<Generator>(current.device, demand.generator->state());
    auto state = reinterpret_cast<uintptr_t>(demand.generator->state().get());
    if (demand.increment) backend.capture_random_draw(current.device, state);
  }

  static constexpr const char* kRefusal =
      "gputwin cannot capture a kernel that makes a sparse or nested tensor";
};

}  // namespace gputwin
