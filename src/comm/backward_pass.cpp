#include "comm/backward_pass.h"

#include <ATen/ops/full_like.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include "core/error.h"
#include "core/tensor/value.h"

namespace lockstep {
namespace {

using torch::autograd::AccumulateGrad;
using torch::autograd::variable_list;

// This hook takes a leaf's gradient before its AccumulateGrad node does. A post-hook would come too
// late to spare the copy that the node makes of a gradient that it cannot keep.
class TakeGradient : public torch::autograd::FunctionPreHook {
 public:
  using Take = std::function<void(int, const at::Tensor&)>;
  TakeGradient(const Take& take, int leaf) : take_(take), leaf_(leaf) {}

  variable_list operator()(const variable_list& gradients) override {
    take_(leaf_, gradients[0]);
    return {at::Tensor()};
  }

 private:
  const Take& take_;
  int leaf_;
};

}  // namespace

BackwardPass::BackwardPass(at::Tensor loss, const LeafNumbers& wanted) : loss_(std::move(loss)) {
  if (!loss_.defined() || !loss_.requires_grad()) return;
  if (loss_.numel() != 1) fail("a loss must have one element, not {}", Value(loss_).describe());
  // In half precision the scale itself would be rounded.
  if (loss_.element_size() < 4) loss_ = loss_.to(at::kFloat);

  const auto root = torch::autograd::impl::gradient_edge(loss_).function;
  ska::flat_hash_set<const torch::autograd::Node*> seen;
  std::vector<const AutogradNodePtr*> stack = {&root};
  while (!stack.empty()) {
    const auto& node = *stack.back();
    stack.pop_back();
    for (const auto& edge : node->next_edges()) {
      if (edge.function && seen.insert(edge.function.get()).second) stack.push_back(&edge.function);
    }
    const auto* end =
        node->num_outputs() == 0 ? dynamic_cast<AccumulateGrad*>(node.get()) : nullptr;
    if (end == nullptr) continue;
    if (const auto found = wanted.find(end->variable.unsafeGetTensorImpl());
        found != wanted.end()) {
      reached_.push_back(found->second);
      accumulators_.push_back(node);
    } else {
      has_other_leaves_ = true;
    }
  }
}

void BackwardPass::run(double scale, const std::function<void(int, const at::Tensor&)>& take) {
  if (reached_.empty()) return;
  variable_list only;
  for (size_t i = 0; i < reached_.size(); ++i) {
    accumulators_[i]->add_pre_hook(std::make_unique<TakeGradient>(take, reached_[i]));
    if (has_other_leaves_) only.push_back(static_cast<AccumulateGrad&>(*accumulators_[i]).variable);
  }
  const auto unhook = c10::make_scope_exit([&] {
    for (const auto& accumulator : accumulators_) accumulator->pre_hooks().pop_back();
  });
  torch::autograd::backward({loss_}, {at::full_like(loss_, scale)}, false, false, only);
}

}  // namespace lockstep
