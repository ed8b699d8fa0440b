#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "engine/gradients.h"
#include "engine/pending_metrics.h"
#include "optim/loss_scale.h"

namespace lockstep {

class SafetensorsFile;

/// Takes one phase from its losses to its updated parameters. What it is given must outlive it.
class PhaseOptimizer {
 public:
  /// `networks` must be learning just what the phase trains.
  PhaseOptimizer(const RunOptions& run, const PhaseSpec& phase, const Networks& networks,
                 Communicator& comm);

  const NamedTensors& leaves() const { return gradients_.leaves(); }

  /// Once a local micro-batch; the last call is collective.
  void backward(const at::Tensor& loss);
  /// Collective. In place of `update`: forgets the gradients.
  void drop_gradients() { gradients_.finish(); }
  /// Collective. `factor` is the schedule's. Calls `before_change`, if set, before it changes any
  /// of its state. Returns whether the update was skipped, as a boolean on the device.
  at::Tensor update(double factor, const std::function<void()>& before_change,
                    PendingMetrics& pending);
  /// What is logged of the latest update, if there was one since the last call. Waits for the
  /// device.
  std::map<std::string, double> take_rates();

  /// What a checkpoint keeps; live. What another rank holds is on the meta device.
  NamedTensors state() const;
  /// Collective. On rank 0, `state` with copies in place of what the other ranks hold.
  NamedTensors collect_state() const;
  /// What the file lacks, such as the state of a parameter that was frozen then, starts afresh.
  void load(const SafetensorsFile& file);

 private:
  OptimizerShard shard() const;
  void report_unused(const std::vector<at::Tensor>& gradients);
  void share_parameters(const std::vector<at::Tensor>& gradients) const;

  const PhaseSpec& phase_;
  Communicator& comm_;
  PhaseGradients gradients_;
  OptimizerShard shard_;
  std::unique_ptr<Optimizer> optimizer_;
  std::optional<LossScale> loss_scale_;
  std::optional<double> unreported_factor_;
  std::set<std::string> reported_unused_;
  bool backward_has_worked_ = false;
};

}  // namespace lockstep
