#include "nn/recompute.h"

#include <ATen/Context.h>
#include <ATen/ThreadLocalState.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <algorithm>
#include <unordered_set>

#include "core/error.h"
#include "core/tensor/map_tensors.h"
#include "core/tensor/torch_version.h"

namespace lockstep {
namespace {

using torch::autograd::SavedVariable;
using torch::autograd::variable_list;

struct RecomputedCall {
  Network* network = nullptr;
  bool training = false;
};
// This is per thread, like autograd's grad mode, so that layers need not pass it to `segment`.
thread_local RecomputedCall recomputed_call;

// Saves what a call reads beside its arguments and weights: the random state and the buffers.
class ReplayState {
 public:
  ReplayState(const RecomputedCall& call, at::Device device)
      : generator_(at::globalContext().defaultGenerator(device)) {
    const std::scoped_lock lock(generator_.mutex());
    random_state_ = generator_.get_state();
    if (!call.training) return;
    for (const auto& [name, buffer] : call.network->buffers()) {
      // The alias has its own version counter, so graphs that saved the buffer stay valid.
      buffers_.push_back(buffer.variable_data());
      values_.push_back(buffers_.back().clone());
    }
  }

  void restore() {
    for (size_t i = 0; i < buffers_.size(); ++i) buffers_[i].copy_(values_[i]);
    const std::scoped_lock lock(generator_.mutex());
    generator_.set_state(random_state_);
  }

 private:
  at::Generator generator_;
  at::Tensor random_state_;
  std::vector<at::Tensor> buffers_;
  std::vector<at::Tensor> values_;
};

bool needs_gradient(const at::Tensor& tensor) {
  return tensor.defined() && tensor.requires_grad();
}

at::Tensor as_new_leaf(const at::Tensor& tensor) {
  return needs_gradient(tensor) ? tensor.detach().requires_grad_() : tensor;
}

// The leaves that `outputs` depend on, but for `known`. Every node must be from `first_node` on.
variable_list other_leaves(const variable_list& outputs, const variable_list& known,
                           uint64_t first_node) {
  std::unordered_set<torch::autograd::Node*> seen;
  std::vector<torch::autograd::Node*> stack;
  const auto visit = [&](const torch::autograd::Edge& edge) {
    if (edge.function && seen.insert(edge.function.get()).second)
      stack.push_back(edge.function.get());
  };
  const torch::autograd::edge_list roots = torch::autograd::collect_next_edges(outputs);
  std::ranges::for_each(roots, visit);
  variable_list leaves;
  while (!stack.empty()) {
    torch::autograd::Node* node = stack.back();
    stack.pop_back();
    if (const auto* end = dynamic_cast<torch::autograd::AccumulateGrad*>(node)) {
      if (std::ranges::none_of(known, [&](const auto& t) { return t.is_same(end->variable); }))
        leaves.push_back(end->variable);
    } else if (node->sequence_nr() < first_node) {
      fail("a recomputed segment uses a result of {} that is not among its arguments",
           node->name());
    }
    std::ranges::for_each(node->next_edges(), visit);
  }
  return leaves;
}

// Its edges lead to the arguments and then to the weights, so the reducer sees which are in use.
struct RecomputeBackward final : torch::autograd::Node {
  RecomputeBackward(const RecomputedCall& its_call, at::Device its_device)
      : call(its_call), device(its_device), before(its_call, its_device) {}

  variable_list apply(variable_list&& gradients) override {
    if (c10::GradMode::is_enabled()) {
      fail_input(
          "a recomputed network has no second derivative, which a gradient penalty needs; turn its "
          "`recompute` off");
    }
    variable_list sources;
    const Values given = map_tensors(arguments, [&](const at::Tensor& /*empty*/) {
      return sources.emplace_back(as_new_leaf(saved.at(sources.size()).unpack()));
    });
    sources.insert(sources.end(), weights.begin(), weights.end());

    ReplayState now(call, device);
    const auto restore_now = c10::make_scope_exit([&] { now.restore(); });
    before.restore();
    call.network->set_training(call.training);
    variable_list outputs;
    {
      const at::ThreadLocalStateGuard forward_thread_state(thread_state);
      outputs = Value(body(given)).tensors();
    }
    std::erase_if(outputs, std::not_fn(needs_gradient));
    if (outputs.size() != gradients.size()) fail("a segment gave other results when it ran again");
    return differentiate(outputs, gradients, sources);
  }

  static variable_list differentiate(const variable_list& outputs, const variable_list& gradients,
                                     const variable_list& sources) {
    variable_list roots;
    variable_list seeds;
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (!gradients[i].defined()) continue;
      roots.push_back(outputs[i]);
      seeds.push_back(gradients[i]);
    }
    variable_list results(sources.size());
    if (roots.empty()) return results;
    variable_list wanted;
    std::ranges::copy_if(sources, std::back_inserter(wanted), needs_gradient);
    variable_list found = torch::autograd::grad(roots, wanted, seeds, /*retain_graph=*/false,
                                                /*create_graph=*/false, /*allow_unused=*/true);
    for (size_t i = 0, next = 0; i < sources.size(); ++i) {
      if (needs_gradient(sources[i])) results[i] = std::move(found[next++]);
    }
    return results;
  }

  void release_variables() override {
    for (SavedVariable& argument : saved) argument.reset_data();
  }
  std::string name() const override { return "RecomputeBackward"; }

  RecomputedCall call;
  at::Device device;
  ReplayState before;
  at::ThreadLocalState thread_state;
  std::function<Values(const Values&)> body;
  Values arguments;  // The arguments' tensors are left out here, and kept in `saved`.
  std::vector<SavedVariable> saved;
  variable_list weights;
};

}  // namespace

Recomputation::Recomputation(Network& network, bool training) {
  recomputed_call = {&network, training};
}

Recomputation::~Recomputation() {
  recomputed_call = {};
}

bool Recomputation::is_active() {
  return recomputed_call.network != nullptr;
}

Values segment(const std::function<Values(const Values&)>& body, const Values& arguments) {
  if (recomputed_call.network == nullptr || !c10::GradMode::is_enabled()) return body(arguments);
  variable_list sources = Value(arguments).tensors();
  const auto first_defined = std::ranges::find_if(sources, &at::Tensor::defined);
  if (first_defined == sources.end()) return body(arguments);

  const RecomputedCall call = std::exchange(recomputed_call, {});
  const auto leave = c10::make_scope_exit([&] { recomputed_call = call; });
  const auto node = make_autograd_node<RecomputeBackward>(call, first_defined->device());
  for (const at::Tensor& source : sources) node->saved.emplace_back(source, /*is_output=*/false);
  // The first run builds a graph too: it shows which weights are used, and then goes.
  const Values given = map_tensors(arguments, as_new_leaf);
  const Values results = body(given);
  node->weights =
      other_leaves(Value(results).tensors(), Value(given).tensors(), node->sequence_nr());
  node->body = body;
  node->arguments = map_tensors(arguments, [](const at::Tensor&) { return at::Tensor(); });
  sources.insert(sources.end(), node->weights.begin(), node->weights.end());
  node->set_next_edges(torch::autograd::collect_next_edges(sources));
  return map_tensors(results, [&](const at::Tensor& result) {
    if (!needs_gradient(result)) return result;
    at::Tensor output = result.variable_data();
    torch::autograd::set_history(output, node);
    return output;
  });
}

}  // namespace lockstep
