#pragma once

#include <vector>

#include "optim/optimizer.h"

namespace lockstep {

/// An optimiser's arrays, in flat buffers beside the parameters. Each parameter that this rank
/// holds takes whole rows of them, in order, and what it leaves of its last row is zero.
class FlatState {
 public:
  static constexpr int64_t kRow = 64;

  /// `holds` says which parameters' state this rank holds, and is empty if it holds all.
  FlatState(const OptimizerType& type, const NamedTensors& parameters,
            const std::vector<bool>& holds);

  size_t size() const { return names_.size(); }
  /// Each array has a tensor for each parameter, or is empty if the rule does not keep it.
  const RuleState<std::vector<at::Tensor>>& arrays() const { return arrays_; }
  /// The kept arrays' buffers, each [rows, kRow]. The weights have none: their networks own them.
  const RuleState<at::Tensor>& buffers() const { return buffers_; }
  /// Parameter i has the rows from `first_row(i)` to `first_row(i + 1)`.
  int64_t first_row(size_t index) const { return first_rows_[index]; }
  /// Each parameter's number of updates, in float32 as torch.optim keeps them. Every rank
  /// has them all.
  const at::Tensor& counts() const { return counts_; }

  NamedTensors named() const;

 private:
  RuleState<std::string> array_names_;
  std::vector<std::string> names_;
  std::vector<int64_t> first_rows_ = {0};
  RuleState<at::Tensor> buffers_;
  RuleState<std::vector<at::Tensor>> arrays_;
  at::Tensor counts_;
};

}  // namespace lockstep
