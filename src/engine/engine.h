#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "comm/partition.h"
#include "engine/buffers.h"
#include "engine/pending_metrics.h"
#include "engine/phase_optimizer.h"
#include "engine/runner.h"
#include "engine/statistics.h"
#include "loader/loader.h"
#include "run/checkpoints.h"

namespace lockstep {

/// Of the steps since the last settling.
struct StepResult {
  int64_t steps = 0;
  /// "PHASE/lr", the loss scale and what towers have learned, as of each phase's latest update.
  std::map<std::string, double> rates;
  std::vector<Skip> skips;
};

/// Lets `replay` look into a step.
class StepObserver {
 public:
  virtual ~StepObserver() = default;
  /// `index` numbers the micro-batch among this rank's. The other calls are about it.
  virtual void start_micro_batch(size_t index, const PhaseSpec& phase, const State& state) = 0;
  virtual void after_injector(const InjectorSpec& spec, const State& state) = 0;
  virtual void after_metric(const std::string& name, const at::Tensor& value,
                            const State& state) = 0;
  /// Must leave the graph intact.
  virtual void before_backward(const at::Tensor& total, const NamedTensors& leaves,
                               const State& state) = 0;
};

/// A run's whole state, and the step that advances it. It touches no run folder. Every rank holds
/// the same state between steps. What it is given must outlive it.
class Engine {
 public:
  using StateFiles = std::map<std::string, NamedTensors>;

  /// Collective. Starts from `checkpoint`, or else at step 0. A network that the checkpoint lacks
  /// starts from its `weights`. `step_kinds` come from `check_data_flow`.
  Engine(const Recipe& recipe, const DataSet& data, Communicator& comm,
         const std::vector<StepInfo>& step_kinds, const std::optional<Checkpoint>& checkpoint);

  /// Collective. Runs the next step on this rank's micro-batches. It does not wait for the device,
  /// so of `progress()` only the step is up to date until `flush`.
  void advance(const std::vector<MicroBatch>& batches, StepObserver* observer = nullptr);
  /// Collective. Waits for the device, and adds the steps' metrics to `progress().unlogged`.
  StepResult flush();
  int64_t pending_steps() const { return pending_.steps(); }
  /// Both in turn.
  StepResult step(const std::vector<MicroBatch>& batches, StepObserver* observer = nullptr);

  /// Collective. Throws, naming the ranks, if their weights are not the same bits.
  void check_replicas() const;

  /// A checkpoint's tensors, by file. They are live: they stay as they are only until the engine
  /// next calls `before_update`. What another rank holds is on the meta device.
  StateFiles state_files() const;
  /// Collective. The same on rank 0, with copies of what the other ranks hold.
  StateFiles collect_state_files() const;
  std::function<void()> before_update;

  Progress& progress() { return progress_; }
  const Runner& runner() const { return runner_; }
  const Networks& networks() const { return networks_; }
  /// This rank's micro-batches of every step.
  Range own_micro_batches() const { return own_micro_batches_; }
  /// For a loader that feeds `step` from here on.
  LoaderPlan loader_plan(int64_t threads) const;

 private:
  // What one step hands from phase to phase.
  struct Work {
    std::vector<State> states;
    StepObserver* observer;
    std::vector<at::Tensor> totals;  // One a micro-batch, over all phases so far.
    const std::vector<MicroBatch>& batches;
  };
  // What one micro-batch's pass through a phase leaves behind.
  struct Outcome {
    State state;
    at::Tensor total;
    LossCounts assumed_even;
    std::vector<std::pair<std::string, Term>> metrics;
  };

  void load_state(const std::optional<Checkpoint>& checkpoint);
  Pass pass_for(size_t index) const;
  void initialize_networks(const PhaseSpec& phase, const std::vector<State>& states);
  void run_phase(size_t number, Work& work);
  std::vector<Outcome> accumulate_gradients(size_t number, const Work& work, PhaseBuffers& buffers);
  Pass watched_pass(const PhaseSpec& phase, size_t index, const Work& work, Outcome& outcome);
  void record(const PhaseSpec& phase, std::vector<Outcome> outcomes, Work& work);
  at::Tensor update(const PhaseSpec& phase, PhaseOptimizer& optimizer);

  const Recipe& recipe_;
  Communicator& comm_;
  Range own_micro_batches_;
  Networks networks_;
  Runner runner_;
  std::map<std::string, PhaseOptimizer> optimizers_;  // By phase.
  Statistics statistics_;
  Progress progress_;
  PendingMetrics pending_;
  std::map<size_t, std::set<size_t>> uneven_losses_;  // By phase; see Note [counts].
};

}  // namespace lockstep
