// The losses that train a denoiser, and that train something else by one.

#include <ATen/ATen.h>

#include "nn/denoising.h"
#include "pipeline/losses/operands.h"

namespace lockstep {
namespace {

class DenoisingLoss final : public Comparison {
 public:
  void declare(Options& options) override {
    Comparison::declare(options);
    options.add("sigma", sigma_, "The key of the noise levels [B].");
    error_.declare(options);
  }
  std::vector<std::string> inputs(int64_t /*step*/) const override {
    return {fake_, real_, sigma_};
  }

  Terms compute(const State& state, const Context& /*context*/) const override {
    const auto [fake, real] = operands(state);
    fake.require_dims(2, "[B, ...]");
    const at::Tensor& sigma = state.tensor(sigma_);
    return fake.terms([&](size_t i) -> Term {
      if (sigma.numel() != fake[i].size(0)) {
        fail_input("'{}' must hold a level for each of the {} samples, but is {}", sigma_,
                   fake[i].size(0), Value(sigma).describe());
      }
      const Padding padding = real.padding(i);
      const at::Tensor mean =
          error_(padding.fill(fake[i]), padding.fill(real[i]), sigma.flatten()).mean();
      if (error_.reduction == "sum") return {mean, real.samples(i)};
      const Count count = padding.count(real[i]);
      return {padding.empty() ? mean : count.divide(mean * real[i].numel()), count};
    });
  }

 private:
  std::string sigma_ = "sigma";
  DenoisingError error_;
};

class ScoreDistillationLoss final : public Loss {
 public:
  void declare(Options& options) override {
    options.add("in", in_, "The key of what is being optimised, [B, ...].").required();
    options.add("gradient", gradient_, "The key that `guidance_gradient` made of it.").required();
  }
  std::vector<std::string> inputs(int64_t /*step*/) const override { return {in_, gradient_}; }

  Terms compute(const State& state, const Context& /*context*/) const override {
    const Operand x = Operand::padded(state, in_);
    const Operand gradient(state, gradient_);
    x.require_same_shapes(gradient);
    x.require_dims(2, "[B, ...]");
    return x.terms([&](size_t i) -> Term {
      const Padding padding = x.padding(i);
      return {distillation_loss(padding.fill(x[i]), padding.fill(gradient[i])), x.samples(i)};
    });
  }

 private:
  std::string in_;
  std::string gradient_;
};

}  // namespace

void add_diffusion_losses(Registry<Loss>& all) {
  all.add<DenoisingLoss>("denoising", "A denoiser's squared error, weighted by the noise level.");
  all.add<ScoreDistillationLoss>(
      "score_distillation",
      "Passes a guidance gradient g on to a batch of B: its value is |g|²/2B, its gradient g/B.");
}

}  // namespace lockstep
