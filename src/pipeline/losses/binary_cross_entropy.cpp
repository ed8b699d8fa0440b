// Sigmoid cross-entropy, for labels of which several may hold at once.

#include <ATen/ATen.h>

#include "pipeline/injectors/common.h"
#include "pipeline/items.h"
#include "pipeline/losses/operands.h"

namespace lockstep {
namespace {

class BinaryCrossEntropyLoss final : public Loss {
 public:
  void declare(Options& options) override {
    options.add("logits", logits_, "The key of the scores, before any sigmoid: [B, ...].")
        .required();
    options.add("labels", labels_, "The key of the labels, from 0 to 1, shaped like `logits`.")
        .required();
    options
        .add("pos_weight", positive_weights_,
             "The weight of a label of 1: one value, or one for each class of [B, classes, ...].")
        .at_least(0);
    options.add("ignore_label", ignored_, "A label that does not count.");
  }
  void validate() override {
    if (ignored_ == 0 || ignored_ == 1)
      fail_option("ignore_label", "must be neither 0 nor 1, but is {}", ignored_);
  }
  std::vector<std::string> inputs(int64_t /*step*/) const override { return {logits_, labels_}; }

  std::vector<std::string> counted_inputs(int64_t /*step*/) const override { return {labels_}; }
  std::vector<Count> counts(const State& state, const Context& /*context*/) const override {
    return {Count::sum_of(counted(state, state.tensor_preferring_host(labels_)).sum())};
  }

  Terms compute(const State& state, const Context& context) const override {
    const Operand heads(state, logits_);
    heads.require_dims(1, "[B, ...]");
    const at::Tensor& labels = state.tensor(labels_);
    for (const at::Tensor& logits : heads.tensors) {
      if (logits.sizes() == labels.sizes()) continue;
      fail_shape(labels_, labels,
                 fmt::format("{}, as '{}' is; a field of the type \"classes\" gives [B, classes], "
                             "and the injector `squeeze` drops a dimension",
                             format_shape(logits.sizes()), logits_));
    }
    const at::Tensor& known = state.tensor_preferring_host(labels_);
    const at::Tensor counts_here = counted(state, known);
    refuse_samples(context, known.clamp(0, 1).ne(known).logical_and(counts_here),
                   state.data_key(labels_), [&](const std::string& item) {
                     return fmt::format(
                         "'{}' holds a label outside 0 to 1, for {}; if that means no label, set "
                         "'ignore_label'",
                         labels_, item);
                   });
    const Count count = Count::sum_of(counts_here.sum());
    const at::Tensor left_out = to_device_of(counts_here, labels).logical_not();
    return {{heads.sum([&](size_t i) {
               const at::Tensor each = at::binary_cross_entropy_with_logits(
                   heads[i].masked_fill(left_out, 0),
                   labels.to(heads[i].scalar_type()).masked_fill(left_out, 0), {},
                   positive_weights(heads[i]), at::Reduction::None);
               return count.divide(each.masked_fill(left_out, 0).sum());
             }),
             count}};
  }

 private:
  // Says of each label whether it counts. A narrow integer would wrap `ignored_` into its range.
  at::Tensor counted(const State& state, const at::Tensor& labels) const {
    const at::Tensor wide = labels.is_floating_point() ? labels : labels.to(at::kLong);
    return state.padding(labels_).fill(wide.ne(ignored_), false);
  }

  std::optional<at::Tensor> positive_weights(const at::Tensor& logits) const {
    if (positive_weights_.empty()) return std::nullopt;
    at::Tensor weights = on_device(positive_weights_, logits.device()).to(logits.dtype());
    if (weights.numel() == 1) return weights;
    if (logits.dim() < 2 || logits.size(1) != weights.numel()) {
      fail_shape(logits_, logits,
                 fmt::format("[B, {}, ...], a class for each 'pos_weight'", weights.numel()));
    }
    return along_dim(weights.unsqueeze(0), logits, 1);
  }

  std::string logits_;
  std::string labels_;
  std::vector<double> positive_weights_;
  int64_t ignored_ = -100;
};

}  // namespace

void add_binary_cross_entropy_loss(Registry<Loss>& all) {
  all.add<BinaryCrossEntropyLoss>("binary_cross_entropy",
                                  "Sigmoid cross-entropy, for any number of classes a sample.");
}

}  // namespace lockstep
