// The operators that a Python kernel called, so that later calls with the same shapes skip Python.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>

#include <variant>

#include "dispatch/tensor_values.h"

namespace gputwin {

class KernelTrace {
  using Stack = torch::jit::Stack;
  using Values = c10::ArrayRef<c10::IValue>;
  using Call = std::function<void(Stack&)>;

  // A replay keeps every step's results until it ends. With more than this, Python's time is
  // negligible anyway.
  static constexpr size_t kMostBytes = 64 << 20;

  // A position among the kernel's arguments and the results of earlier steps, or a constant.
  using Source = std::variant<size_t, c10::IValue>;
  struct Step {
    Call call;
    std::vector<Source> inputs;
    bool writes;
  };

  size_t argument_count_;
  std::vector<Step> steps_;
  std::vector<Source> results_;
  bool valid_ = true;

  // Only while recording.
  static inline thread_local KernelTrace* recording_ = nullptr;
  Stack seen_;
  size_t depth_ = 0, bytes_ = 0;

 public:
  // Runs a kernel, which replaces its arguments on the stack by its results, and records it.
  KernelTrace(Stack& stack, size_t argument_count, c10::function_ref<void()> kernel)
      : argument_count_(argument_count) {
    size_t first = stack.size() - argument_count;
    for (const c10::IValue& argument : Values(stack).slice(first)) {
      // With one tensor given twice, a step does not tell which of the two arguments it takes.
      valid_ &= !position_of(argument);
      // Python gets the value of a wrapped number.
      valid_ &= !any_tensor(argument, is_wrapped_number);
      seen_.push_back(argument);
    }
    at::CallbackHandle callback =
        at::addThreadLocalCallback(at::RecordFunctionCallback(&on_operator_start, &on_operator_end)
                                       .needsInputs(true)
                                       .needsOutputs(true)
                                       .scopes({at::RecordScope::FUNCTION}));
    auto stop = c10::make_scope_exit([&, outer = std::exchange(recording_, this)] {
      at::removeCallback(callback);
      recording_ = outer;
      seen_ = {};
    });
    kernel();
    results_ = sources_of(Values(stack).slice(first));
  }

  static bool can_record() { return at::isRecordFunctionEnabled() && !recording_; }

  // False if the kernel read a tensor's value, or got a tensor from anything but an operator.
  bool can_replay() const { return valid_; }

  void replay(Stack& stack) const {
    Stack values = torch::jit::pop(stack, argument_count_), arguments;
    for (const Step& step : steps_) {
      push(step.inputs, values, arguments);
      step.call(arguments);
      std::ranges::move(arguments, std::back_inserter(values));
      arguments.clear();
    }
    push(results_, values, stack);
  }

  // Calls a function that is no operator. If a kernel is being recorded, that is one of its steps.
  template <at::Tensor (*function)(const at::Tensor&)>
  static at::Tensor call(const at::Tensor& tensor) {
    if (!recording_) return function(tensor);
    if (recording_->enter())
      recording_->add_step([](Stack& one) { one[0] = function(one[0].toTensor()); }, {tensor},
                           false);
    at::Tensor result = function(tensor);
    recording_->leave({result});
    return result;
  }

 private:
  static bool is_wrapped_number(const at::Tensor& tensor) {
    return tensor.unsafeGetTensorImpl()->is_wrapped_number();
  }

  static void push(const std::vector<Source>& sources, const Stack& values, Stack& to) {
    for (const Source& source : sources)
      to.push_back(source.index() ? std::get<1>(source) : values[std::get<0>(source)]);
  }

  std::optional<size_t> position_of(const c10::IValue& value) const {
    if (value.isTensor() && value.toTensor().defined())
      for (size_t i = 0; i < seen_.size(); ++i)
        if (seen_[i].isTensor() && seen_[i].toTensor().is_same(value.toTensor())) return i;
    return std::nullopt;
  }

  // Python's factory functions, such as `zeros_like`, return a shallow copy of their result.
  std::optional<size_t> position_of_original(const c10::IValue& value) const {
    if (!value.isTensor() || !value.toTensor().defined()) return std::nullopt;
    const at::Tensor& copy = value.toTensor();
    for (size_t i = seen_.size(); i-- > argument_count_;) {
      const at::Tensor& result = seen_[i].toTensor();
      if (result.defined() && result.is_alias_of(copy) && result.dtype() == copy.dtype() &&
          result.storage_offset() == copy.storage_offset() && result.sizes() == copy.sizes() &&
          result.strides() == copy.strides())
        return i;
    }
    return std::nullopt;
  }

  std::vector<Source> sources_of(Values values) {
    std::vector<Source> sources;
    for (const c10::IValue& value : values) {
      if (!valid_) break;
      std::optional<size_t> position = position_of(value);
      if (position || (position = position_of_original(value))) {
        sources.emplace_back(std::in_place_index<0>, *position);
        continue;
      }
      valid_ = !any_tensor(value, [](const at::Tensor& t) { return !is_wrapped_number(t); });
      if (valid_) sources.emplace_back(std::in_place_index<1>, value);
    }
    return sources;
  }

  // Whether the call is the kernel's own, and not made by another operator.
  bool enter() { return !depth_++ && valid_; }

  void add_step(Call call, Values inputs, bool writes) {
    steps_.push_back({std::move(call), sources_of(inputs), writes});
  }

  void leave(Values outputs) {
    if (--depth_ || !valid_) return;
    // An operator such as `to` has returned its argument, as it always will for these shapes.
    if (outputs.size() == 1 && !steps_.back().writes && position_of(outputs[0]))
      return steps_.pop_back();
    for (const c10::IValue& output : outputs) {
      valid_ &= output.isTensor();
      for_each_tensor(output, [&](const at::Tensor& tensor) { bytes_ += tensor.nbytes(); });
      seen_.push_back(output);
    }
    valid_ &= !outputs.empty() && bytes_ <= kMostBytes;
    if (!valid_) seen_.clear();
  }

  static std::unique_ptr<at::ObserverContext> on_operator_start(const at::RecordFunction& event) {
    if (!recording_ || !recording_->enter()) return nullptr;
    std::optional<c10::OperatorName> name = event.operator_name();
    recording_->valid_ = name.has_value();
    if (name) {
      c10::OperatorHandle op = *c10::Dispatcher::singleton().findSchema(*name);
      recording_->add_step([op](Stack& arguments) { op.callBoxed(arguments); }, event.inputs(),
                           op.schema().is_mutable());
    }
    return nullptr;
  }

  static void on_operator_end(const at::RecordFunction& event, at::ObserverContext*) {
    if (recording_) recording_->leave(event.outputs());
  }
};

}  // namespace gputwin
