// One call of a kernel on a stream: computed now, skipped by a dry run, or captured for later.
#pragma once

#include "work/footprint.h"
#include "dispatch/cost.h"
#include "dispatch/scratch.h"
#include "work/tape.h"
#include "runtime/openmp.h"

namespace gputwin {

class Launch {
  const Kernel& kernel_;
  Stack& stack_;
  const ArgSummary& summary_;
  const bool prepared_;  // PyTorch has checked the arguments and sized the `out=` tensors.
  const size_t first_ = stack_.size() - kernel_.parameters.size();
  const Scratch scratch_{kernel_, kernel_.arguments(stack_), summary_};
  CpuAliases aliases_;

 public:
  Launch(const Kernel& kernel, Stack& stack, const ArgSummary& summary, bool prepared)
      : kernel_(kernel), stack_(stack), summary_(summary), prepared_(prepared) {}

  void run() {
    submit(kernel_.label, [&](Work& work) {
      Footprint footprint(kernel_.spec.footprint, kernel_.arguments(stack_),
                          work.mode == Mode::Capture);
      CallCost cost(kernel_, stack_);
      auto demand = random_demand(kernel_, kernel_.arguments(stack_), summary_);
      if (C10_UNLIKELY(work.mode == Mode::Capture)) {
        capture(std::move(demand));
      } else {
        std::optional<Draw> draw;
        if (demand) draw.emplace(*demand);
        C10_LIKELY(work.mode == Mode::Run) ? compute() : run_dry();
        if (draw) draw->take();  // A kernel that was skipped moves the offset too.
      }
      aliases_.for_each_access([&](const at::Tensor& tensor, bool written) {
        footprint.add_access(work.accesses, tensor, written ? kWrite : kRead);
      });
      if (C10_UNLIKELY(cost)) work.call = cost.number(results(), summary_);
    });
    if (kernel_.spec.synchronizes) synchronize();
  }

  static void synchronize() { guard.synchronizeStream(guard.getStream(gpu(current.device))); }

 private:
  void move_results() {
    if (!summary_.to_host) scratch_.move_results(stack_, first_, aliases_);
  }

  void compute(bool real = true) {
    OpenMpTeam::prepare_for_kernel();
    kernel_.convert(stack_, summary_, at::kCPU, [&](const at::Tensor& tensor, bool written) {
      return aliases_.alias_as_cpu(tensor, written);
    });
    {
      InCpuKernel scope;
      real ? kernel_.compute_real(stack_, summary_) : kernel_.compute(stack_, summary_);
    }
    aliases_.write_back();
    move_results();
  }

  // Allocates the results and computes nothing. Returns false if their shapes are unknown.
  bool allocate_only(const ShapePlan* plan) {
    if (prepared_) {
      Stack outs;
      for (size_t i = 0; i < kernel_.parameters.size(); ++i) {
        for_each_tensor(stack_[first_ + i], [&](const at::Tensor& t) {
          aliases_.pair(t, t, kernel_.parameters[i].written);
        });
        if (kernel_.parameters[i].out) outs.push_back(stack_[first_ + i]);
      }
      stack_.resize(first_);
      stack_.insert(stack_.end(), outs.begin(), outs.end());
    } else if (plan->known) {
      plan->apply(kernel_, stack_, aliases_);
    } else {
      return false;
    }
    move_results();
    return true;
  }

  std::shared_ptr<const ShapePlan> plan() const {
    return prepared_ ? nullptr : ShapePlan::of(kernel_, kernel_.arguments(stack_), summary_);
  }

  Arguments results() const { return Arguments(stack_).slice(first_); }

  void capture(std::optional<RandomDemand> demand) {
    if (kernel_.spec.synchronizes) synchronize();  // That raises CUDA's error.
    Stack arguments = kernel_.arguments(stack_).vec();
    if (!allocate_only(plan().get())) run_on_copies();
    if (process.dry && (any_tensor(arguments, is_large) || any_tensor(results(), is_large))) {
      Tape::append_skipped(std::move(demand));
      return mark_skipped();
    }
    Tape::append(kernel_, std::move(arguments), results(), summary_, std::move(demand));
  }

  // The last resort for the shapes of a captured kernel: it runs, on copies of what it writes.
  void run_on_copies() {
    {
      CpuAliases originals;
      TrialRun trial;
      InCpuKernel scope;
      kernel_.convert(stack_, summary_, at::kCPU, [&](const at::Tensor& tensor, bool written) {
        at::Tensor host = written ? originals.alias_as_cpu(tensor, false).clone()
                                  : originals.alias_as_cpu(tensor, false);
        aliases_.pair(tensor, host, written);
        return host;
      });
      kernel_.compute(stack_, summary_);
    }
    aliases_.resize_paired();
    move_results();
  }

  void run_dry() {
    count_dry_launch();
    Stack arguments = kernel_.arguments(stack_).vec();
    skip_or_compute(arguments);
    if (kernel_.spec.stand_in) choose_stand_ins(arguments);
  }

  void choose_stand_ins(Arguments arguments) const {
    if (!any_tensor(results(), [](const at::Tensor& t) { return skipped.of(t) != Value::Real; }))
      return;
    InCpuKernel scope;
    if (int64_t choices = kernel_.call_with_results(kernel_.spec.stand_in, arguments, results()))
      dry_run_observer.note_spread(choices);
  }

  void skip_or_compute(const Stack& arguments) {
    std::shared_ptr<const ShapePlan> shapes = plan();
    bool large = any_tensor(arguments, is_worth_skipping);
    if (shapes && shapes->known) large = large || any_tensor(shapes->results, is_large);
    if (large && allocate_only(shapes.get())) return mark_skipped();
    bool real = true;
    for (size_t i = 0; i < arguments.size(); ++i)
      if (!kernel_.parameters[i].out && !overwrites(i))
        for_each_tensor(arguments[i],
                        [&](const at::Tensor& tensor) { real &= skipped.fill_stand_ins(tensor); });
    if (real) {
      compute();
    } else if (!succeeds([&] {
                 TrialRun trial;
                 compute(real);
               })) {  // A stand-in value may be out of the kernel's range.
      stack_.resize(first_);
      stack_.insert(stack_.end(), arguments.begin(), arguments.end());
      aliases_ = {};
      if (allocate_only(shapes.get())) return mark_skipped();
      if (kernel_.spec.synchronizes || !kernel_.op.schema().returns().empty())
        compute(real);
      else
        stack_.resize(first_);
    }
    if (!real && kernel_.spec.synchronizes && !results().empty())
      note_derived_result(kernel_.op, stack_.back());
    aliases_.for_each_access([&](const at::Tensor& tensor, bool written) {
      if (written) skipped.mark(tensor, real ? Value::Real : Value::Derived);
    });
  }

  bool overwrites(size_t position) const {
    return position == 0 && kernel_.in_place &&
           (kernel_.spec.overwrites_self || kernel_.op.hasTag(at::Tag::nondeterministic_seeded));
  }

  // A small tensor that is updated in place keeps its value, as GradScaler's flag must.
  void mark_skipped() {
    aliases_.for_each_access([&](const at::Tensor& tensor, bool written) {
      if (!written) return;
      if (kernel_.spec.true_when_skipped && !is_large(tensor)) {
        CpuAliases aliases;
        InCpuKernel scope;
        aliases.alias_as_cpu(tensor, true).fill_(1);
        return skipped.mark(tensor, Value::Derived);
      }
      bool kept = kernel_.in_place && !kernel_.makes_tensors && !is_large(tensor);
      skipped.mark(tensor, kept ? std::max(Value::Derived, skipped.of(tensor)) : Value::Skipped);
    });
  }
};

}  // namespace gputwin
