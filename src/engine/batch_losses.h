#pragma once

#include "engine/batch_keys.h"
#include "engine/runner.h"

// Note [batch losses]. A loss over the whole batch cannot be had from one micro-batch. So the keys
// that it reads are gathered first, and every rank takes its gradient with respect to them. Each
// micro-batch then runs again with the same random keys, and its backward pass starts from its rows
// of that gradient (Gao et al., "Scaling Deep Contrastive Learning Batch Size under Memory Limited
// Setup", 2021). Only one micro-batch's graph is ever alive.
namespace lockstep {

/// A phase's losses over the whole batch, in one training step. The phase must outlive it.
class BatchLosses {
 public:
  BatchLosses(const PhaseSpec& phase, StepInfo when)
      : phase_(phase), when_(when), keys_(phase, when) {}

  /// Every local micro-batch must be put here before `compute`.
  BatchKeys& keys() { return keys_; }
  /// Collective. Computes the losses and their gradient. `key` must be the same on all ranks.
  void compute(const Runner& runner, Key key, Communicator& comm);
  /// Adds the losses and their metrics to the finished result of micro-batch `number`, on any rank.
  /// The mean of the micro-batches' totals then has the losses' value and gradient.
  void add_to(PhaseResult& result, int64_t number, const State& state,
              PassObserver* observer = nullptr) const;

 private:
  const PhaseSpec& phase_;
  StepInfo when_;
  BatchKeys keys_;
  PhaseResult result_;
  NamedTensors gradients_;
};

}  // namespace lockstep
