// The loss of connectionist temporal classification, and the checks of its labels.

#include <ATen/ATen.h>

#include "pipeline/injectors/common.h"
#include "pipeline/items.h"
#include "pipeline/losses/ctc_paths.h"
#include "pipeline/losses/operands.h"
#include "pipeline/true_lengths.h"
#include "signal/constant_tensor.h"

namespace lockstep {
namespace {

class CtcLoss final : public Loss {
 public:
  void declare(Options& options) override {
    options.add("logits", logits_, "The key of each frame's scores, or their log-probabilities.")
        .required();
    options.add("labels", labels_, "The key of the ids, int64 [B, L]. Negative ids are padding.")
        .required();
    layout_.declare(options);
    options.add("label_lengths", label_lengths_.key,
                "The key of each sample's number of ids; by default LABELS_length, or where their "
                "padding starts.");
    options.add("blank", blank_, "The id of the blank.").at_least(0);
    options
        .add("reduction", reduction_,
             "The mean over the samples of each one's loss over its length, as in PyTorch; the "
             "total over the samples; or the total over the ids.")
        .one_of({"mean", "per_sample", "per_label"});
    options
        .add("too_long", too_long_,
             "What labels do that need more frames than there are. With skip their loss is 0, and "
             "their share is logged as `too_long`.")
        .one_of({"error", "skip"});
  }
  std::vector<std::string> inputs(int64_t /*step*/) const override {
    return label_lengths_.added_to(layout_.added_to({logits_, labels_}));
  }

  std::vector<std::string> counted_inputs(int64_t /*step*/) const override {
    return label_lengths_.added_to({labels_});
  }
  std::vector<Count> counts(const State& state, const Context& /*context*/) const override {
    return {count_of(read_labels(state).lengths)};
  }

  Terms compute(const State& state, const Context& context) const override {
    const at::Tensor scores = at_least_float32(layout_.scores(state, logits_));
    const at::Tensor frames = layout_.frames(state, logits_);
    const Labels labels = read_labels(state);
    if (labels.ids.size(0) != scores.size(0))
      fail_shape(labels_, labels.ids, fmt::format("[{}, L], as '{}' is", scores.size(0), logits_));
    const int64_t classes = scores.size(2);
    if (blank_ >= classes)
      fail_input("'blank' is {}, but '{}' scores only {} classes", blank_, logits_, classes);
    check_ids(labels, classes, state, context);
    check_room(labels, frames, state, context);

    const auto moved = [&](const at::Tensor& x) { return to_device_of(x, scores); };
    const CtcBatch batch{Padding(1, frames, scores.size(1)).fill(scores).log_softmax(2),
                         moved(frames), moved(labels.ids.clamp(0, classes - 1)),
                         moved(labels.lengths), blank_};
    at::Tensor losses = scores.is_cpu() ? ctc_on_host(batch) : ctc_without_waiting(batch);
    if (reduction_ == "mean") losses = losses / batch.lengths.clamp_min(1);
    const Count count = count_of(labels.lengths);
    return {{count.divide(losses.sum()), count}};
  }

 private:
  // All three are on the CPU if the host knows the labels and their lengths.
  struct Labels {
    at::Tensor ids;  // The padding holds the blank.
    at::Tensor lengths;
    at::Tensor is_true;
  };

  static at::Tensor ctc_on_host(const CtcBatch& batch) {
    const at::Tensor frames = batch.frames.contiguous();
    const at::Tensor lengths = batch.lengths.contiguous();
    const auto list = [](const at::Tensor& x) {
      return at::IntArrayRef(x.const_data_ptr<int64_t>(), x.numel());
    };
    return at::ctc_loss(batch.log_probabilities.transpose(0, 1), batch.labels, list(frames),
                        list(lengths), batch.blank, at::Reduction::None, /*zero_infinity=*/true);
  }

  // An empty text has a loss too, so it counts as one id.
  Count count_of(const at::Tensor& lengths) const {
    return reduction_ == "per_label" ? Count::sum_of(lengths.clamp_min(1))
                                     : Count::of(lengths.size(0));
  }

  Labels read_labels(const State& state) const {
    at::Tensor ids = state.tensor_preferring_host(labels_);
    if (ids.dim() != 2 || (ids.scalar_type() != at::kLong && ids.scalar_type() != at::kInt))
      fail_shape(labels_, ids, "int64 [B, L]; the injector `characters` makes that of text");
    at::Tensor stated = label_lengths_.along(state, labels_, 1);
    if (!stated.is_cpu()) ids = state.tensor(labels_);
    stated = to_device_of(stated, ids).unsqueeze(1);
    const at::Tensor positions = at::arange(ids.size(1), stated.options());
    const at::Tensor lengths = positions.lt(stated).logical_and(ids.ge(0)).sum(1);
    const at::Tensor is_true = positions.lt(lengths.unsqueeze(1));
    return {ids.to(at::kLong).masked_fill(is_true.logical_not(), blank_), lengths, is_true};
  }

  void check_ids(const Labels& labels, int64_t classes, const State& state,
                 const Context& context) const {
    const at::Tensor& ids = labels.ids;
    const at::Tensor wrong = ids.lt(0).logical_or(ids.ge(classes)).logical_or(ids.eq(blank_));
    refuse_samples(context, wrong.logical_and(labels.is_true), state.data_key(labels_),
                   [&](const std::string& item) {
                     return fmt::format(
                         "'{}' holds the blank ({}) or an id outside the classes 0 to {} that '{}' "
                         "scores, for {}; see 'label_lengths', 'blank' and 'class_dim'",
                         labels_, blank_, classes - 1, logits_, item);
                   });
  }

  void check_room(const Labels& labels, const at::Tensor& frames, const State& state,
                  const Context& context) const {
    const at::Tensor repeats = labels.ids.slice(1, 1)
                                   .eq(labels.ids.slice(1, 0, -1))
                                   .logical_and(labels.is_true.slice(1, 1));
    const at::Tensor needed = labels.lengths + repeats.sum(1);
    const at::Tensor lacking = frames.is_cpu() ? needed.gt(to_device_of(frames, needed))
                                               : to_device_of(needed, frames).gt(frames);
    if (too_long_ == "skip") {
      context.report("too_long", {lacking.to(at::kDouble).mean(), Count::of(lacking.size(0))});
      return;
    }
    refuse_samples(context, lacking, state.data_key(labels_), [&](const std::string& item) {
      return fmt::format(
          "'{}' needs more frames than '{}' has, for {}: one for each id, and one between equal "
          "neighbours. Give the network a smaller stride, exclude the item, or set too_long = "
          "\"skip\"",
          labels_, logits_, item);
    });
  }

  std::string logits_;
  std::string labels_;
  FrameScores layout_;
  TrueLengths label_lengths_;
  int64_t blank_ = 0;
  std::string reduction_ = "mean";
  std::string too_long_ = "error";
};

}  // namespace

void add_ctc_loss(Registry<Loss>& all) {
  all.add<CtcLoss>("ctc", "Connectionist temporal classification, of ids that are not aligned.");
}

}  // namespace lockstep
