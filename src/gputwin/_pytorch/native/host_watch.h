// Seeing the CPU's operators. A RecordFunction callback is on only while somebody watches, covers
// all threads, and sees every tensor over the watched bytes, however it was made.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>

#include "widening.h"

namespace gputwin {

inline struct {
  std::atomic<uintptr_t> start, end;
  py::handle report;
  at::CallbackHandle callback = 0;
} watch;

inline std::unique_ptr<at::ObserverContext> observe(const at::RecordFunction& call) {
  c10::ArrayRef<const c10::IValue> inputs = call.inputs();
  for (size_t i = 0; i < inputs.size(); ++i) {
    for_each_tensor(inputs[i], [&](const at::Tensor& tensor) {
      if (!tensor.is_cpu() || !tensor.has_storage() || tensor.key_set().has(c10::DispatchKey::Python)) return;
      auto address = reinterpret_cast<uintptr_t>(tensor.storage().data());
      if (address >= watch.end || address + tensor.storage().nbytes() <= watch.start) return;
      std::optional<c10::FunctionSchema> schema = call.operator_schema();
      if (!schema) return;
      bool written = is_written(schema->arguments()[i]);
      in_python([&] { watch.report(call.name(), written); });
    });
  }
  return nullptr;
}

// Calls `report(operator, written)` before each operator on these host bytes. None stops that.
inline void watch_host_operators(uintptr_t start, size_t size, py::object report) {
  if (watch.callback) at::removeCallback(std::exchange(watch.callback, 0));
  watch.start = start;
  watch.end = start + size;
  if (report.is_none()) return;
  std::exchange(watch.report, report.release()).dec_ref();
  watch.callback = at::addGlobalCallback(
      at::RecordFunctionCallback(&observe).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
}

}  // namespace gputwin
