// Work that a Python function performs on CPU aliases, such as a collective.
#pragma once

#include <map>

#include "dry_run/skipped.h"

namespace gputwin {

using Tensors = std::vector<at::Tensor>;

// Needs the GIL, which guards the map.
inline const Label& kernel_label(const std::string& name) {
  static auto& labels = *new std::map<std::string, Label>;
  auto [entry, is_new] = labels.try_emplace(name);
  if (is_new) entry->second = {"kernel", entry->first.c_str()};
  return entry->second;
}

// In a dry run, marks what the work writes, and returns whether it is small enough to be computed.
inline bool mark_for_dry_run(const Tensors& reads, const Tensors& writes) {
  bool large = std::ranges::any_of(reads, is_large) || std::ranges::any_of(writes, is_large);
  bool real = true;
  for (const at::Tensor& tensor : reads) real &= large || skipped.fill_stand_ins(tensor);
  for (const at::Tensor& tensor : writes)
    skipped.mark(tensor, large ? Value::Skipped : real ? Value::Real : Value::Derived);
  return !large;
}

// Submits `run` to the current stream. A dry run skips it for large tensors, if it is `skippable`.
inline void launch_python(const std::string& name, py::handle run, const Tensors& reads,
                          const Tensors& writes, bool skippable) {
  submit(kernel_label(name), [&](Work& work) {
    for (const at::Tensor& tensor : reads) work.accesses.emplace_back(Region(tensor), kRead);
    for (const at::Tensor& tensor : writes) work.accesses.emplace_back(Region(tensor), kWrite);
    if (process.dry && !mark_for_dry_run(reads, writes) && skippable) return;
    if (work.mode == Mode::Capture)
      backend.capture_call(current.device, run);
    else
      run();
  });
}

}  // namespace gputwin
