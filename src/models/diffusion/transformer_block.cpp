#include "models/diffusion/transformer_block.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>

#include "core/tensor/gradient_buffer.h"
#include "core/tensor/parallel.h"
#include "kernels/kernel_choice.h"
#include "kernels/products.h"
#include "kernels/transformer_operators.h"

namespace lockstep::diffusion {
namespace {

using enum TransformerBlock::Layer;

// The fused attention keeps its weights, whose size is quadratic in the tokens. ATen's does not.
constexpr int64_t kMostFusedTokens = 512;

at::Tensor composed_block(const TransformerBlock& block, const at::Tensor& tokens,
                          const at::Tensor& condition) {
  const auto& layers = block.layers;
  const auto parts = layers[kModulation](condition).chunk(6, 1);
  const auto qkv = layers[kQkv](modulated_norm(tokens, parts[0], parts[1]))
                       .unflatten(2, {3, block.heads, -1})
                       .permute({2, 0, 3, 1, 4})
                       .unbind();
  const at::Tensor mixed = at::scaled_dot_product_attention(qkv[0], qkv[1], qkv[2]);
  const at::Tensor middle =
      add_gated(tokens, parts[2], layers[kProjection](mixed.transpose(1, 2).flatten(2)));
  const at::Tensor hidden =
      tanh_gelu(layers[kExpansion](modulated_norm(middle, parts[3], parts[4])));
  return add_gated(middle, parts[5], layers[kContraction](hidden));
}

/// One call's activations on the CPU. Each has one row for each token or sample.
class BlockPass {
 public:
  BlockPass(TransformerBlock block, const at::Tensor& tokens, const at::Tensor& condition)
      : block_(std::move(block)),
        loops_(cpu_kernels(tokens).transformer),
        samples_(tokens.size(0)),
        tokens_(tokens.size(1)),
        width_(tokens.size(2)),
        condition_(condition.contiguous()) {
    attention_.input = tokens.contiguous().view({-1, width_});
  }

  /// Lists the activations that `backward` reads, besides the arguments.
  std::array<at::Tensor*, 11> activations() {
    return {&modulation_, &attention_.normed, &qkv_,       &weights_,
            &mixed_,      &attention_.result, &mlp_.input, &mlp_.normed,
            &hidden_,     &gelu_derivatives_, &mlp_.result};
  }

  /// Unless `keep`, it leaves out what only `backward` needs.
  at::Tensor forward(bool keep) {
    modulation_ = apply(kModulation, condition_);
    modulate(attention_);
    qkv_ = apply(kQkv, attention_.normed);
    attend();
    attention_.result = apply(kProjection, mixed_);
    mlp_.input = rows_like(mixed_, width_);
    add_residual(attention_, mlp_.input);

    modulate(mlp_);
    const Affine& expansion = block_.layers[kExpansion];
    hidden_ = rows_like(mixed_, expansion.weight.size(0));
    if (keep) gelu_derivatives_ = at::empty_like(hidden_);
    const auto activate = [&](int64_t begin, int64_t end) {
      loops_.gelu(as_matrix(hidden_, begin, end),
                  keep ? as_matrix(gelu_derivatives_, begin, end) : kernels::Matrix{});
    };
    sum_products(hidden_, {{{mlp_.normed}, expansion.weight.t()}}, tokens_,
                 {.bias = expansion.bias, .then = activate});
    mlp_.result = apply(kContraction, hidden_);
    at::Tensor output = at::empty({samples_, tokens_, width_}, mixed_.options());
    add_residual(mlp_, output.view({-1, width_}));
    return output;
  }

  /// Returns the gradients of the tokens and the condition, and fills those of `gradients` whose
  /// weight is defined.
  std::pair<at::Tensor, at::Tensor> backward(const at::Tensor& given,
                                             const std::array<Affine, kLayers>& gradients) {
    const auto through = [&](TransformerBlock::Layer layer, const at::Tensor& input,
                             const at::Tensor& to_output, const at::Tensor& derivatives = {}) {
      const auto& [to_weight, to_bias] = gradients[layer];
      if (to_weight.defined()) weight_gradients(to_weight, to_bias, to_output, {{input}}, 1);
      return input_gradient(layer, to_output, derivatives);
    };
    const at::Tensor to_output = given.contiguous().view({-1, width_});
    to_modulation_ = at::empty_like(modulation_);

    at::Tensor to_middle =
        through(kContraction, hidden_, add_residual_backward(mlp_, to_output), gelu_derivatives_);
    to_middle = through(kExpansion, mlp_.normed, to_middle);
    modulate_backward(mlp_, to_middle, to_output);

    at::Tensor to_input =
        through(kProjection, mixed_, add_residual_backward(attention_, to_middle));
    to_input = through(kQkv, attention_.normed, attend_backward(to_input));
    modulate_backward(attention_, to_input, to_middle);
    return {to_input.view(given.sizes()), through(kModulation, condition_, to_modulation_)};
  }

 private:
  /// The activations of one residual branch, which is the attention or the MLP.
  struct Branch {
    int64_t first_part;  ///< Its place among the six parts of the modulation.
    at::Tensor input;
    at::Tensor normed;
    at::Tensor result;
  };
  enum Part : uint8_t { kShift, kScale, kGate };

  static at::Tensor rows_like(const at::Tensor& other, int64_t columns) {
    return at::empty({other.size(0), columns}, other.options());
  }

  at::Tensor apply(TransformerBlock::Layer index, const at::Tensor& input) const {
    const Affine& layer = block_.layers[index];
    at::Tensor output = rows_like(input, layer.weight.size(0));
    sum_products(output, {{{input}, layer.weight.t()}}, 1, {.bias = layer.bias});
    return output;
  }

  /// With `derivatives`, it goes on through the GELU that made the layer's input.
  at::Tensor input_gradient(TransformerBlock::Layer index, const at::Tensor& to_output,
                            const at::Tensor& derivatives) const {
    const at::Tensor& weight = block_.layers[index].weight;
    at::Tensor result = rows_like(to_output, weight.size(1));
    const auto through_gelu = [&](int64_t begin, int64_t end) {
      if (!derivatives.defined()) return;
      loops_.gelu_backward(as_matrix(result, begin, end), as_matrix(derivatives, begin, end));
    };
    sum_products(result, {{{to_output}, weight}}, 1, {.then = through_gelu});
    return result;
  }

  void for_each_sample(const std::function<void(int64_t)>& work) const {
    parallel_ranges(samples_, 1, [&](int64_t begin, int64_t end) {
      for (int64_t sample = begin; sample < end; ++sample) work(sample);
    });
  }
  kernels::Matrix tokens_of(const at::Tensor& rows, int64_t sample) const {
    return as_matrix(rows, sample * tokens_, (sample + 1) * tokens_);
  }
  static void* element(const at::Tensor& rows, int64_t row, int64_t column) {
    return static_cast<char*>(rows.data_ptr()) +
           (row * rows.stride(0) + column) * rows.element_size();
  }
  void* part_of(const at::Tensor& rows, const Branch& branch, Part part, int64_t sample) const {
    return element(rows, sample, (branch.first_part + part) * width_);
  }
  kernels::Modulation norm_of(const Branch& branch, int64_t sample) const {
    return {tokens_of(branch.input, sample), part_of(modulation_, branch, kShift, sample),
            part_of(modulation_, branch, kScale, sample), kLayerNormEpsilon};
  }

  void modulate(Branch& branch) const {
    branch.normed = rows_like(branch.input, width_);
    for_each_sample([&](int64_t sample) {
      loops_.modulate(norm_of(branch, sample), tokens_of(branch.normed, sample));
    });
  }

  /// Turns the gradient of `normed` into that of `input`, which also gets `to_output`.
  void modulate_backward(const Branch& branch, const at::Tensor& gradient,
                         const at::Tensor& to_output) const {
    for_each_sample([&](int64_t sample) {
      loops_.modulate_backward(norm_of(branch, sample), tokens_of(gradient, sample),
                               tokens_of(to_output, sample),
                               part_of(to_modulation_, branch, kShift, sample),
                               part_of(to_modulation_, branch, kScale, sample));
    });
  }

  void add_residual(const Branch& branch, const at::Tensor& output) const {
    for_each_sample([&](int64_t sample) {
      loops_.add_gated(tokens_of(branch.input, sample), part_of(modulation_, branch, kGate, sample),
                       tokens_of(branch.result, sample), tokens_of(output, sample));
    });
  }

  at::Tensor add_residual_backward(const Branch& branch, const at::Tensor& to_output) const {
    at::Tensor to_result = rows_like(to_output, width_);
    for_each_sample([&](int64_t sample) {
      loops_.add_gated_backward(tokens_of(to_output, sample),
                                part_of(modulation_, branch, kGate, sample),
                                tokens_of(branch.result, sample), tokens_of(to_result, sample),
                                part_of(to_modulation_, branch, kGate, sample));
    });
    return to_result;
  }

  /// Head `index`, counted over all samples, in the `third`-th `width_` columns of `rows`.
  kernels::Matrix head_of(const at::Tensor& rows, int64_t index, int64_t third = 0) const {
    const int64_t columns = width_ / block_.heads;
    const int64_t left = third * width_ + index % block_.heads * columns;
    return {element(rows, index / block_.heads * tokens_, left), tokens_, columns, rows.stride(0)};
  }

  void for_each_head(const std::function<void(const kernels::Attention&, int64_t)>& work) const {
    parallel_ranges(samples_ * block_.heads, 1, [&](int64_t begin, int64_t end) {
      const at::Tensor scratch =
          at::empty({kernels::attention_scratch(tokens_, width_ / block_.heads)}, qkv_.options());
      for (int64_t i = begin; i < end; ++i) {
        work({head_of(qkv_, i, 0), head_of(qkv_, i, 1), head_of(qkv_, i, 2),
              element(weights_, i, 0), scratch.data_ptr()},
             i);
      }
    });
  }

  void attend() {
    weights_ =
        at::empty({samples_ * block_.heads, kernels::attention_weights(tokens_)}, qkv_.options());
    mixed_ = rows_like(qkv_, width_);
    for_each_head([&](const auto& job, int64_t i) { loops_.attend(job, head_of(mixed_, i)); });
  }

  at::Tensor attend_backward(const at::Tensor& to_mixed) const {
    at::Tensor to_qkv = at::empty_like(qkv_);
    for_each_head([&](const auto& job, int64_t i) {
      loops_.attend_backward(job, head_of(to_mixed, i), head_of(to_qkv, i, 0),
                             head_of(to_qkv, i, 1), head_of(to_qkv, i, 2));
    });
    return to_qkv;
  }

  TransformerBlock block_;
  const kernels::TransformerKernels& loops_;
  int64_t samples_;
  int64_t tokens_;
  int64_t width_;
  at::Tensor condition_;

  at::Tensor modulation_;
  Branch attention_{0};
  at::Tensor qkv_;
  at::Tensor weights_;  // The attention weights, with one row for each head.
  at::Tensor mixed_;
  Branch mlp_{3};
  at::Tensor hidden_;  // The MLP's hidden layer, after the GELU.
  at::Tensor gelu_derivatives_;
  at::Tensor to_modulation_;
};

/// Its `inputs` are the tokens, the condition, and each layer's weight and bias.
struct BlockFunction : torch::autograd::Function<BlockFunction> {
  static constexpr size_t weight_index(size_t layer) { return 2 + 2 * layer; }

  static BlockPass pass_of(at::TensorList inputs, int64_t heads) {
    TransformerBlock block{.heads = heads};
    for (size_t i = 0; i < kLayers; ++i) {
      block.layers[i] = {inputs[weight_index(i)], inputs[weight_index(i) + 1]};
    }
    return {std::move(block), inputs[0], inputs[1]};
  }

  static at::Tensor forward(torch::autograd::AutogradContext* context, at::TensorList inputs,
                            int64_t heads) {
    BlockPass pass = pass_of(inputs, heads);
    at::Tensor output = pass.forward(/*keep=*/true);
    std::vector<at::Tensor> saved = inputs.vec();
    for (const at::Tensor* activation : pass.activations()) saved.push_back(*activation);
    context->save_for_backward(std::move(saved));
    context->saved_data["heads"] = heads;
    return output;
  }

  static std::vector<at::Tensor> backward(torch::autograd::AutogradContext* context,
                                          const std::vector<at::Tensor>& given) {
    TORCH_CHECK(!c10::GradMode::is_enabled(),
                "a transformer block has no second derivative on the CPU");
    const std::vector<at::Tensor> saved = context->get_saved_variables();
    BlockPass pass = pass_of(saved, context->saved_data["heads"].toInt());
    for (size_t i = weight_index(kLayers); at::Tensor* activation : pass.activations()) {
      *activation = saved[i++];
    }
    std::vector<at::Tensor> results(weight_index(kLayers) + 1);
    std::array<Affine, kLayers> gradients;
    for (size_t layer = 0; layer < kLayers; ++layer) {
      const size_t i = weight_index(layer);
      if (!context->needs_input_grad(i) && !context->needs_input_grad(i + 1)) continue;
      gradients[layer].weight = results[i] = gradient_buffer(saved[i]);
      gradients[layer].bias = results[i + 1] = gradient_buffer(saved[i + 1]);
    }
    std::tie(results[0], results[1]) = pass.backward(given[0], gradients);
    return results;
  }
};

}  // namespace

at::Tensor Affine::operator()(const at::Tensor& x) const {
  return at::linear(x, weight, bias);
}

at::Tensor TransformerBlock::operator()(const at::Tensor& tokens,
                                        const at::Tensor& condition) const {
  if (backend_for(tokens) != Backend::kCpu || tokens.size(1) > kMostFusedTokens) {
    return composed_block(*this, tokens, condition);
  }
  TORCH_CHECK(condition.size(0) == tokens.size(0) && tokens.size(2) % heads == 0 &&
                  layers[kModulation].weight.size(0) == 6 * tokens.size(2) &&
                  layers[kQkv].weight.size(0) == 3 * tokens.size(2),
              "a transformer block does not fit tokens of shape ", tokens.sizes());
  std::vector<at::Tensor> inputs = {tokens, condition};
  for (const Affine& layer : layers) inputs.insert(inputs.end(), {layer.weight, layer.bias});
  if (c10::GradMode::is_enabled() && std::ranges::any_of(inputs, &at::Tensor::requires_grad)) {
    return BlockFunction::apply(at::TensorList(inputs), heads);
  }
  return BlockPass(*this, tokens, condition).forward(/*keep=*/false);
}

}  // namespace lockstep::diffusion
