// Softmax cross-entropy, and the checks of its labels.

#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "pipeline/items.h"
#include "pipeline/losses/operands.h"
#include "pipeline/losses/score_classes.h"

namespace lockstep {
namespace {

class CrossEntropyLoss final : public Loss {
 public:
  void declare(Options& options) override {
    options.add("logits", keys_.logits, "The key of the scores: [B, classes, ...].").required();
    options
        .add("labels", keys_.labels,
             "The key of the classes (int64 [B, ...]), or of probabilities shaped like `logits`.")
        .required();
    options.add("label_smoothing", smoothing_, "The share of each label spread over all classes.")
        .at_least(0)
        .at_most(1);
    options.add("ignore_label", keys_.ignored, "A label that counts in neither loss nor accuracy.");
    options.add("accuracy", accuracy_, "The name under which the accuracy is logged.")
        .on_resume(OnResume::kFree);
  }
  std::vector<std::string> inputs(int64_t /*step*/) const override {
    return {keys_.logits, keys_.labels};
  }
  std::optional<ClassLabels> class_labels() const override { return keys_; }

  std::vector<std::string> counted_inputs(int64_t /*step*/) const override {
    return {keys_.labels};
  }
  std::vector<Count> counts(const State& state, const Context& /*context*/) const override {
    const at::Tensor& labels = state.tensor(keys_.labels);
    const Padding padding = state.padding(keys_.labels);
    if (labels.is_floating_point() && labels.dim() > 1)
      return {padding.count(labels.narrow(1, 0, 1))};
    if (labels.scalar_type() != at::kLong) return {Count()};  // `compute` says what is wrong.
    return {count_labels(unpadded(state.tensor_preferring_host(keys_.labels), padding))};
  }

  Terms compute(const State& state, const Context& context) const override {
    const Operand heads(state, keys_.logits);
    heads.require_dims(2, "[B, classes, ...]");
    const at::Tensor& given = state.tensor(keys_.labels);
    const Padding padding = state.padding(keys_.labels);
    int64_t classes = INT64_MAX;
    for (const at::Tensor& logits : heads.tensors) {
      check_shape(logits, given);
      classes = std::min(classes, logits.size(1));
    }
    if (given.is_floating_point()) return {on_probabilities(heads, given, padding, context)};

    at::Tensor labels = unpadded(given, padding);
    const at::Tensor countable =
        given.is_cpu() || !state.tensor_preferring_host(keys_.labels).is_cpu()
            ? labels
            : unpadded(state.tensor_preferring_host(keys_.labels), padding);
    if (countable.is_cpu()) {
      check_on_host(countable, classes, state, context);
    } else {
      labels = checked_on_device(labels, classes, context);
    }
    return {on_classes(heads, labels, count_labels(countable), context)};
  }

 private:
  at::Tensor unpadded(const at::Tensor& labels, const Padding& padding) const {
    return padding.fill(labels, keys_.ignored).contiguous();
  }

  Count count_labels(const at::Tensor& labels) const {
    if (!labels.is_cpu()) return Count::sum_of(labels.ne(keys_.ignored).sum());
    return Count::of(labels.numel() - std::ranges::count(host_values(labels), keys_.ignored));
  }

  Term on_classes(const Operand& heads, const at::Tensor& labels, const Count& count,
                  const Context& context) const {
    if (heads.tensors.size() == 1 && smoothing_ == 0 && suits_score_classes(heads[0], labels)) {
      const ClassScores scores = score_classes(heads[0], labels, keys_.ignored);
      context.report(accuracy_, {scores.accuracy, count});
      return {scores.loss, count};
    }
    const at::Tensor correct = heads[0].argmax(1).eq(labels).bitwise_and_(labels.ne(keys_.ignored));
    context.report(accuracy_, {count.divide(correct.sum()), count});
    // On a GPU, ATen's sum over scores of more than two dimensions has no deterministic form.
    const bool as_rows = !heads[0].is_cpu() && at::globalContext().deterministicAlgorithms();
    return {heads.sum([&](size_t i) {
              const at::Tensor scores = as_rows ? heads[i].movedim(1, -1).flatten(0, -2) : heads[i];
              return count.divide(
                  at::cross_entropy_loss(scores, as_rows ? labels.flatten() : labels, {},
                                         at::Reduction::Sum, keys_.ignored, smoothing_));
            }),
            count};
  }

  Term on_probabilities(const Operand& heads, const at::Tensor& given, const Padding& padding,
                        const Context& context) const {
    const at::Tensor probabilities = padding.fill(given);
    const at::Tensor correct = heads[0].argmax(1, true).eq(probabilities.argmax(1, true));
    const Count count = padding.count(correct);
    context.report(accuracy_, {count.divide(padding.fill(correct).sum()), count});
    return {heads.sum([&](size_t i) {
              const at::Tensor each =
                  at::cross_entropy_loss(heads[i], probabilities.to(heads[i].scalar_type()), {},
                                         at::Reduction::None, keys_.ignored, smoothing_);
              return count.divide(padding.fill(each.unsqueeze(1)).sum());
            }),
            count};
  }

  void check_shape(const at::Tensor& logits, const at::Tensor& labels) const {
    std::vector<int64_t> shape = logits.sizes().vec();
    shape.erase(shape.begin() + 1);
    if (labels.is_floating_point() && labels.sizes() == logits.sizes()) {
      if (keys_.ignored < 0) return;
      fail_input("'ignore_label' needs classes, but '{}' holds probabilities; remove it",
                 keys_.labels);
    }
    if (labels.scalar_type() != at::kLong || labels.sizes() != at::IntArrayRef(shape)) {
      fail_input("for logits {}, '{}' must be int64 {} or probabilities of their shape, but is {}",
                 format_shape(logits.sizes()), keys_.labels, format_shape(shape),
                 Value(labels).describe());
    }
  }

  void check_on_host(const at::Tensor& labels, int64_t classes, const State& state,
                     const Context& context) const {
    const auto values = host_values(labels);
    const auto bad = std::ranges::find_if(values, [&](int64_t label) {
      return label != keys_.ignored && (label < 0 || label >= classes);
    });
    if (bad == values.end()) return;
    const int64_t sample = (bad - values.begin()) * context.samples / labels.numel();
    keys_.check(*bad, classes, item_of_sample(context, state.data_key(keys_.labels), sample));
  }

  // A GPU's kernel would abort on a wrong label, with no word of the item. So such a label is
  // ignored for now, and ends the run when the metrics are next read, before anything is saved.
  at::Tensor checked_on_device(const at::Tensor& labels, int64_t classes,
                               const Context& context) const {
    const at::Tensor outside = labels.lt(0).bitwise_or_(labels.ge(classes));
    context.refuse_if(
        outside.bitwise_and(labels.ne(keys_.ignored)).any(),
        fmt::format("'{}' holds a label outside the classes 0 to {} that '{}' scores, for one of "
                    "{}; give the network more classes, or set 'ignore_label'",
                    keys_.labels, classes - 1, keys_.logits, fmt::join(context.items, ", ")));
    return labels.masked_fill(outside, keys_.ignored);
  }

  ClassLabels keys_;
  double smoothing_ = 0;
  std::string accuracy_ = "accuracy";
};

}  // namespace

void add_cross_entropy_loss(Registry<Loss>& all) {
  all.add<CrossEntropyLoss>("cross_entropy", "Softmax cross-entropy. It also logs the accuracy.");
}

}  // namespace lockstep
