#pragma once

#include <string>
#include <vector>

#include "comm/reducer.h"
#include "engine/networks.h"

namespace lockstep {

/// Takes a phase's losses to the mean gradient of each parameter that it trains. The reducer sees
/// the graph's leaves, and the gradients of derived weights are carried on to their sources after
/// it: see Note [derived weights].
class PhaseGradients {
 public:
  /// Only the networks that the phase trains may require gradients. If `sharded`, each gradient
  /// reaches one rank alone, its owner.
  PhaseGradients(const PhaseSpec& phase, const Networks& networks, Communicator& comm,
                 const ReducerOptions& options, bool sharded);

  /// The trained parameters, named NETWORK.PARAMETER and sorted by name.
  const NamedTensors& parameters() const { return parameters_; }
  const NamedTensors& leaves() const { return leaves_; }
  /// The rank that owns each parameter; empty unless sharded.
  const std::vector<int>& owners() const { return owners_; }

  /// Call this once for each local micro-batch. The last call is collective.
  void backward(const at::Tensor& loss, const Reducer::Tap& tap) { reducer_.backward(loss, tap); }
  void probe(const at::Tensor& loss, const Reducer::Tap& tap) { reducer_.probe(loss, tap); }
  /// Collective. Returns one gradient a parameter: undefined where no rank had one, and empty where
  /// another rank owns it.
  std::vector<at::Tensor> finish();

 private:
  NamedTensors list_leaves(const PhaseSpec& phase, const Networks& networks);
  std::vector<at::Tensor> sources_of(size_t leaf) const;
  ReducerOptions assign_owners(ReducerOptions options, int ranks);

  int rank_;
  NamedTensors parameters_;
  std::vector<int> leaf_owners_;
  std::vector<int> owners_;
  std::vector<DerivedWeight*> derived_;  // Each leaf's derived weight; null for a parameter.
  std::map<const c10::TensorImpl*, size_t> positions_;
  NamedTensors leaves_;
  Reducer reducer_;
};

}  // namespace lockstep
