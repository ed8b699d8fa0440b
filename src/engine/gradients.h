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
  /// `networks` must be learning just what the phase trains. If `sharded`, each gradient reaches
  /// one rank alone, its owner.
  PhaseGradients(const PhaseSpec& phase, const Networks& networks, Communicator& comm,
                 const ReducerOptions& options, bool sharded);

  /// Named NETWORK.PARAMETER, in name order.
  const NamedTensors& parameters() const { return parameters_; }
  const NamedTensors& leaves() const { return leaves_; }
  /// Each parameter's rank; empty unless sharded.
  const std::vector<int>& owners() const { return owners_; }

  /// Once a local micro-batch; the last call is collective.
  void backward(const at::Tensor& loss) { reducer_.backward(loss); }
  /// Collective. One gradient a parameter, undefined where no rank had one, and empty where
  /// another rank owns it.
  std::vector<at::Tensor> finish();

 private:
  NamedTensors collect(const PhaseSpec& phase, const Networks& networks);
  std::vector<at::Tensor> sources_of(size_t leaf) const;
  ReducerOptions deal_leaves(ReducerOptions options, int ranks);

  int rank_;
  NamedTensors parameters_;
  std::vector<int> leaf_owners_;
  std::vector<int> owners_;
  std::vector<DerivedWeight*> derived_;  // One a leaf; null for a parameter.
  std::map<const c10::TensorImpl*, size_t> positions_;
  NamedTensors leaves_;
  Reducer reducer_;
};

/// A few patterns that cover `names`, with `*` where only a number varies.
std::vector<std::string> summarize_names(const std::vector<std::string>& names);

}  // namespace lockstep
