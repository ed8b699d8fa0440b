#pragma once

#include <string>
#include <vector>

#include "engine/micro_batch_sums.h"
#include "engine/runner.h"
#include "optim/gradient_check.h"

namespace lockstep {

/// An update that every rank skipped, because the reduced gradient was not finite.
struct Skip {
  int64_t step = 0;      ///< The step's number, counted from 1 as in the log.
  int64_t in_a_row = 0;  ///< The phase's consecutive skips, this one included.
  std::string phase;
  std::string cause;               ///< The loss, or else the parameter, that was not finite.
  std::vector<std::string> items;  ///< The samples of the micro-batches to blame.
};

/// Holds what the steps since the last `flush` have left on the device: their metrics, which
/// updates were skipped, and enough to say why. Only `flush` waits for the device.
class PendingMetrics {
 public:
  /// `first_micro_batch` is the number, within a step, of this rank's first micro-batch.
  explicit PendingMetrics(int64_t first_micro_batch) : first_micro_batch_(first_micro_batch) {}

  void begin_step(int64_t step, const std::vector<MicroBatch>& batches);
  void begin_phase() { losses_.clear(); }
  /// Adds a scalar to average over the micro-batches. An undefined one counts as 0.
  void add_metric(const std::string& name, const at::Tensor& value) {
    meter_.add(name, {value, Count::of(1)});
  }
  /// Adds the micro-batch's share of padded values, if any of the `tables` can be padded.
  void add_padding(const DataTables& tables, const MicroBatch& batch);
  /// Adds what the phase gave for local micro-batch `index`. `flush` throws its refusals.
  void add_result(size_t index, const PhaseResult& result);
  /// `parameters` name the check's squares, and must outlive this. `loss_scale` may be undefined.
  void add_update(const std::string& phase, const NamedTensors& parameters,
                  const GradientCheck& check, const at::Tensor& loss_scale);
  /// Collective. Call it once the step's last losses are in. On the CPU the ranks share them at
  /// once, so that a rank that is lost takes none along.
  void end_losses(Communicator& comm);
  void end_step();

  int64_t steps() const { return std::ssize(steps_); }
  /// Collective. Brings `unlogged` and `skips_in_a_row` up to date, step by step, and starts
  /// afresh. An overflow that a smaller loss scale may cure is no skip.
  std::vector<Skip> flush(Communicator& comm, Progress& progress);
  /// Does the same for the finished steps with no other rank, as far as their metrics were shared.
  /// Returns false if some update was skipped, which all ranks would have to explain.
  bool flush_alone(Progress& progress);

 private:
  // In these structs, each size_t but `index` is a position among the meter's values.
  struct Loss {
    std::string name;
    size_t index;
    size_t value;
    bool spans_batch;
  };
  struct Update {
    std::string phase;
    const NamedTensors* parameters;
    std::vector<Loss> losses;
    size_t norm;
    size_t squares;
    std::optional<size_t> loss_scale;
  };
  struct Step {
    int64_t number;
    std::vector<std::vector<std::string>> items;  // The samples' names in each local micro-batch.
    std::vector<Update> updates;
  };

  static bool is_only_overflow(const Update& update, const std::vector<double>& values);
  static void count_update(const Update& update, double norm, Progress& progress);
  Skip blame_losses(Communicator& comm, const Step& step, const Update& update,
                    const std::vector<double>& values) const;

  int64_t first_micro_batch_;
  Meter meter_;
  std::vector<Loss> losses_;
  std::vector<at::Tensor> totals_;  // Each local micro-batch's loss over this step's phases.
  std::vector<Step> steps_;
  bool is_explaining_ = false;  // A flush has begun to count the steps, and has not ended.
  size_t finished_steps_ = 0;
  size_t finished_entries_ = 0;  // The meter's shared entries that belong to those steps.
};

}  // namespace lockstep
