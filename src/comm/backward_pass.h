#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <unordered_map>
#include <vector>

#include "core/tensor/torch_version.h"

namespace lockstep {

/// Maps each leaf tensor whose gradient is wanted to its index.
using LeafNumbers = std::unordered_map<const c10::TensorImpl*, int>;

/// One backward pass that hands gradients over as they are finished, and stores none in `.grad`.
class BackwardPass {
 public:
  /// Walks the graph of `loss`, which may be undefined or need no gradient.
  BackwardPass(at::Tensor loss, const LeafNumbers& wanted);

  /// The wanted leaves that the graph reaches. Some may still get no gradient.
  const std::vector<int>& reached() const { return reached_; }

  /// Differentiates `scale * loss`. `take` is called on autograd's thread for the leaves' device.
  void run(double scale, const std::function<void(int leaf, const at::Tensor& gradient)>& take);

 private:
  at::Tensor loss_;
  std::vector<int> reached_;
  std::vector<AutogradNodePtr> accumulators_;
  bool has_other_leaves_ = false;
};

}  // namespace lockstep
