#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "comm/partition.h"
#include "device/stream_timer.h"
#include "engine/audit.h"
#include "engine/batch_losses.h"
#include "engine/buffers.h"
#include "engine/frozen_weights.h"
#include "engine/pending_metrics.h"
#include "engine/phase_optimizer.h"
#include "engine/runner.h"
#include "engine/statistics.h"
#include "loader/loader.h"
#include "run/checkpoints.h"

namespace lockstep {

class Saver;

/// What happened in the steps since the last `Engine::flush`.
struct StepResult {
  int64_t steps = 0;
  /// The learning rate, loss scale and learned hyperparameters of each phase's latest update.
  std::map<std::string, double> rates;
  std::vector<Skip> skips;
  double device_seconds = 0;  ///< An accelerator's time in the forward and backward passes.
};

/// A run's whole state, and the step that advances it. It touches no run folder. Every rank holds
/// the same state between steps. The constructor's arguments must outlive it.
class Engine {
 public:
  using StateFiles = std::map<std::string, NamedTensors>;

  /// Collective. Starts from `checkpoint`, or else at the first step. A network that the checkpoint
  /// lacks starts from its `weights`. `step_kinds` come from `check_data_flow`. With
  /// `accept_changes`, frozen weights that have changed are taken from the run's copy.
  Engine(const Recipe& recipe, const Dataset& data, Communicator& comm,
         const std::vector<StepInfo>& step_kinds, const std::optional<Checkpoint>& checkpoint,
         bool accept_changes = false);

  /// Collective. Runs the next step on this rank's micro-batches. It does not wait for the device,
  /// so of `progress()` only the step is up to date until `flush`. `saver` may still be writing
  /// `state_files()`, and is given the chance to copy them just before they change.
  void advance(const std::vector<MicroBatch>& batches, Saver* saver = nullptr,
               StepObserver* observer = nullptr);
  /// Collective. Waits for the device, and adds the steps' metrics to `progress().unlogged`.
  StepResult flush();
  int64_t pending_steps() const { return pending_.steps(); }
  /// Collective. Calls `advance` and then `flush`.
  StepResult step(const std::vector<MicroBatch>& batches, StepObserver* observer = nullptr);

  /// Whether the last step was audited, and is yet to be judged: see Note [audits].
  bool awaits_verdict() const { return audit_ && !is_in_step_; }
  /// Collective. Waits for the device. A clean verdict vouches for the steps so far.
  AuditVerdict judge_audit();

  // These two are for a rank that has lost another. No step may follow them.
  /// Undoes the step that was under way, if any. Returns false if it has begun to update, or if the
  /// state is yet to be judged.
  bool abandon_step();
  /// Does what `flush` does with no other rank: see `PendingMetrics::flush_alone`.
  std::optional<StepResult> flush_alone();

  /// Collective. Throws, naming the ranks, if their weights are not the same bits. After the
  /// `first_step` of a run, it blames a Python network's code and not the hardware.
  void check_replicas(bool first_step = false) const;

  /// Returns a checkpoint's tensors, by file. They are not copies, so the next update changes them.
  /// Optimiser state that another rank holds is on the meta device.
  StateFiles state_files() const;
  /// Collective. Returns `state_files()` on rank 0, with copies of the other ranks' shards.
  StateFiles gather_state_files() const;

  /// Gives the folder what checkpoints of Python networks need: see `FrozenWeights::keep_in`.
  void keep_frozen_in(RunFolder& folder, bool resumes) const;

  Progress& progress() { return progress_; }
  const Runner& runner() const { return runner_; }
  const Networks& networks() const { return networks_; }
  /// This rank's micro-batches of every step.
  Range own_micro_batches() const { return own_micro_batches_; }
  /// Says what a loader must read to feed this rank from the next step on.
  DataLoaderOptions loader_plan(int64_t threads) const;

 private:
  struct Step {
    StepInfo when;
    const std::vector<MicroBatch>& batches;
    std::vector<State> states;  // Each micro-batch's keys, which one phase hands to the next.
    Saver* saver;
    StepObserver* observer;
  };
  using Outcome = std::pair<State, PhaseResult>;  // What a phase made of one micro-batch.

  void load_state(const std::optional<Checkpoint>& checkpoint, bool accept_changes);
  std::vector<std::string> load_network(const std::string& name, ManagedNetwork& network,
                                        const std::optional<Checkpoint>& checkpoint,
                                        bool accept_changes);
  void run_phase(const PhaseSpec& phase, Step& step, bool is_last);
  void initialize_from_data(const PhaseSpec& phase, const Step& step);
  std::vector<Outcome> accumulate_gradients(const PhaseSpec& phase, const Step& step,
                                            PhaseBuffers& buffers);
  at::Tensor update_weights(const PhaseSpec& phase, const Step& step);
  static State start_micro_batch(const PhaseSpec& phase, const Step& step, size_t index);
  Outcome run_losses(const PhaseSpec& phase, const Step& step, size_t index) const;
  Outcome gather_batch(const PhaseSpec& phase, const Step& step, const PhaseBuffers& buffers);
  void finish_forward(const PhaseSpec& phase, const Step& step, size_t index, Outcome& outcome);
  std::vector<LossCounts> count_uneven_losses(const PhaseSpec& phase, const Step& step,
                                              const PhaseBuffers& buffers) const;
  void recompute_shadows(const PhaseSpec& phase, const Step& step, const PhaseBuffers& buffers);
  Reducer::Tap digest_into(DigestSums& sums, const PhaseSpec& phase, const at::Tensor& loss) const;
  void record(const PhaseSpec& phase, std::vector<Outcome> outcomes, Step& step);
  Pass pass_for(const Step& step, size_t index, PassObserver* observer = nullptr) const;
  std::vector<at::Tensor> training_buffers(const PhaseSpec& phase, StepInfo when) const;
  double schedule_factor(const PhaseSpec& phase);
  PhaseOptimizer* optimizer_of(const PhaseSpec& phase) {
    return phase.trains.empty() ? nullptr : &optimizers_.at(phase.name);
  }

  const Recipe& recipe_;
  const Dataset& data_;
  Communicator& comm_;
  Range own_micro_batches_;
  Networks networks_;
  Runner runner_;
  std::map<std::string, PhaseOptimizer> optimizers_;  // Each phase that trains has one.
  std::map<std::string, LossWeighting> weightings_;   // Each phase has one.
  std::map<std::string, FrozenWeights> frozen_;       // On rank 0, each Python network has one.
  Statistics statistics_;
  Progress progress_;
  PendingMetrics pending_;
  StreamTimer device_time_;
  std::optional<StepAudit> audit_;
  std::optional<PhaseBuffers> buffers_;      // Those of the phase that is under way.
  std::optional<BatchLosses> batch_losses_;  // Likewise.
  bool is_in_step_ = false;
  bool is_half_updated_ = false;
};

}  // namespace lockstep
