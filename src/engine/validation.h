#pragma once

#include <map>
#include <string>

#include "comm/communicator.h"
#include "engine/metric_gatherer.h"
#include "engine/runner.h"

namespace lockstep {

/// Returns the settings for validation's micro-batch `index` after `steps_done` steps. Conditions
/// are judged as in the last step, and random draws ignore the step.
Pass validation_pass(const Recipe& recipe, int64_t steps_done, int64_t index, int64_t samples);

struct Validation {
  /// Each loss's total sum over its total count, and each of the recipe's metrics, under its name
  /// in metrics.jsonl.
  std::map<std::string, double> values;
  /// What each metric made of each item. Only rank 0 has these.
  std::vector<MeasuredSet> sets;
  /// How many items each table that is paired with no other gave.
  std::map<std::string, int64_t> items;
};

/// Collective. Runs every phase over every held-out sample once, changing nothing. A rank may have
/// no micro-batch. The result is empty if nothing is held out.
Validation validate_items(const Recipe& recipe, const Dataset& data, const Runner& runner,
                          Communicator& comm, int64_t steps_done);

/// Collective. Returns the values of `validate_items`. On rank 0, `worst_items` gets the text of
/// `describe_worst_items`.
std::map<std::string, double> validate(const Recipe& recipe, const Dataset& data,
                                       const Runner& runner, Communicator& comm, int64_t steps_done,
                                       std::string* worst_items = nullptr);

}  // namespace lockstep
