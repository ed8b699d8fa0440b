#pragma once

#include <map>
#include <string>
#include <vector>

#include "engine/sums.h"
#include "loader/dataset.h"
#include "optim/gradient_check.h"

namespace lockstep {

/// An update that every rank skipped, because the reduced gradient was not finite.
struct Skip {
  int64_t step = 0;      ///< As the log counts, from 1.
  int64_t in_a_row = 0;  ///< Of this phase's skips, this one included.
  std::string phase;
  std::string cause;               ///< The loss, or else the parameter, that was not finite.
  std::vector<std::string> items;  ///< Of the micro-batches to blame.
};

/// What the steps since the last settling have left on the device: their metrics, which updates
/// were skipped, and enough to say why. Only `flush` waits for the device.
class PendingMetrics {
 public:
  /// `first_micro_batch` is the number of this rank's first.
  explicit PendingMetrics(int64_t first_micro_batch) : first_micro_batch_(first_micro_batch) {}

  void begin_step(int64_t step, const std::vector<MicroBatch>& batches);
  void begin_phase() { losses_.clear(); }
  /// A scalar to average over the micro-batches.
  void add_metric(const std::string& name, const at::Tensor& value) {
    meter_.add(name, {value, Count::of(1)});
  }
  /// A mean that may be to blame for a skip. `index` is among this rank's micro-batches.
  void add_loss(const std::string& name, const Term& term, size_t index);
  /// Has `flush` throw an `InputError` if `wrong`, a boolean on the device, is true.
  void refuse_if(const at::Tensor& wrong, const std::string& message) {
    meter_.refuse_if(wrong, message);
  }
  /// `parameters` are those of the gate's squares, and must outlive this. `loss_scale` may be
  /// undefined.
  void add_update(const std::string& phase, const NamedTensors& parameters,
                  const GradientCheck& check, const at::Tensor& loss_scale);
  void end_step() { meter_.end_round(); }

  int64_t steps() const { return std::ssize(steps_); }
  /// Collective. Brings `unlogged` and `skips_in_a_row` up to date, step by step, and starts
  /// afresh. An overflow that a smaller loss scale may cure is no skip.
  std::vector<Skip> flush(Communicator& comm, Progress& progress);

 private:
  // Each size_t but `index` is a place among the meter's values.
  struct Loss {
    std::string name;
    size_t index;
    size_t value;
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
    std::vector<std::vector<std::string>> items;  // By micro-batch.
    std::vector<Update> updates;
  };

  Skip blame_losses(Communicator& comm, const Step& step, const Update& update,
                    const std::vector<double>& values) const;

  int64_t first_micro_batch_;
  Meter meter_;
  std::vector<Loss> losses_;
  std::vector<Step> steps_;
};

}  // namespace lockstep
