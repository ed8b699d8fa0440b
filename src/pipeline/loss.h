#pragma once

#include "pipeline/count.h"
#include "pipeline/injector.h"

namespace lockstep {

/// How a loss takes one key for the classes that another scores.
struct ClassLabels {
  std::string logits;
  std::string labels;
  int64_t ignored = -100;

  /// Throws an `InputError` that names `item` unless `label` is ignored or one of the `classes`.
  void check(int64_t label, int64_t classes, const std::string& item) const;
};

/// A part of a phase's objective. The engine applies its weight and its gates.
class Loss : public Operation {
 public:
  /// One or more terms, the same ones in every micro-batch. The engine takes each term's mean over
  /// the whole step, by the counts, and adds those. Padding must be in no sum and no count.
  virtual Terms compute(const State& state, const Context& context) const = 0;

  /// The keys that `counts` reads. Where counts differ between micro-batches, the injectors that
  /// make these keys run twice, so a loss names as few as it can.
  virtual std::vector<std::string> counted_inputs(int64_t step) const { return inputs(step); }
  /// The counts of the terms that `compute` would give.
  virtual std::vector<Count> counts(const State& state, const Context& context) const;

  virtual std::optional<ClassLabels> class_labels() const { return std::nullopt; }

  static Registry<Loss>& registry();
};

std::vector<Count> counts_of(const Terms& terms);

}  // namespace lockstep
