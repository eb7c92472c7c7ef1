// Kernels that a graph has captured, over the addresses that they had then.
#pragma once

#include <c10/util/ScopeExit.h>

#include "plan.h"
#include "skipped.h"

namespace gputwin {

class Tape {
  std::vector<std::function<void(Stack&)>> nodes_;

 public:
  // The tape that the capturing stream's next kernel belongs on.
  static void append(std::function<void(Stack&)> node) {
    in_python([&] {
      py::object tape = interpreter.backend.attr("capture_kernel")(int{current.device});
      if (node) tape.cast<Tape&>().nodes_.push_back(std::move(node));
    });
  }

  // `results` are the device's. Those that are not among the arguments get a copy on each replay.
  static void append(const Kernel& kernel, Stack arguments, Arguments results, Survey survey) {
    std::optional<at::Generator> generator;
    if (Generator* drawn = kernel.generator(arguments)) {
      generator = at::make_generator<Generator>(current.device, drawn->state());
      ask("capture_generator", int{current.device},
          reinterpret_cast<uintptr_t>(drawn->state().get()));
    }
    HostView view;
    std::vector<const void*> given;
    {
      Rehearsal rehearsal;
      OnHost scope;
      kernel.convert(arguments, survey, at::kCPU, [&](const at::Tensor& tensor, bool written) {
        TORCH_CHECK_NOT_IMPLEMENTED(!written || HostView::is_dense(tensor), kRefusal);
        given.push_back(tensor.unsafeGetTensorImpl());
        if (tensor.is_cuda()) return view.lend(tensor, written);
        at::Tensor frozen = tensor.clone();  // A CPU scalar is a launch parameter.
        if (tensor.unsafeGetTensorImpl()->is_wrapped_number())
          frozen.unsafeGetTensorImpl()->set_wrapped_number(true);
        return frozen;
      });
    }
    std::vector<at::Tensor> targets;
    for (const c10::IValue& result : results) {
      for_each_tensor(result, [&](const at::Tensor& tensor) {
        TORCH_CHECK_NOT_IMPLEMENTED(HostView::is_dense(tensor), kRefusal);
        bool fresh = !std::count(given.begin(), given.end(), tensor.unsafeGetTensorImpl());
        targets.push_back(fresh ? view.lend(tensor, true) : at::Tensor());
      });
    }
    append([=, &kernel, device = current.device](Stack& stack) {
      stack = arguments;
      current.device = device;
      replayed_generator = generator ? &*generator : nullptr;
      for (size_t i = 0; generator && i < stack.size(); ++i)
        if (kernel.slots[i].kind == c10::TypeKind::GeneratorType) stack[i] = host_generator({});
      kernel.compute(stack, survey);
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
    if (dry) dry_run_observer.count_launch();
    DeviceScope restore(-1);
    OnHost scope;
    auto forget = c10::make_scope_exit([] { replayed_generator = nullptr; });
    Stack stack;
    for (const auto& node : nodes_) {
      if (dry) {
        succeeds([&] { node(stack); });  // It may have met skipped values.
      } else {
        node(stack);
      }
    }
  }

 private:
  static constexpr const char* kRefusal =
      "gputwin cannot capture a kernel that makes a sparse or nested tensor";
};

}  // namespace gputwin
