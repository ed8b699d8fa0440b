#pragma once

#include <memory>
#include <string>
#include <vector>

#include "comm/communicator.h"
#include "engine/runner.h"
#include "pipeline/metrics/metric.h"

namespace lockstep {

/// What one metric made of each item of a validation, in the order of the items.
struct MeasuredSet {
  std::string key;    ///< "validation/NAME".
  std::string where;  ///< The place in the recipe, to start a message.
  std::shared_ptr<const Metric> metric;
  /// The recipe has no metrics, and this is the accuracy of its classification loss.
  bool is_implied = false;
  std::string table;
  std::vector<std::string> class_names;
  std::vector<SampleOrigin> origins;
  std::vector<ItemResult> results;
};

/// Shows each metric each item of one validation once. Its arguments must outlive it.
class MetricGatherer {
 public:
  MetricGatherer(const Recipe& recipe, const Dataset& data, const Runner& runner, StepInfo when);

  /// Takes the state that the phases left of the next micro-batch. Without `begins_items` it takes
  /// only the crops of items that have begun. It waits for the device.
  void add(const State& state, const MicroBatch& batch, const Pass& pass, bool begins_items);
  /// Whether an item that has begun may have further crops, and whether `batch` starts with one.
  bool may_go_on() const;
  bool goes_on_in(const MicroBatch& batch) const;
  /// Measures the last items.
  void finish();
  /// Collective. Returns the sets of all ranks on rank 0, and nothing on the others.
  std::vector<MeasuredSet> gather(Communicator& comm);

 private:
  struct Entry {
    const MetricSpec* spec = nullptr;  // It is null for an implied metric.
    MeasuredSet set;
    SampleOrigin origin;
    std::vector<MetricSample> parts;  // The crops so far of the item `origin`.
    bool is_unsuited = false;         // An implied metric cannot read its keys.
  };

  void imply_accuracy(const LossSpec& loss);
  void take(Entry& entry, State state, const MicroBatch& batch, const Pass& pass,
            bool begins_items) const;
  static void measure_item(Entry& entry);
  template <class Action>
  void for_each_entry(const Action& action);

  const Recipe& recipe_;
  const Dataset& data_;
  const Runner& runner_;
  std::vector<Entry> entries_;
};

/// Runs the metrics on the state that the phases left of one micro-batch, to throw what a
/// validation would. Its values are tried only if they come from stores, and are not noise.
void try_metrics(const Recipe& recipe, const Runner& runner, const State& state,
                 const MicroBatch& batch, const Pass& pass);

}  // namespace lockstep
