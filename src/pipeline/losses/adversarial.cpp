// The two sides of a GAN, and penalties on a discriminator's gradient.

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/autograd/autograd.h>

#include "core/tensor/noise.h"
#include "pipeline/losses/operands.h"

namespace lockstep {
namespace {

/// Small when the scores of `high` say "real" and those of `low` say "fake".
at::Tensor separation(const std::string& variant, const at::Tensor& high, const at::Tensor& low) {
  if (variant == "least_squares") return (high - 1).square().mean() + low.square().mean();
  if (variant == "hinge") return (1 - high).relu().mean() + (1 + low).relu().mean();
  if (variant == "wasserstein") return low.mean() - high.mean();
  if (variant == "relativistic") {
    return at::softplus(low.mean() - high).mean() + at::softplus(low - high.mean()).mean();
  }
  return at::softplus(-high).mean() + at::softplus(low).mean();
}

/// Small when the scores say "real".
at::Tensor deception(const std::string& variant, const at::Tensor& scores) {
  if (variant == "least_squares") return (scores - 1).square().mean();
  if (variant == "non_saturating") return at::softplus(-scores).mean();
  return -scores.mean();
}

class GanLoss : public Loss {
 public:
  void declare(Options& options) override {
    options.add("variant", variant_, "The objective; both sides should name the same one.")
        .one_of({"non_saturating", "relativistic", "least_squares", "hinge", "wasserstein"});
    options.add("fake", fake_, "The key of the generated samples, or of their scores.").required();
    judge_.declare(options,
                   "The discriminator, which is called on `fake` and `real`. Without it, the keys "
                   "hold its scores.");
  }
  void validate() override { judge_.validate(); }
  std::vector<NetworkCall> calls() const override { return judge_.calls(); }

 protected:
  std::string variant_ = "non_saturating";
  std::string fake_;
  Judge judge_;
};

class DiscriminatorLoss final : public GanLoss {
 public:
  void declare(Options& options) override {
    GanLoss::declare(options);
    options.add("real", real_, "The key of the true samples, or of their scores.").required();
  }
  std::vector<std::string> inputs(int64_t /*step*/) const override {
    return judge_.inputs({fake_, real_});
  }

  at::Tensor compute(const State& state, const Context& context) const override {
    const Operand real = scores(real_, state, context);
    const Operand fake = scores(fake_, state, context);
    fake.require_same_count(real);
    return fake.sum([&](size_t i) { return separation(variant_, real[i], fake[i]); });
  }

 private:
  Operand scores(const std::string& key, const State& state, const Context& context) const {
    // This loss must never teach a generator to be caught.
    const Value& value = state.at(key);
    return judge_(key, judge_.network ? value.detached() : value, state, context);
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
    return relativistic() ? judge_.inputs({fake_, *real_}) : judge_.inputs({fake_});
  }

  at::Tensor compute(const State& state, const Context& context) const override {
    const Operand fake = judge_(fake_, state.at(fake_), state, context);
    if (!relativistic()) return fake.sum([&](size_t i) { return deception(variant_, fake[i]); });
    const Operand real = judge_.constant(*real_, state, context);
    fake.require_same_count(real);
    return fake.sum([&](size_t i) { return separation(variant_, fake[i], real[i]) / 2; });
  }

 private:
  bool relativistic() const { return variant_ == "relativistic"; }

  std::optional<std::string> real_;
};

/// A penalty on the gradient of each sample's mean score with respect to that sample.
class SlopePenalty : public Loss {
 public:
  void declare(Options& options) override {
    options.add("real", real_, "The key of the true samples.").required();
    judge_.declare(options, "The discriminator.").required();
  }
  std::vector<NetworkCall> calls() const override { return judge_.calls(); }

  at::Tensor compute(const State& state, const Context& context) const final {
    // Validation records no graph, but the penalty's value is itself a gradient.
    const bool learning = c10::GradMode::is_enabled();
    const c10::InferenceMode no_inference(false);
    const c10::AutoGradMode record(true);

    const at::Tensor input = samples(state, context).detach().clone().requires_grad_();
    const Operand scores = judge_(real_, input, state, context);
    return scores.sum([&](size_t i) {
      const at::Tensor total = scores[i].mean() * input.size(0);
      at::Tensor slope;
      if (total.requires_grad()) {
        slope = torch::autograd::grad({total}, {input}, {}, /*retain_graph=*/true,
                                      /*create_graph=*/learning, /*allow_unused=*/true)[0];
      }
      if (!slope.defined()) {
        fail_input(
            "{} has no gradient with respect to its input at element {}; choose the scores "
            "with 'results'",
            scores.name, i);
      }
      return penalty(slope.flatten(1)).mean();
    });
  }

 protected:
  /// Where the gradient is taken: [B, ...].
  virtual at::Tensor samples(const State& state, const Context& context) const = 0;
  /// [B] from [B, N].
  virtual at::Tensor penalty(const at::Tensor& slope) const = 0;

  static Operand batch_of(const State& state, const std::string& key) {
    Operand batch(fmt::format("'{}'", key), state.tensor(key));
    batch.require_dims(2, "[B, ...]");
    return batch;
  }

  std::string real_;
  Judge judge_;
};

/// Mescheder, Geiger and Nowozin (2018).
class R1Penalty final : public SlopePenalty {
 public:
  std::vector<std::string> inputs(int64_t /*step*/) const override {
    return judge_.inputs({real_});
  }

 private:
  at::Tensor samples(const State& state, const Context& /*context*/) const override {
    return batch_of(state, real_)[0];
  }
  at::Tensor penalty(const at::Tensor& slope) const override { return slope.square().sum(1) / 2; }
};

/// Gulrajani et al. (2017).
class GradientPenalty final : public SlopePenalty {
 public:
  void declare(Options& options) override {
    options.add("fake", fake_, "The key of the generated samples.").required();
    SlopePenalty::declare(options);
  }
  std::vector<std::string> inputs(int64_t /*step*/) const override {
    return judge_.inputs({fake_, real_});
  }

 private:
  at::Tensor samples(const State& state, const Context& context) const override {
    const Operand fake = batch_of(state, fake_);
    const Operand real = batch_of(state, real_);
    fake.require_same_shapes(real);
    std::vector<int64_t> shape(real[0].dim(), 1);
    shape[0] = real[0].size(0);
    const at::Tensor share = uniform_noise(context.key.fold("mix"), shape, real[0].options());
    return real[0] + share * (fake[0] - real[0]);
  }
  at::Tensor penalty(const at::Tensor& slope) const override {
    return (at::linalg_vector_norm(slope, 2, 1) - 1).square();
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
