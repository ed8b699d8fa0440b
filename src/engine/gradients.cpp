#include "engine/gradients.h"

#include <ATen/record_function.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <numeric>

#include "nn/batched_weight.h"

namespace lockstep {

PhaseGradients::PhaseGradients(const PhaseSpec& phase, const Networks& networks, Communicator& comm,
                               const ReducerOptions& options, bool sharded)
    : rank_(comm.rank()),
      leaves_(list_leaves(phase, networks)),
      reducer_(comm, leaves_, sharded ? assign_owners(options, comm.size()) : options) {}

NamedTensors PhaseGradients::list_leaves(const PhaseSpec& phase, const Networks& networks) {
  NamedTensors leaves;
  for (const std::string& name : phase.trains) {
    const ManagedNetwork& network = networks.at(name);
    std::map<const c10::TensorImpl*, DerivedWeight*> derived_from;
    for (DerivedWeight* weight : network.network().derived_weights()) {
      for (const at::Tensor& source : weight->sources)
        derived_from[source.unsafeGetTensorImpl()] = weight;
    }
    // Leaves follow the parameters' order, which is the reducer's first guess at the order of use.
    std::set<const DerivedWeight*> listed;
    for (const auto& [key, tensor] : network.trainable()) {
      parameters_.push_back({name + '.' + key, tensor});
      DerivedWeight* weight = derived_from[tensor.unsafeGetTensorImpl()];
      if (weight != nullptr && !listed.insert(weight).second) continue;
      leaves.push_back(weight != nullptr ? NamedTensor{name + '.' + weight->name, weight->value}
                                         : parameters_.back());
      derived_.push_back(weight);
    }
  }
  if (parameters_.empty()) fail_input("{}: every parameter that it trains is frozen", phase.where);
  std::ranges::sort(parameters_, {}, &NamedTensor::name);
  for (size_t i = 0; i < parameters_.size(); ++i)
    positions_[parameters_[i].tensor.unsafeGetTensorImpl()] = i;
  return leaves;
}

std::vector<at::Tensor> PhaseGradients::sources_of(size_t leaf) const {
  return derived_[leaf] != nullptr ? derived_[leaf]->sources : std::vector{leaves_[leaf].tensor};
}

// Leaves are never split, since a derived weight's backward needs all of its gradient. The largest
// goes first, and each goes to the rank that has least so far.
ReducerOptions PhaseGradients::assign_owners(ReducerOptions options, int ranks) {
  std::vector<size_t> order(leaves_.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(),
                           [&](size_t leaf) { return leaves_[leaf].tensor.numel(); });
  std::vector<int64_t> loads(ranks);
  leaf_owners_.resize(leaves_.size());
  owners_.resize(parameters_.size());
  for (const size_t leaf : order) {
    const auto rank = static_cast<int>(std::ranges::min_element(loads) - loads.begin());
    loads[rank] += leaves_[leaf].tensor.numel();
    leaf_owners_[leaf] = rank;
    for (const at::Tensor& source : sources_of(leaf)) {
      const auto position = positions_.find(source.unsafeGetTensorImpl());
      if (position != positions_.end()) owners_[position->second] = rank;
    }
  }
  options.owners = leaf_owners_;
  return options;
}

std::vector<at::Tensor> PhaseGradients::finish() {
  const std::vector<at::Tensor> reduced = [&] {
    RECORD_USER_SCOPE("wait for the all-reduce");
    return reducer_.finish();
  }();
  const c10::NoGradGuard no_grad;
  std::vector<at::Tensor> gradients(parameters_.size());
  const auto hand_out = [&](const std::vector<at::Tensor>& sources,
                            const std::vector<at::Tensor>& values) {
    for (size_t i = 0; i < sources.size(); ++i) {
      const auto position = positions_.find(sources[i].unsafeGetTensorImpl());
      if (position != positions_.end()) gradients[position->second] = values[i];
    }
  };
  std::vector<DerivedWeight*> derived;
  std::vector<at::Tensor> to_derived;
  for (size_t leaf = 0; leaf < reduced.size(); ++leaf) {
    if (!reduced[leaf].defined()) continue;
    if (!leaf_owners_.empty() && leaf_owners_[leaf] != rank_) {
      const std::vector<at::Tensor> sources = sources_of(leaf);
      hand_out(sources, std::vector(sources.size(), reduced[leaf].new_empty({0})));
    } else if (derived_[leaf] != nullptr) {
      derived.push_back(derived_[leaf]);
      to_derived.push_back(reduced[leaf]);
    } else {
      hand_out(sources_of(leaf), {reduced[leaf]});
    }
  }
  const auto to_sources = backward_in_batches(derived, to_derived);
  for (size_t i = 0; i < derived.size(); ++i) hand_out(derived[i]->sources, to_sources[i]);
  return gradients;
}

}  // namespace lockstep
