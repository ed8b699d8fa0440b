#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "core/tensor/torch_version.h"
#include "core/tensor/value.h"

namespace lockstep {

// Note [nested backward passes]. A Python `autograd.Function` may run a backward pass of its own,
// as a reentrant checkpoint does, and so reach leaves that no walk of the graph shows. A pass
// through one is therefore deferred: gradients collect in `.grad`, as in PyTorch, and are handed
// over at its end. That changes no bit. A function that has been seen to nest no pass defers none
// again.

/// The leaves whose gradients are wanted, and what earlier passes have shown of their graphs.
struct WantedLeaves {
  /// The leaves must be distinct.
  explicit WantedLeaves(NamedTensors leaves);

  NamedTensors tensors;
  std::unordered_map<const c10::TensorImpl*, int> numbers;
  std::set<std::string> plain_functions;  ///< See Note [nested backward passes].
};

/// One backward pass that hands gradients over as they are finished, and leaves none in `.grad`.
class BackwardPass {
 public:
  using Take = std::function<void(int leaf, const at::Tensor& gradient)>;

  /// Walks the graph of `loss`, which may be undefined or need no gradient. It throws an
  /// `InputError` for a Python parameter in the graph that is not wanted. `wanted` must outlive it.
  BackwardPass(at::Tensor loss, WantedLeaves& wanted);

  /// The wanted leaves that may get a gradient.
  const std::vector<int>& reached() const { return reached_; }

  /// Whether the graph has leaves that need a gradient and are not wanted.
  bool reaches_others() const { return !other_leaves_.empty(); }

  /// Differentiates `scale * loss`. `take` may be called on autograd's thread for the device.
  void run(double scale, const Take& take);

 private:
  void walk_graph();
  void run_eagerly(const at::Tensor& seed, const Take& take);
  void run_deferred(const at::Tensor& seed, const Take& take);

  at::Tensor loss_;
  WantedLeaves& wanted_;
  std::vector<int> reached_;
  std::vector<AutogradNodePtr> accumulators_;  // One for each leaf in `reached_`.
  size_t in_graph_ = 0;                        // This many of the first are in the graph.
  Values other_leaves_;
  std::set<std::string> python_functions_;
  bool deferred_ = false;
};

}  // namespace lockstep
