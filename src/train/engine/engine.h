#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "comm/deal.h"
#include "store/loader/loader.h"
#include "train/engine/gradients.h"
#include "train/engine/runner.h"
#include "train/engine/statistics.h"
#include "train/engine/sums.h"
#include "train/run/checkpoints.h"

namespace lockstep {

/// An update that every rank skipped, because the reduced gradient was not finite.
struct Skip {
  std::string phase;
  std::string cause;               ///< The loss, or else the parameter, that was not finite.
  std::vector<std::string> items;  ///< Of the micro-batches to blame.
};

struct StepResult {
  std::map<std::string, double> rates;  ///< "PHASE/lr", and what towers have learned.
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
  /// starts from its `weights`. `moments` come from `check_data_flow`.
  Engine(const Recipe& recipe, const DataSet& data, Communicator& ranks,
         const std::vector<Moment>& moments, const std::optional<Checkpoint>& checkpoint);

  /// Collective. Runs the next step on this rank's micro-batches, and adds its metrics to
  /// `progress().unlogged`.
  StepResult step(const std::vector<MicroBatch>& batches, StepObserver* observer = nullptr);

  /// Collective. Throws, naming the ranks, if their weights are not the same bits.
  void check_replicas() const;

  /// A checkpoint's tensors, by file. They are live: they stay as they are only until the engine
  /// next calls `before_update`.
  StateFiles state_files() const;
  std::function<void()> before_update;

  Progress& progress() { return progress_; }
  const Runner& runner() const { return runner_; }
  const Networks& networks() const { return networks_; }
  /// This rank's micro-batches of every step.
  Range share() const { return share_; }
  /// For a loader that feeds `step` from here on.
  LoaderPlan loader_plan(int64_t threads) const;

 private:
  struct Learner {
    PhaseGradients gradients;
    std::unique_ptr<Optimizer> optimizer;
    std::set<std::string> reported_unused;
  };
  // What one step hands from phase to phase.
  struct Work {
    const std::vector<MicroBatch>& batches;
    std::vector<State> states;
    StepObserver* observer;
    Meter meter;
    std::vector<at::Tensor> totals;  // One a micro-batch, over all phases so far.
    NamedTensors losses;  // Of this phase, with the micro-batch of each in `loss_owners`.
    std::vector<size_t> loss_owners;
    StepResult result;
  };

  void load_state(const std::optional<Checkpoint>& checkpoint);
  Pass pass_for(size_t index) const;
  void initialize_networks(const PhaseSpec& phase, const std::vector<State>& states);
  void run_phase(size_t number, Work& work);
  at::Tensor run_micro_batch(const PhaseSpec& phase, size_t index, Work& work) const;
  UpdateGate update(const PhaseSpec& phase, Learner& learner, Work& work);
  Skip explain_skip(const PhaseSpec& phase, const Learner& learner,
                    const std::vector<at::Tensor>& gradients, const Work& work) const;

  const Recipe& recipe_;
  Communicator& ranks_;
  Range share_;
  Networks networks_;
  Runner runner_;
  std::map<std::string, Learner> learners_;  // By phase.
  Statistics statistics_;
  Progress progress_;
};

}  // namespace lockstep
