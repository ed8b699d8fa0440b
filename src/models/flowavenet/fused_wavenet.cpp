#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>

#include <numbers>
#include <optional>

#include "core/tensor/gradient_buffer.h"
#include "kernels/kernel_choice.h"
#include "kernels/three_taps.h"
#include "models/flowavenet/wavenet.h"

namespace lockstep::flowavenet {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

constexpr double kResidualScale = 1 / std::numbers::sqrt2;

at::Tensor time_major(const at::Tensor& x) {
  return x.transpose(1, 2).contiguous().view({-1, x.size(1)});
}

at::Tensor channel_major(const at::Tensor& rows, int64_t length) {
  return rows.view({-1, length, rows.size(1)}).transpose(1, 2).contiguous();
}

/// One call's weights and activations. Every activation has one row for each time step.
class WaveNetPass {
 public:
  WaveNetPass(const WaveNetShape& shape, int64_t length, const at::Tensor& merged,
              const at::Tensor& condition)
      : shape_(shape),
        length_(length),
        weights_(merged, shape),
        condition_(condition.view({-1, shape.conditions})),
        states_(shape.layers),
        gates_(shape.layers) {}

  /// Lists the activations that `backward` reads.
  std::vector<at::Tensor*> activations() {
    std::vector<at::Tensor*> all{&input_, &skips_, &hidden_};
    for (at::Tensor& state : states_) all.push_back(&state);
    for (at::Tensor& gates : gates_) all.push_back(&gates);
    return all;
  }

  /// Unless `keep`, each layer's activations are freed once they have been used.
  at::Tensor forward(const at::Tensor& input, bool keep) {
    input_ = input;
    states_[0] = rows_of(shape_.width);
    front().forward(states_[0], input, {}, {.bias = weights_.front.bias, .relu = true});
    std::vector<ProductTerm> skips;
    for (int64_t n = 0; n < shape_.layers; ++n) {
      skips.push_back({{layer_forward(n)}, weights_.layers[n].skip.t()});
      if (!keep) states_[n] = gates_[n] = at::Tensor();
    }
    skips_ = product(skips, {.bias = weights_.skip_bias, .relu = true});
    hidden_ = product({{{skips_}, weights_.hidden.weight.t()}},
                      {.bias = weights_.hidden.bias, .relu = true});
    return product({{{hidden_}, weights_.output.weight.t()}}, {.bias = weights_.output.bias});
  }

  /// Returns the input's gradient, and fills `to_merged` unless that is undefined.
  at::Tensor backward(const at::Tensor& to_output, const at::Tensor& to_merged) {
    if (to_merged.defined()) gradients_.emplace(to_merged, shape_);
    const at::Tensor to_hidden =
        product({{{to_output}, weights_.output.weight}}, {.mask = hidden_});
    if (gradients_) write_gradients(gradients_->output, to_output, hidden_);
    const at::Tensor to_skips = product({{{to_hidden}, weights_.hidden.weight}}, {.mask = skips_});
    if (gradients_) write_gradients(gradients_->hidden, to_hidden, skips_);

    to_gates_ = rows_of(shape_.layers * 2 * shape_.width);
    at::Tensor to_state;
    for (int64_t n = shape_.layers - 1; n >= 0; --n) {
      to_state = layer_backward(n, to_skips, to_state);
    }
    if (gradients_) write_gradients(gradients_->condition, to_gates_, condition_);
    at::Tensor to_input = rows_of(shape_.inputs);
    const auto to_front = gradients_ ? gradients_->front : WaveNetWeights::Linear{};
    front().backward(to_state, input_, {to_input, to_front.weight, to_front.bias});
    return to_input;
  }

  /// Returns the condition's gradient after `backward`, added in place to `so_far` if defined.
  at::Tensor condition_gradient(const at::Tensor& so_far) const {
    const at::Tensor sum = so_far.defined() ? so_far.contiguous().view(condition_.sizes())
                                            : rows_of(shape_.conditions);
    sum_products(sum, {{{to_gates_}, weights_.condition.weight}}, length_,
                 {.addend = so_far.defined() ? sum : at::Tensor()});
    return sum;
  }

 private:
  ThreeTaps front() const { return {weights_.front.weight, 1, length_}; }
  ThreeTaps dilated(int64_t n) const {
    return {weights_.layers[n].gates, int64_t{1} << n, length_};
  }

  at::Tensor rows_of(int64_t columns) const {
    return at::empty({condition_.size(0), columns}, condition_.options());
  }

  at::Tensor product(const std::vector<ProductTerm>& terms,
                     const ProductEpilogue& epilogue = {}) const {
    at::Tensor output = rows_of(terms[0].weight.size(1));
    sum_products(output, terms, length_, epilogue);
    return output;
  }

  void write_gradients(const WaveNetWeights::Linear& layer, const at::Tensor& gradient,
                       const at::Tensor& input) const {
    weight_gradients(layer.weight, layer.bias, gradient, {{input}}, length_);
  }

  /// Returns the gated activation.
  at::Tensor layer_forward(int64_t n) {
    const WaveNetWeights::Layer& layer = weights_.layers[n];
    const int64_t both = 2 * shape_.width;
    at::Tensor gated = rows_of(shape_.width);
    gates_[n] = rows_of(both);
    const at::Tensor condition_weight = weights_.condition.weight.narrow(0, n * both, both).t();
    const ProductTerm conditioning{{condition_}, condition_weight};
    const auto activate = [&](int64_t begin, int64_t end) {
      cpu_kernels(gated).gate(as_matrix(gates_[n], begin, end), as_matrix(gated, begin, end));
    };
    dilated(n).forward(
        gates_[n], states_[n], {conditioning},
        {.bias = weights_.condition.bias.narrow(0, n * both, both), .then = activate});
    if (n + 1 < shape_.layers) {
      states_[n + 1] =
          product({{{gated}, layer.residual.weight.t()}},
                  {.bias = layer.residual.bias, .addend = states_[n], .scale = kResidualScale});
    }
    return gated;
  }

  /// `to_next` and the result are a state's gradient before its scaling, or the first state's
  /// before its ReLU. The last layer has no `to_next`.
  at::Tensor layer_backward(int64_t n, const at::Tensor& to_skips, const at::Tensor& to_next) {
    const WaveNetWeights::Layer& layer = weights_.layers[n];
    const at::Tensor to_gates = to_gates_.narrow(1, n * 2 * shape_.width, 2 * shape_.width);
    const at::Tensor gated = rows_of(shape_.width);  // It holds its gradient until `through_gate`.
    std::vector<ProductTerm> terms{{{to_skips}, layer.skip}};
    if (to_next.defined()) terms.push_back({{to_next}, layer.residual.weight});
    const auto through_gate = [&](int64_t begin, int64_t end) {
      cpu_kernels(gated).gate_backward(as_matrix(gates_[n], begin, end),
                                       as_matrix(gated, begin, end),
                                       as_matrix(to_gates, begin, end));
    };
    sum_products(gated, terms, length_, {.then = through_gate});
    if (gradients_) {
      const WaveNetWeights::Layer& gradient = gradients_->layers[n];
      write_gradients({gradient.skip, n == 0 ? gradients_->skip_bias : at::Tensor()}, to_skips,
                      gated);
      if (to_next.defined()) write_gradients(gradient.residual, to_next, gated);
    }
    at::Tensor to_state = rows_of(shape_.width);
    dilated(n).backward(to_gates, states_[n],
                        {to_state, gradients_ ? gradients_->layers[n].gates : at::Tensor()},
                        {.addend = to_next,
                         .scale = n == 0 ? 1 : kResidualScale,
                         .mask = n == 0 ? states_[0] : at::Tensor()});
    return to_state;
  }

  WaveNetShape shape_;
  int64_t length_;
  WaveNetWeights weights_;
  at::Tensor condition_;

  at::Tensor input_;
  std::vector<at::Tensor> states_;  // Each layer's input.
  std::vector<at::Tensor> gates_;   // Each layer's tanh and sigmoid.
  at::Tensor skips_;                // The skips' sum, after its ReLU.
  at::Tensor hidden_;

  std::optional<WaveNetWeights> gradients_;
  at::Tensor to_gates_;  // All layers side by side, so that the condition needs one product.
};

struct WaveNetFunction : torch::autograd::Function<WaveNetFunction> {
  static variable_list forward(AutogradContext* context, const at::Tensor& input,
                               const at::Tensor& condition, const at::Tensor& merged,
                               const WaveNetShape& shape) {
    WaveNetPass pass(shape, input.size(2), merged, condition);
    const at::Tensor output = pass.forward(time_major(input), /*keep=*/true);
    variable_list saved{condition, merged};
    for (const at::Tensor* activation : pass.activations()) saved.push_back(*activation);
    context->save_for_backward(std::move(saved));
    context->saved_data["sizes"] = std::vector<int64_t>{
        shape.inputs, shape.outputs, shape.conditions, shape.width, shape.layers, input.size(2)};
    context->set_materialize_grads(false);
    if (!condition.requires_grad()) context->mark_non_differentiable({condition});
    return {channel_major(output, input.size(2)), condition};
  }

  static variable_list backward(AutogradContext* context, const variable_list& given) {
    TORCH_CHECK(!c10::GradMode::is_enabled(), "flowavenet has no second derivative on the CPU");
    if (!given[0].defined()) return {{}, given[1], {}, {}};
    const variable_list saved = context->get_saved_variables();
    const at::Tensor& condition = saved[0];
    const at::Tensor& merged = saved[1];
    const std::vector<int64_t> sizes = context->saved_data["sizes"].toIntVector();
    const int64_t length = sizes[5];
    WaveNetPass pass({sizes[0], sizes[1], sizes[2], sizes[3], sizes[4]}, length, merged, condition);
    for (size_t i = 2; at::Tensor* activation : pass.activations()) *activation = saved[i++];

    variable_list gradients(4);
    if (context->needs_input_grad(2)) gradients[2] = gradient_buffer(merged);
    gradients[0] = channel_major(pass.backward(time_major(given[0]), gradients[2]), length);
    if (context->needs_input_grad(1)) {
      gradients[1] = pass.condition_gradient(given[1]).view(condition.sizes());
    }
    return gradients;
  }
};

}  // namespace

at::Tensor fused_wavenet(const at::Tensor& input, at::Tensor& condition, const at::Tensor& merged,
                         const WaveNetShape& shape) {
  if (c10::GradMode::is_enabled() &&
      (input.requires_grad() || condition.requires_grad() || merged.requires_grad())) {
    const variable_list outputs = WaveNetFunction::apply(input, condition, merged, shape);
    condition = outputs[1];
    return outputs[0];
  }
  WaveNetPass pass(shape, input.size(2), merged, condition);
  return channel_major(pass.forward(time_major(input), /*keep=*/false), input.size(2));
}

}  // namespace lockstep::flowavenet
