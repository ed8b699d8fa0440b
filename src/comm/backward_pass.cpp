#include "comm/backward_pass.h"

#include <ATen/ops/full_like.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <algorithm>
#include <mutex>
#include <utility>

#include "core/error.h"
#include "core/tensor/python.h"

namespace lockstep {
namespace {

using torch::autograd::AccumulateGrad;
using torch::autograd::variable_list;

// This hook sees a leaf's gradient before its AccumulateGrad node does, and may take it. A
// post-hook would come too late to spare the copy that the node makes of a gradient that it cannot
// keep.
class GradientHook : public torch::autograd::FunctionPreHook {
 public:
  using Pass = std::function<at::Tensor(const at::Tensor&)>;
  explicit GradientHook(Pass pass) : pass_(std::move(pass)) {}

  variable_list operator()(const variable_list& gradients) override {
    return {pass_(gradients[0])};
  }

 private:
  Pass pass_;
};

bool is_python_function(const torch::autograd::Node& node) {
  // The class lives in libtorch_python, which is not linked.
  return std::string_view(typeid(node).name()).ends_with("PyNodeE");
}

void differentiate(const at::Tensor& loss, const at::Tensor& seed, const variable_list& only) {
  try {
    torch::autograd::backward({loss}, {seed}, false, false, only);
  } catch (const std::exception&) {
    python::rethrow_from_backward();
    throw;
  }
}

}  // namespace

WantedLeaves::WantedLeaves(NamedTensors leaves) : tensors(std::move(leaves)) {
  for (int leaf = 0; leaf < std::ssize(tensors); ++leaf) {
    const auto [other, is_new] = numbers.emplace(tensors[leaf].tensor.unsafeGetTensorImpl(), leaf);
    if (!is_new)
      fail("'{}' and '{}' are the same tensor", tensors[other->second].name, tensors[leaf].name);
  }
}

BackwardPass::BackwardPass(at::Tensor loss, WantedLeaves& wanted)
    : loss_(std::move(loss)), wanted_(wanted) {
  if (!loss_.defined() || !loss_.requires_grad()) return;
  if (loss_.numel() != 1) fail("a loss must have one element, not {}", Value(loss_).describe());
  // In half precision the scale itself would be rounded.
  if (loss_.element_size() < 4) loss_ = loss_.to(at::kFloat);

  walk_graph();
  in_graph_ = reached_.size();
  if (!other_leaves_.empty() && python::is_connected())
    python::call("refuse_stray_parameters", other_leaves_);
  deferred_ = deferred_ || !std::ranges::includes(wanted_.plain_functions, python_functions_);
  if (!deferred_) return;
  const std::set<int> in_graph(reached_.begin(), reached_.end());
  for (int leaf = 0; leaf < std::ssize(wanted_.tensors); ++leaf) {
    const at::Tensor& tensor = wanted_.tensors[leaf].tensor;
    if (in_graph.contains(leaf) || !tensor.requires_grad()) continue;
    reached_.push_back(leaf);
    accumulators_.push_back(torch::autograd::impl::grad_accumulator(tensor));
  }
}

void BackwardPass::walk_graph() {
  const bool has_python = python::is_connected();
  const auto root = torch::autograd::impl::gradient_edge(loss_).function;
  ska::flat_hash_set<const torch::autograd::Node*> seen;
  std::vector<const AutogradNodePtr*> stack = {&root};
  while (!stack.empty()) {
    const auto& node = *stack.back();
    stack.pop_back();
    for (const auto& edge : node->next_edges()) {
      if (edge.function && seen.insert(edge.function.get()).second) stack.push_back(&edge.function);
    }
    if (has_python && is_python_function(*node)) python_functions_.insert(node->name());
    const auto* end =
        node->num_outputs() == 0 ? dynamic_cast<AccumulateGrad*>(node.get()) : nullptr;
    if (end == nullptr) continue;
    if (const auto found = wanted_.numbers.find(end->variable.unsafeGetTensorImpl());
        found != wanted_.numbers.end()) {
      reached_.push_back(found->second);
      accumulators_.push_back(node);
      // Such a hook expects to find the gradient in `.grad`.
      if (torch::autograd::impl::post_acc_grad_hooks(end->variable)) deferred_ = true;
    } else {
      other_leaves_.emplace_back(end->variable);
    }
  }
}

void BackwardPass::run(double scale, const Take& take) {
  if (reached_.empty()) return;
  const at::Tensor seed = at::full_like(loss_, scale);
  deferred_ ? run_deferred(seed, take) : run_eagerly(seed, take);
}

void BackwardPass::run_eagerly(const at::Tensor& seed, const Take& take) {
  variable_list only;
  for (size_t i = 0; i < reached_.size(); ++i) {
    accumulators_[i]->add_pre_hook(
        std::make_unique<GradientHook>([&take, leaf = reached_[i]](const at::Tensor& gradient) {
          take(leaf, gradient);
          return at::Tensor();
        }));
    if (!other_leaves_.empty()) only.push_back(wanted_.tensors[reached_[i]].tensor);
  }
  const auto unhook = c10::make_scope_exit([&] {
    for (const auto& accumulator : accumulators_) accumulator->pre_hooks().pop_back();
  });
  differentiate(loss_, seed, only);
  if (!python::is_connected()) return;
  for (const auto& [name, tensor] : wanted_.tensors) {
    if (!tensor.grad().defined()) continue;
    fail_input(
        "'{}' got a gradient from a backward pass of the code's own, which would be lost; return "
        "that loss instead",
        name);
  }
}

void BackwardPass::run_deferred(const at::Tensor& seed, const Take& take) {
  std::vector<int> arrivals;
  std::mutex mutex;
  for (size_t i = 0; i < reached_.size(); ++i) {
    accumulators_[i]->add_pre_hook(
        std::make_unique<GradientHook>([&, i](const at::Tensor& gradient) {
          const std::scoped_lock lock(mutex);
          arrivals.push_back(static_cast<int>(i));
          return gradient;
        }));
  }
  const auto clean_up = c10::make_scope_exit([&] {
    for (const auto& accumulator : accumulators_) accumulator->pre_hooks().pop_back();
    for (const int leaf : reached_) wanted_.tensors[leaf].tensor.mutable_grad().reset();
  });
  differentiate(loss_, seed, {});

  bool nested = false;
  std::vector<bool> taken(reached_.size());
  for (const int i : arrivals) {
    nested = nested || taken[i] || std::cmp_greater_equal(i, in_graph_);
    if (taken[i]) continue;
    taken[i] = true;
    take(reached_[i], std::exchange(wanted_.tensors[reached_[i]].tensor.mutable_grad(), {}));
  }
  for (const std::string& name : python_functions_) {
    // A checkpoint that held no trained weight this time may hold one the next time.
    if (!nested && name.find("Checkpoint") == std::string::npos)
      wanted_.plain_functions.insert(name);
  }
}

}  // namespace lockstep
