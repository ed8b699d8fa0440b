// The two sides of a GAN, and penalties on a discriminator's gradient.

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/autograd/autograd.h>

#include "core/tensor/noise.h"
#include "pipeline/losses/operands.h"

namespace lockstep {
namespace {

/// One tensor of a discriminator's scores.
struct Scores {
  Scores(const Operand& all, size_t index)
      : padding(all.padding(index)), values(padding.fill(all[index])) {}

  /// Averages a loss for each score, leaving out the padding.
  Term mean(const at::Tensor& losses, double weight = 1) const {
    Term term = padding.mean(losses);
    term.weight = weight;
    return term;
  }
  at::Tensor average() const { return padding.mean(values).mean; }

  Padding padding;
  at::Tensor values;
};

/// Returns terms that are small when the scores `high` say "real" and the scores `low` say "fake".
Terms separation_terms(const std::string& variant, const Scores& high, const Scores& low) {
  const at::Tensor& h = high.values;
  const at::Tensor& l = low.values;
  if (variant == "least_squares") return {high.mean((h - 1).square()), low.mean(l.square())};
  if (variant == "hinge") return {high.mean((1 - h).relu()), low.mean((1 + l).relu())};
  if (variant == "wasserstein") return {low.mean(l), high.mean(h, -1)};
  if (variant == "relativistic") {
    return {high.mean(at::softplus(low.average() - h)), low.mean(at::softplus(l - high.average()))};
  }
  return {high.mean(at::softplus(-h)), low.mean(at::softplus(l))};
}

/// Returns the weighted `separation_terms` of each pair of tensors of the two operands.
Terms all_separation_terms(const std::string& variant, const Operand& high, const Operand& low,
                           double weight) {
  Terms all;
  for (size_t i = 0; i < high.tensors.size(); ++i) {
    for (Term& term : separation_terms(variant, {high, i}, {low, i})) {
      term.weight *= weight;
      all.push_back(std::move(term));
    }
  }
  return all;
}

/// Returns the generator's term, which is small when the scores say "real".
Term generator_term(const std::string& variant, const Scores& scores) {
  if (variant == "least_squares") return scores.mean((scores.values - 1).square());
  if (variant == "non_saturating") return scores.mean(at::softplus(-scores.values));
  return scores.mean(scores.values, -1);
}

class GanLoss : public Loss {
 public:
  void declare(Options& options) override {
    options
        .add("variant", variant_,
             "The objective; both sides should name the same one. `relativistic` compares each "
             "score with a mean over its micro-batch.")
        .one_of({"non_saturating", "relativistic", "least_squares", "hinge", "wasserstein"});
    options.add("fake", fake_, "The key of the generated samples, or of their scores.").required();
    network_.declare(
        options,
        "The discriminator, which is called on `fake` and `real`. Without it, the keys "
        "hold its scores.");
  }
  void validate() override { network_.validate(); }
  std::vector<NetworkCall> calls() const override { return network_.calls(); }

 protected:
  std::string variant_ = "non_saturating";
  std::string fake_;
  LossNetwork network_;
};

class DiscriminatorLoss final : public GanLoss {
 public:
  void declare(Options& options) override {
    GanLoss::declare(options);
    options.add("real", real_, "The key of the true samples, or of their scores.").required();
  }
  std::vector<std::string> inputs(int64_t /*step*/) const override {
    return network_.inputs({fake_, real_});
  }

  Terms compute(const State& state, const Context& context) const override {
    const Operand real = scores(real_, state, context);
    const Operand fake = scores(fake_, state, context);
    fake.require_same_count(real);
    return all_separation_terms(variant_, real, fake, 1);
  }

 private:
  Operand scores(const std::string& key, const State& state, const Context& context) const {
    // The discriminator's loss must send no gradient to the generator.
    const Value& value = state.at(key);
    return network_(key, network_.name ? value.detached() : value, state, context);
  }

  std::string real_;
};

class GeneratorLoss final : public GanLoss {
 public:
  void declare(Options& options) override {
    GanLoss::declare(options);
    options.add("real", real_,
                "The key of the true samples, or of their scores. Only `relativistic` reads it.");
  }
  void validate() override {
    GanLoss::validate();
    if (relativistic() && !real_) {
      fail_option("variant", "'relativistic' compares with true samples; add 'real'");
    }
  }
  std::vector<std::string> inputs(int64_t /*step*/) const override {
    return relativistic() ? network_.inputs({fake_, *real_}) : network_.inputs({fake_});
  }

  Terms compute(const State& state, const Context& context) const override {
    const Operand fake = network_(fake_, state.at(fake_), state, context);
    if (!relativistic())
      return fake.terms([&](size_t i) { return generator_term(variant_, {fake, i}); });
    const Operand real = network_.constant(*real_, state, context);
    fake.require_same_count(real);
    return all_separation_terms(variant_, fake, real, 0.5);
  }

 private:
  bool relativistic() const { return variant_ == "relativistic"; }

  std::optional<std::string> real_;
};

/// A penalty on the gradient of each sample's mean score with respect to that sample.
class InputGradientPenalty : public Loss {
 public:
  void declare(Options& options) override {
    options.add("real", real_, "The key of the true samples.").required();
    network_.declare(options, "The discriminator.").required();
  }
  std::vector<NetworkCall> calls() const override { return network_.calls(); }

  std::vector<std::string> counted_inputs(int64_t /*step*/) const final { return {real_}; }
  std::vector<Count> counts(const State& state, const Context& /*context*/) const final {
    return {batch_of(state, real_).samples()};
  }

  Terms compute(const State& state, const Context& context) const final {
    // Validation records no graph, but the penalty's value is itself a gradient.
    const bool training = c10::GradMode::is_enabled();
    const c10::InferenceMode no_inference(false);
    const c10::AutoGradMode record(true);

    const at::Tensor input = samples(state, context).detach().clone().requires_grad_();
    const Operand scores = network_(real_, input, state, context);
    const at::Tensor mean = scores.sum([&](size_t i) {
      const Padding padding = scores.padding(i);
      const at::Tensor total = padding.empty() ? scores[i].mean() * input.size(0)
                                               : padding.sample_means(scores[i]).sum();
      at::Tensor gradient;
      if (total.requires_grad()) {
        gradient = torch::autograd::grad({total}, {input}, {}, /*retain_graph=*/true,
                                         /*create_graph=*/training, /*allow_unused=*/true)[0];
      }
      if (!gradient.defined()) {
        fail_input(
            "{} has no gradient with respect to its input at element {}; choose the scores "
            "with 'results'",
            scores.name, i);
      }
      return penalty(gradient.flatten(1)).mean();
    });
    return {{mean, Count::of(input.size(0))}};
  }

 protected:
  /// Returns the points [B, ...] at which the gradient is taken.
  virtual at::Tensor samples(const State& state, const Context& context) const = 0;
  /// Returns each sample's penalty [B], given the gradients [B, N].
  virtual at::Tensor penalty(const at::Tensor& gradient) const = 0;

  static Operand batch_of(const State& state, const std::string& key) {
    Operand batch(fmt::format("'{}'", key), state.tensor(key));
    batch.require_dims(2, "[B, ...]");
    return batch;
  }

  std::string real_;
  LossNetwork network_;
};

/// The R1 penalty of Mescheder, Geiger and Nowozin (2018).
class R1Penalty final : public InputGradientPenalty {
 public:
  std::vector<std::string> inputs(int64_t /*step*/) const override {
    return network_.inputs({real_});
  }

 private:
  at::Tensor samples(const State& state, const Context& /*context*/) const override {
    return batch_of(state, real_)[0];
  }
  at::Tensor penalty(const at::Tensor& gradient) const override {
    return gradient.square().sum(1) / 2;
  }
};

/// The WGAN-GP penalty of Gulrajani and others (2017).
class GradientPenalty final : public InputGradientPenalty {
 public:
  void declare(Options& options) override {
    options.add("fake", fake_, "The key of the generated samples.").required();
    InputGradientPenalty::declare(options);
  }
  std::vector<std::string> inputs(int64_t /*step*/) const override {
    return network_.inputs({fake_, real_});
  }

 private:
  at::Tensor samples(const State& state, const Context& context) const override {
    const Operand fake = batch_of(state, fake_);
    const Operand real = batch_of(state, real_);
    fake.require_same_shapes(real);
    std::vector<int64_t> shape(real[0].dim(), 1);
    shape[0] = real[0].size(0);
    const at::Tensor fraction = uniform_noise(context.key.fold("mix"), shape, real[0].options());
    return real[0] + fraction * (fake[0] - real[0]);
  }
  at::Tensor penalty(const at::Tensor& gradient) const override {
    return (at::linalg_vector_norm(gradient, 2, 1) - 1).square();
  }

  std::string fake_;
};

}  // namespace

void add_adversarial_losses(Registry<Loss>& all) {
  all.add<DiscriminatorLoss>("discriminator_gan",
                             "Teaches a discriminator to score `real` high and `fake` low.");
  all.add<GeneratorLoss>("generator_gan", "Teaches a generator to get high scores for `fake`.");
  all.add<R1Penalty>("r1_penalty",
                     "Half the squared norm of a discriminator's gradient at true samples.");
  all.add<GradientPenalty>("gradient_penalty",
                           "The squared distance from 1 of the norm of a discriminator's gradient, "
                           "at random points between true and generated samples.");
}

}  // namespace lockstep
