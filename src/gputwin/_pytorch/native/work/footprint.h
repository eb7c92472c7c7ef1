// What one call reads and writes of its arguments, where that is not what its schema says.
#pragma once

#include "work/indexed.h"
#include "runtime/submit.h"

namespace gputwin {

class Footprint {
  // How many indices are followed. Few programs that have only one stream so far will ever race.
  static constexpr int64_t kSamples = 1024, kSamplesOnOneStream = 8;

  struct Correction {
    const c10::TensorImpl* tensor;
    Touch touch;
  };
  struct Narrowing {
    const c10::TensorImpl* tensor;
    Regions parts;
  };
  c10::SmallVector<Correction, 4> corrections_;  // Sorted, since a list may have many tensors.
  std::vector<Narrowing> narrowings_;

 public:
  // Make it before the kernel runs. The indices of a captured kernel may have no values yet. If
  // they name nothing, the whole tensor counts, since the graph must not outlive it.
  Footprint(const FootprintRules& rules, Arguments arguments, bool captured) {
    if (C10_UNLIKELY(!rules.uses.empty())) correct(rules.uses, arguments);
    if (C10_UNLIKELY(!rules.parts.empty())) narrow(rules.parts, arguments, captured);
  }

  // `use` is what the schema says.
  void add_access(Accesses& accesses, const at::Tensor& tensor, Use use) const {
    if (C10_UNLIKELY(!corrections_.empty() || !narrowings_.empty()))
      return add_by_rules(accesses, tensor, use);
    accesses.emplace_back(Region(tensor), use);
  }

 private:
  static bool is_set(const c10::IValue& flag) {
    if (flag.isTensor()) return flag.toTensor().defined();
    return flag.isScalar() && flag.toScalar().toComplexDouble() != 0.0;
  }

  void correct(const std::vector<ArgumentUse>& rules, Arguments arguments) {
    for (const ArgumentUse& rule : rules) {
      Touch touch = !rule.flag || is_set(arguments[*rule.flag]) ? rule.if_set : rule.otherwise;
      for_each_tensor(arguments[rule.argument], [&](const at::Tensor& tensor) {
        corrections_.push_back({tensor.unsafeGetTensorImpl(), touch});
      });
    }
    std::ranges::sort(corrections_, {}, &Correction::tensor);
  }

  void narrow(const std::vector<ArgumentPart>& rules, Arguments arguments, bool captured) {
    int64_t samples = work_queue.several_streams ? kSamples : kSamplesOnOneStream;
    for (const ArgumentPart& rule : rules) {
      const at::Tensor& tensor = arguments[rule.argument].toTensor();
      if (!tensor.has_storage() || !CpuAliases::is_dense(tensor)) continue;
      Regions parts = Indexed::parts(rule, arguments, samples);
      if (!(captured && (parts.empty() || !parts[0].run)))
        narrowings_.push_back({tensor.unsafeGetTensorImpl(), std::move(parts)});
    }
  }

  void add_by_rules(Accesses& accesses, const at::Tensor& tensor, Use use) const {
    const c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
    auto found = std::ranges::lower_bound(corrections_, impl, {}, &Correction::tensor);
    if (found != corrections_.end() && found->tensor == impl) {
      if (found->touch != Touch::Nothing)
        use = found->touch == Touch::Write ? kWrite : kRead;
      else if (use == kRead)  // Otherwise it is the `out=` tensor too.
        return;
    }
    for (const Narrowing& narrowing : narrowings_) {
      if (narrowing.tensor != impl) continue;
      for (const Region& part : narrowing.parts) accesses.emplace_back(part, use);
      return;
    }
    accesses.emplace_back(Region(tensor), use);
  }
};

}  // namespace gputwin
