#pragma once

#include "pipeline/count.h"
#include "pipeline/injector.h"

namespace lockstep {

/// Names the keys of a classification loss, so that the engine can check labels before training.
struct ClassLabels {
  std::string logits;
  std::string labels;
  int64_t ignored = -100;

  /// Throws an `InputError` that names `item` unless `label` is ignored or one of the `classes`.
  void check(int64_t label, int64_t classes, const std::string& item) const;
};

/// A part of a phase's objective. The engine applies the weight and the condition of its entry.
class Loss : public Operation {
 public:
  /// Returns one or more terms, the same ones in every micro-batch. The engine adds up each term's
  /// mean over the whole step, weighted by the counts. Padding must be in no sum and no count.
  virtual Terms compute(const State& state, const Context& context) const = 0;

  /// Lists the keys that `counts` reads. Where counts differ between micro-batches, the injectors
  /// that make these keys run twice, so a loss names as few as it can.
  virtual std::vector<std::string> counted_inputs(int64_t step) const { return inputs(step); }
  /// Returns the counts of the terms that `compute` would give.
  virtual std::vector<Count> counts(const State& state, const Context& context) const;

  /// Whether it sees the whole batch at once, unless its entry states a `scope`.
  virtual bool spans_batch() const { return false; }

  virtual std::optional<ClassLabels> class_labels() const { return std::nullopt; }

  static const Registry<Loss>& registry();
};

std::vector<Count> counts_of(const Terms& terms);

}  // namespace lockstep
