#include "pipeline/losses/score_classes.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>
#include <cmath>
#include <span>

namespace lockstep {
namespace {

constexpr int64_t kMostScoredClasses = 32;

struct ScoreClasses : torch::autograd::Function<ScoreClasses> {
  using Tensors = torch::autograd::variable_list;

  static Tensors forward(torch::autograd::AutogradContext* context, const at::Tensor& logits,
                         const at::Tensor& labels, int64_t ignored) {
    const int64_t classes = logits.size(1);
    const std::span targets(labels.const_data_ptr<int64_t>(), labels.numel());
    const int64_t count =
        std::max<int64_t>(std::ssize(targets) - std::ranges::count(targets, ignored), 1);
    const at::Tensor gradient = at::empty_like(logits);  // The gradient of the summed loss.
    const auto* row = logits.const_data_ptr<float>();
    auto* gradient_row = gradient.data_ptr<float>();
    double loss = 0;
    double correct = 0;
    for (const int64_t label : targets) {
      if (label == ignored) {
        std::fill_n(gradient_row, classes, 0.0F);
      } else {
        const int64_t best = std::max_element(row, row + classes) - row;
        float total = 0;
        for (int64_t c = 0; c < classes; ++c)
          total += gradient_row[c] = std::exp(row[c] - row[best]);
        const float inverse = 1 / total;
        for (int64_t c = 0; c < classes; ++c) gradient_row[c] *= inverse;
        gradient_row[label] -= 1;
        loss += std::log(total) - (row[label] - row[best]);
        correct += best == label ? 1 : 0;
      }
      row += classes;
      gradient_row += classes;
    }
    const auto mean = [&](double sum) {
      return at::scalar_tensor(sum / static_cast<double>(count), at::kFloat);
    };
    const at::Tensor accuracy = mean(correct);
    context->mark_non_differentiable({accuracy});
    context->set_materialize_grads(false);
    context->save_for_backward({logits, labels, gradient});
    context->saved_data["count"] = count;
    context->saved_data["ignored"] = ignored;
    return {mean(loss), accuracy};
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& gradients) {
    if (!gradients[0].defined()) return Tensors(3);
    const Tensors saved = context->get_saved_variables();
    at::Tensor gradient = saved[2];
    if (c10::GradMode::is_enabled()) {  // This keeps the values, and allows a second derivative.
      const at::Tensor counted = saved[1].ne(context->saved_data["ignored"].toInt()).unsqueeze(1);
      const at::Tensor probabilities = saved[0].softmax(1) * counted;
      gradient = gradient + (probabilities - probabilities.detach());
    }
    return {gradient * (gradients[0] / context->saved_data["count"].toInt()), {}, {}};
  }
};

}  // namespace

bool suits_score_classes(const at::Tensor& logits, const at::Tensor& labels) {
  return logits.is_cpu() && logits.dim() == 2 && logits.scalar_type() == at::kFloat &&
         logits.size(1) <= kMostScoredClasses && labels.scalar_type() == at::kLong;
}

ClassScores score_classes(const at::Tensor& logits, const at::Tensor& labels, int64_t ignored) {
  const auto results = ScoreClasses::apply(logits.contiguous(), labels.contiguous(), ignored);
  return {results[0], results[1]};
}

}  // namespace lockstep
