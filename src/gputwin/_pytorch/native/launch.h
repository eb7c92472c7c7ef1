// One call of a kernel on a stream: computed now, skipped by a dry run, or captured for later.
#pragma once

#include "indexed.h"
#include "scratch.h"
#include "tape.h"
#include "teams.h"

namespace gputwin {

inline bool any_tensor(Arguments values, c10::function_ref<bool(const at::Tensor&)> holds) {
  bool found = false;
  for (const c10::IValue& value : values)
    for_each_tensor(value, [&](const at::Tensor& tensor) { found = found || holds(tensor); });
  return found;
}

class Launch {
  const Kernel& kernel_;
  Stack& stack_;
  const Survey& survey_;
  const bool prepared_;  // PyTorch has checked the arguments and sized the `out=` tensors.
  const size_t first_ = stack_.size() - kernel_.slots.size();
  const Scratch scratch_{kernel_, kernel_.arguments(stack_), survey_};
  HostView view_;

 public:
  Launch(const Kernel& kernel, Stack& stack, const Survey& survey, bool prepared)
      : kernel_(kernel), stack_(stack), survey_(survey), prepared_(prepared) {}

  void run() {
    Span span;
    Indexed indexed(kernel_.spec.indexing, kernel_.arguments(stack_));
    bool capturing = access_log.is_capturing();
    if (C10_UNLIKELY(capturing)) {
      capture();
    } else if (C10_UNLIKELY(dry)) {
      run_dry();
    } else {
      compute();
    }
    Uses uses;
    view_.for_each_use([&](const at::Tensor& tensor, bool written) {
      indexed.add_use(uses, tensor, written ? kWrite : kRead);
    });
    access_log.add(uses);
    if (!capturing) span.end("kernel", kernel_.spec.name);
    if (kernel_.spec.waits) wait();
  }

 private:
  static void wait() { guard.synchronizeStream(guard.getStream(gpu(current.device))); }

  void deliver() {
    if (!survey_.to_host) scratch_.deliver(stack_, first_, view_);
  }

  void compute() {
    note_launch();
    kernel_.convert(stack_, survey_, at::kCPU, [&](const at::Tensor& tensor, bool written) {
      return view_.lend(tensor, written);
    });
    {
      OnHost scope;
      kernel_.compute(stack_, survey_);
    }
    view_.write_back();
    deliver();
  }

  // Allocates the results and computes nothing. Fails where the shapes cannot be told so.
  bool allocate_only(const Plan* plan) {
    if (prepared_) {
      Stack outs;
      for (size_t i = 0; i < kernel_.slots.size(); ++i) {
        for_each_tensor(stack_[first_ + i],
                        [&](const at::Tensor& t) { view_.pair(t, t, kernel_.slots[i].written); });
        if (kernel_.slots[i].out) outs.push_back(stack_[first_ + i]);
      }
      stack_.resize(first_);
      stack_.insert(stack_.end(), outs.begin(), outs.end());
    } else if (plan->known) {
      plan->apply(kernel_, stack_, view_);
    } else {
      return false;
    }
    deliver();
    return true;
  }

  std::shared_ptr<const Plan> plan() const {
    return prepared_ ? nullptr : Plan::of(kernel_, kernel_.arguments(stack_), survey_);
  }

  Arguments results() const { return Arguments(stack_).slice(first_); }

  void capture() {
    if (kernel_.spec.waits) wait();  // Which fails.
    Stack arguments = kernel_.arguments(stack_).vec();
    if (!allocate_only(plan().get())) rehearse();
    if (dry && (any_tensor(arguments, is_large) || any_tensor(results(), is_large))) {
      Tape::append(nullptr);
      return mark_skipped();
    }
    Tape::append(kernel_, std::move(arguments), results(), survey_);
  }

  // The last resort for the shapes of a captured kernel: it runs, on copies of what it writes.
  void rehearse() {
    {
      HostView lender;
      Rehearsal rehearsal;
      OnHost scope;
      kernel_.convert(stack_, survey_, at::kCPU, [&](const at::Tensor& tensor, bool written) {
        at::Tensor host = written ? lender.lend(tensor, false).clone() : lender.lend(tensor, false);
        view_.pair(tensor, host, written);
        return host;
      });
      kernel_.compute(stack_, survey_);
    }
    view_.resize_paired();
    deliver();
  }

  void run_dry() {
    dry_run_observer.count_launch();
    Stack arguments = kernel_.arguments(stack_).vec();
    std::shared_ptr<const Plan> shapes = plan();
    bool large = any_tensor(arguments, is_worth_skipping);
    if (shapes && shapes->known) large = large || any_tensor(shapes->results, is_large);
    if (large && allocate_only(shapes.get())) {
      if (Generator* drawn = kernel_.generator(arguments)) drawn->advance();
      return mark_skipped();
    }
    bool real = true;
    for (size_t i = 0; i < arguments.size(); ++i)
      if (!kernel_.slots[i].out && !overwrites(i))
        for_each_tensor(arguments[i],
                        [&](const at::Tensor& tensor) { real &= skipped.settle(tensor); });
    if (real) {
      compute();
    } else if (!succeeds([&] {
                 Rehearsal tentative;
                 compute();
               })) {  // A stand-in may be out of some range.
      stack_.resize(first_);
      stack_.insert(stack_.end(), arguments.begin(), arguments.end());
      view_ = {};
      if (allocate_only(shapes.get())) return mark_skipped();
      if (kernel_.spec.waits || !kernel_.op.schema().returns().empty())
        compute();
      else
        stack_.resize(first_);
    }
    if (!real && kernel_.spec.waits && !results().empty())
      dry_run_observer.note_result(kernel_.op, stack_.back());
    view_.for_each_use([&](const at::Tensor& tensor, bool written) {
      if (written) skipped.mark(tensor, real ? Value::Real : Value::Derived);
    });
  }

  bool overwrites(size_t slot) const {
    return slot == 0 && kernel_.in_place &&
           (kernel_.spec.name.starts_with("aten::fill_.") ||
            kernel_.op.hasTag(at::Tag::nondeterministic_seeded));
  }

  // A small tensor that is updated in place keeps its value, as GradScaler's flag must. And `all`
  // of skipped values holds, as `any` does not: both then tell a program that nothing is amiss.
  void mark_skipped() {
    bool holds = kernel_.spec.name.starts_with("aten::all.");
    view_.for_each_use([&](const at::Tensor& tensor, bool written) {
      if (!written) return;
      if (holds && !is_large(tensor)) {
        HostView view;
        OnHost scope;
        view.lend(tensor, true).fill_(1);
        return skipped.mark(tensor, Value::Derived);
      }
      bool kept = kernel_.in_place && !kernel_.makes_tensors && !is_large(tensor);
      skipped.mark(tensor, kept ? std::max(Value::Derived, skipped.of(tensor)) : Value::Skipped);
    });
  }
};

}  // namespace gputwin
