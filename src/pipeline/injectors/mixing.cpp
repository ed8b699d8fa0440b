// Mixup (Zhang et al., 2018) and CutMix (Yun et al., 2019).

#include <ATen/ATen.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "pipeline/injectors/common.h"
#include "pipeline/items.h"

namespace lockstep {
namespace {

// Returns the logarithm of a draw from Gamma(shape), by Marsaglia and Tsang (2000). The draw itself
// would underflow for a small shape.
double draw_log_gamma(Random& random, double shape) {
  const double d = shape + (2.0 / 3);
  while (true) {
    const double x = random.normal();
    const double v = std::pow(1 + (x / std::sqrt(9 * d)), 3);
    if (v <= 0 || std::log(1 - random.uniform()) >= (x * x / 2) + (d * (1 - v + std::log(v))))
      continue;
    // That was Gamma(shape + 1), which a power of a uniform draw takes down to Gamma(shape).
    return std::log(d * v) + (std::log(1 - random.uniform()) / shape);
  }
}

double draw_symmetric_beta(Random& random, double alpha) {
  alpha = std::max(alpha, 1e-6);
  const double first = draw_log_gamma(random, alpha);
  return 1 / (1 + std::exp(draw_log_gamma(random, alpha) - first));
}

// What each sample takes from its partner, which is the sample before it.
struct MixingPlan {
  std::vector<double> blended;  // The partner's weight in every value.
  std::vector<int64_t> boxes;   // The top, bottom, left and right of the part that is pasted.
  std::vector<double> shares;   // The partner's weight in the label.
  bool blends = false;
  bool pastes = false;
};

class MixSamples final : public Injector {
 public:
  enum class Kind : uint8_t { kMixup, kCutmix };
  explicit MixSamples(Kind kind)
      : kind_(kind), mixup_alpha_(kind == Kind::kMixup ? 1 : 0), cutmix_alpha_(1 - mixup_alpha_) {}

  void declare(Options& o) override {
    const bool is_mixup = kind_ == Kind::kMixup;
    o.add("in", in_,
          is_mixup
              ? "Floats [B, ...], then any keys to mix alike."
              : "Pictures [B, ..., H, W], then any keys to paste alike, such as masks; each is "
                "a whole multiple of that size.")
        .required();
    o.add("out", out_, "A key for each of them.").required();
    o.add("labels", labels_, "Classes as int64 [B], or floats [B, ...] such as several classes.");
    o.add("out_labels", out_labels_, "Gets the mixed labels, as floats.");
    o.add("classes", classes_, "How many classes there are, if `labels` is int64.")
        .at_least(1)
        .at_most(1e7);
    o.add("alpha", is_mixup ? mixup_alpha_ : cutmix_alpha_,
          "A sample's own share is drawn from Beta(alpha, alpha).")
        .at_least(1e-6)
        .at_most(1e6);
    if (is_mixup) {
      o.add("cutmix_alpha", cutmix_alpha_, "Above 0, some draws are CutMix with this alpha.")
          .at_least(0)
          .at_most(1e6);
      o.add("switch_prob", switch_prob_, "The chance of CutMix, given `cutmix_alpha`.")
          .at_least(0)
          .at_most(1);
    }
    o.add("prob", prob_, "The chance of mixing at all.").at_least(0).at_most(1);
    o.add("per_sample", per_sample_, "Draws for each sample, and not once a micro-batch.");
  }
  void validate() override {
    if (in_.empty()) fail_option("in", "must name a key, but is empty");
    out_.require_one_for_each(in_);
    if (labels_.empty() != out_labels_.empty())
      fail_input("give both labels and out_labels, or neither");
    if (labels_.empty() && classes_) fail_option("classes", "describes 'labels', which is not set");
  }
  std::vector<std::string> inputs(int64_t /*step*/) const override {
    return labels_.empty() ? in_ : concat_keys(in_, {labels_});
  }
  std::vector<std::string> outputs() const override {
    return labels_.empty() ? out_.names : concat_keys(out_.names, {out_labels_});
  }

  void run(State& state, const Context& context) const override {
    const State before = state;
    check_shapes(before, context);
    const MixingPlan plan = context.training ? draw_plan(before, context.key) : MixingPlan();
    for (size_t i = 0; i < in_.size(); ++i) {
      if (!plan.blends && !plan.pastes) {
        state.alias(out_.names[i], in_[i]);
        continue;
      }
      state.set(out_.names[i], mixed(before, in_[i], plan), before.sample_rate(in_[i]));
      state.set_padding(out_.names[i], before.padding(in_[i]));
    }
    if (labels_.empty()) return;
    const at::Tensor soft = soft_labels(before, context);
    state.set(out_labels_, plan.blends || plan.pastes ? blend(soft, plan.shares) : soft);
    state.set_padding(out_labels_, {});
    // Naming the loader's key has every label checked against the scores before the first step.
    state.set_host_copy(out_labels_, {}, before.data_key(labels_));
  }

 private:
  void check_shapes(const State& state, const Context& context) const {
    const at::Tensor& first = state.tensor(in_.front());
    if (first.dim() < (cutmix_alpha_ > 0 ? 3 : 1) || first.numel() == 0)
      fail_shape(in_.front(), first, cutmix_alpha_ > 0 ? "[B, ..., H, W]" : "[B, ...]");
    if (context.training && first.size(0) < 2) {
      fail_input(
          "'{}' is {}, and a lone sample would be mixed with itself; every micro-batch needs at "
          "least 2 samples (see run.micro_batch)",
          in_.front(), Value(first).describe());
    }
    for (const std::string& key : in_) {
      const at::Tensor& x = state.tensor(key);
      if (x.dim() == 0 || x.size(0) != first.size(0))
        fail_shape(key, x, fmt::format("[{}, ...], as '{}' is", first.size(0), in_.front()));
      if (mixup_alpha_ > 0 && !x.is_floating_point())
        fail_shape(key, x, "floats (cutmix takes masks, and 'labels' takes classes)");
      if (cutmix_alpha_ == 0) continue;
      const int64_t ratio = x.dim() < 3 ? 0 : x.size(-1) / first.size(-1);
      if (ratio == 0 || x.size(-1) != ratio * first.size(-1) ||
          x.size(-2) != ratio * first.size(-2)) {
        fail_shape(key, x,
                   fmt::format("a whole multiple of the size of '{}' {} (list the smallest first)",
                               in_.front(), format_shape(first.sizes())));
      }
    }
  }

  MixingPlan draw_plan(const State& state, Key key) const {
    const at::Tensor& x = state.tensor(in_.front());
    const int64_t samples = x.size(0);
    MixingPlan plan{std::vector(samples, 0.0), std::vector<int64_t>(4 * samples),
                    std::vector(samples, 0.0)};
    std::array<at::Tensor, 2> sizes;  // The true heights and widths.
    for (int64_t axis = 0; axis < 2 && cutmix_alpha_ > 0; ++axis)
      sizes[axis] = state.padding(in_.front()).lengths_along(x, x.dim() - 2 + axis).cpu();
    for (int64_t b = 0; b < samples; ++b) {
      Random random(key.fold(per_sample_ ? b : 0));
      if (random.uniform() >= prob_) continue;
      if (mixup_alpha_ > 0 && (cutmix_alpha_ == 0 || random.uniform() >= switch_prob_)) {
        plan.shares[b] = plan.blended[b] = draw_symmetric_beta(random, mixup_alpha_);
        plan.blends = true;
        continue;
      }
      // The box lies in the true part of both pictures, and the label gets the area that is left of
      // it after their edges have cut it.
      const double side = std::sqrt(draw_symmetric_beta(random, cutmix_alpha_));
      plan.shares[b] = 1;
      for (int64_t axis = 0; axis < 2; ++axis) {
        const auto along = host_values(sizes[axis]);
        const auto size =
            static_cast<double>(std::min(along[b], along[(b + samples - 1) % samples]));
        const double centre = std::floor(random.uniform() * size);
        const double half = std::floor(side * size / 2);
        const double start = std::max(centre - half, 0.0);
        const double end = std::min(centre + half, size);
        plan.boxes[(4 * b) + (2 * axis)] = static_cast<int64_t>(start);
        plan.boxes[(4 * b) + (2 * axis) + 1] = static_cast<int64_t>(end);
        plan.shares[b] *= (end - start) / static_cast<double>(std::max<int64_t>(along[b], 1));
      }
      plan.pastes = true;
    }
    return plan;
  }

  static at::Tensor blend(const at::Tensor& x, const std::vector<double>& weights) {
    std::vector<int64_t> shape(x.dim(), 1);
    shape[0] = x.size(0);
    const at::Tensor weight = at::tensor(weights, at::kDouble).to(x.scalar_type()).view(shape);
    return at::lerp(x, x.roll(1, 0), to_device_of(weight, x));
  }

  // Each sample keeps its own length, and its partner is cut or padded with zeros to that.
  at::Tensor mixed(const State& state, const std::string& key, const MixingPlan& plan) const {
    at::Tensor x = state.tensor(key);
    const at::Tensor partners = plan.pastes ? x.roll(1, 0) : at::Tensor();
    if (plan.blends) {
      const Padding padding = state.padding(key);
      x = padding.fill(blend(padding.fill(x), plan.blended));
    }
    if (!plan.pastes) return x;
    const int64_t ratio = x.size(-1) / state.tensor(in_.front()).size(-1);
    const at::Tensor boxes = on_device(plan.boxes, x.device()).view({-1, 4}) * ratio;
    const auto inside = [&](int64_t axis) {
      const int64_t dim = x.dim() - 2 + axis;
      const at::Tensor positions = at::arange(x.size(dim), boxes.options());
      return along_dim(positions.ge(boxes.narrow(1, 2 * axis, 1))
                           .logical_and(positions.lt(boxes.narrow(1, (2 * axis) + 1, 1))),
                       x, dim);
    };
    return at::where(inside(0).logical_and(inside(1)), partners, x);
  }

  at::Tensor soft_labels(const State& state, const Context& context) const {
    const at::Tensor& labels = state.tensor(labels_);
    const at::Tensor& first = state.tensor(in_.front());
    const bool are_classes = labels.scalar_type() == at::kLong && labels.dim() == 1;
    if (labels.dim() == 0 || labels.size(0) != first.size(0) ||
        (!are_classes && !labels.is_floating_point()) || !state.padding(labels_).empty()) {
      fail_shape(labels_, labels,
                 fmt::format("int64 [{0}] or floats [{0}, ...] without padding (cutmix takes a "
                             "mask in 'in')",
                             first.size(0)));
    }
    if (!are_classes) return labels;
    if (!classes_) fail_input("'{}' holds classes, so 'classes' must say how many", labels_);
    const at::Tensor& known = state.tensor_preferring_host(labels_);
    refuse_samples(context, known.lt(0).logical_or(known.ge(*classes_)), state.data_key(labels_),
                   [&](const std::string& item) {
                     return fmt::format(
                         "'{}' holds a label outside the classes 0 to {}, for {}; see 'classes'",
                         labels_, *classes_ - 1, item);
                   });
    return labels.unsqueeze(1)
        .eq(at::arange(*classes_, labels.options()))
        .to(first.scalar_type() == at::kDouble ? at::kDouble : at::kFloat);
  }

  Kind kind_;
  std::vector<std::string> in_;
  OutputKeys out_;
  std::string labels_;
  std::string out_labels_;
  std::optional<int64_t> classes_;
  double mixup_alpha_;  // An alpha of 0 turns its kind of mixing off.
  double cutmix_alpha_;
  double switch_prob_ = 0.5;
  double prob_ = 1;
  bool per_sample_ = false;
};

}  // namespace

void register_mixing_injectors(Registry<Injector>& all) {
  all.add<MixSamples>("mixup", "In training, blends each sample and its label with another.",
                      MixSamples::Kind::kMixup);
  all.add<MixSamples>("cutmix",
                      "In training, pastes a box of another picture into each, and mixes their "
                      "labels by area.",
                      MixSamples::Kind::kCutmix);
}

}  // namespace lockstep
