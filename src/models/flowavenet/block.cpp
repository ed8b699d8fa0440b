#include "models/flowavenet/block.h"

#include <ATen/ATen.h>

#include "kernels/flow_operators.h"
#include "nn/recompute.h"

namespace lockstep::flowavenet {
namespace {

constexpr int64_t kPriorLayers = 2;

}  // namespace

at::Tensor squeeze_time(const at::Tensor& x) {
  return x.unflatten(2, {-1, 2}).transpose(2, 3).contiguous().flatten(1, 2);
}

at::Tensor unsqueeze_time(const at::Tensor& x) {
  return x.unflatten(1, {-1, 2}).transpose(2, 3).flatten(2, 3);
}

Flow::Flow(const Scope& scope, const Config& config, int64_t channels, int64_t half,
           const at::Tensor& condition_order)
    : act_norm_(scope / "actnorm", channels),
      coupling_(scope / "coupling.net",
                {.inputs = channels / 2,
                 .outputs = config.affine ? channels : channels / 2,
                 .conditions = condition_order.numel(),
                 .width = config.width,
                 .layers = config.layers},
                condition_order),
      affine_(config.affine),
      half_(half) {}

void Flow::forward(Encoding& state) const {
  const at::Tensor x = act_norm_.forward(state.x);
  const auto halves = x.chunk(2, 1);
  state.log_determinants.push_back(act_norm_.log_determinant() *
                                   (state.x.size(0) * state.x.size(2)));
  const auto coupling = [this](const Values& given) -> Values {
    at::Tensor condition = given[1].tensor();
    const at::Tensor result = coupling_.forward(given[0].tensor(), condition);
    return {result, condition};
  };
  const Values results = segment(coupling, {halves[0], state.condition[half_]});
  const at::Tensor& output = results[0].tensor();
  state.condition[half_] = results[1].tensor();
  if (!affine_) {
    state.x = at::cat({halves[1] + output, halves[0]}, 1);
    return;
  }
  std::tie(state.x, state.log_determinants.emplace_back()) = couple(x, output);
}

at::Tensor Flow::inverse(const at::Tensor& y, Condition& condition) const {
  const auto halves = y.chunk(2, 1);
  const at::Tensor output = coupling_.forward(halves[1], condition[half_]);
  if (!affine_) return act_norm_.inverse(at::cat({halves[1], halves[0] - output}, 1));
  const auto log_scale_and_shift = output.chunk(2, 1);
  const at::Tensor changed = halves[0] * log_scale_and_shift[0].exp() + log_scale_and_shift[1];
  return act_norm_.inverse(at::cat({halves[1], changed}, 1));
}

Block::Block(const Scope& scope, const Config& config, int64_t index, int64_t channels)
    : first_half_((index + 1) * config.flows % 2) {
  const auto order = [&](int64_t halves) {
    return squeezed_order(config.mel_bands, index + 1, halves, scope.options().device());
  };
  const at::Tensor half_order = order(1);
  for (int64_t flow = 0; flow < config.flows; ++flow) {
    const int64_t swaps = index * config.flows + flow;
    flows_.emplace_back(scope / "flows" / flow, config, channels, swaps % 2, half_order);
  }
  if (config.splits_after(index)) {
    const WaveNetShape shape{.inputs = channels / 2,
                             .outputs = channels,
                             .conditions = 2 * half_order.numel(),
                             .width = config.width,
                             .layers = kPriorLayers};
    prior_.emplace(scope / "prior", shape, order(2));
  }
}

void Block::forward(Encoding& state) const {
  state.x = squeeze_time(state.x);
  for (const Flow& flow : flows_) flow.forward(state);
  if (splits()) split(state);
}

void Block::initialize(std::vector<Encoding>& states, const SumOverMicroBatches& sum,
                       const std::vector<std::string>& loaded) const {
  for (Encoding& state : states) state.x = squeeze_time(state.x);
  for (const Flow& flow : flows_) {
    std::vector<at::Tensor> inputs;
    for (const Encoding& state : states) inputs.push_back(state.x);
    flow.act_norm().initialize(inputs, sum, loaded);
    for (Encoding& state : states) flow.forward(state);
  }
  if (!splits()) return;
  for (Encoding& state : states) split(state);
}

at::Tensor Block::inverse(at::Tensor y, std::vector<at::Tensor>& noise,
                          Condition& condition) const {
  if (splits()) {
    const auto mean_and_log_deviation = prior(y, condition);
    y = at::cat({y, mean_and_log_deviation[0] + mean_and_log_deviation[1].exp() * noise.back()}, 1);
    noise.pop_back();
  }
  for (auto flow = flows_.rbegin(); flow != flows_.rend(); ++flow) y = flow->inverse(y, condition);
  return unsqueeze_time(y);
}

int64_t Block::reach() const {
  int64_t steps = splits() ? prior_->shape().reach() : 0;
  for (const Flow& flow : flows_) steps += flow.reach();
  return steps;
}

void Block::split(Encoding& state) const {
  const auto halves = state.x.chunk(2, 1);
  const auto mean_and_log_deviation = prior(halves[0], state.condition);
  const at::Tensor log_precision = -mean_and_log_deviation[1];
  state.x = halves[0];
  state.noise.push_back((halves[1] - mean_and_log_deviation[0]) * log_precision.exp());
  state.log_precisions.push_back(log_precision.sum());
}

std::vector<at::Tensor> Block::prior(const at::Tensor& kept, const Condition& condition) const {
  const auto half = [&](int64_t i) { return condition[i].view({kept.size(0), kept.size(2), -1}); };
  at::Tensor whole = at::cat({half(first_half_), half(1 - first_half_)}, 2);
  return prior_->forward(kept, whole).chunk(2, 1);
}

}  // namespace lockstep::flowavenet
