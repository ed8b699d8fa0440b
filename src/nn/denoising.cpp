#include "nn/denoising.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <cmath>
#include <numbers>

namespace lockstep {
namespace {

void require_rising_sigmas(double low, double high) {
  if (low < high) return;
  fail_option("sigma_max", "must be above 'sigma_min' ({}), but is {}", low, high);
}

double nearest_level(const std::vector<double>& levels, double sigma) {
  if (levels.empty()) return sigma;
  return std::ranges::min(levels, {}, [&](double level) { return std::abs(level - sigma); });
}

}  // namespace

at::Tensor per_sample(const at::Tensor& values, const at::Tensor& samples) {
  std::vector<int64_t> shape(samples.dim(), 1);
  shape[0] = -1;
  return values.reshape(shape);
}

at::Tensor iddpm_levels() {
  constexpr int kSteps = 1000;
  const auto signal = [](int j) {
    return std::pow(std::sin(std::numbers::pi * j / (2 * kSteps * 1.008)), 2);
  };
  std::vector<double> levels(kSteps + 1);
  for (int j = kSteps; j > 0; --j) {
    const double kept = std::max(signal(j - 1) / signal(j), 0.001);
    levels[j - 1] = std::sqrt((levels[j] * levels[j] + 1) / kept - 1);
  }
  return at::tensor(levels, at::kDouble);
}

at::Tensor Preconditioning::denoise(const Denoiser& network, const at::Tensor& x,
                                    const at::Tensor& sigma, const at::Tensor& levels) const {
  const at::Tensor s = per_sample(sigma, x);
  if (kind == "ve") return x + s * network(x, (sigma / 2).log());
  if (kind == "iddpm") {
    const at::Tensor nearest = (sigma.unsqueeze(1) - levels).abs().argmin(1);
    const at::Tensor time = (levels.numel() - 2 - nearest).to(sigma.scalar_type());
    return x - s * network(x * (s.square() + 1).rsqrt(), time);
  }
  const at::Tensor c_in = (s.square() + sigma_data * sigma_data).rsqrt();
  const at::Tensor scaled = x * c_in;
  return (scaled * sigma_data + s * network(scaled, sigma.log() / 4)) * (c_in * sigma_data);
}

void NoiseLevels::declare(Options& o) {
  o.add("levels", kind,
        "How sigma is drawn: log-normally (edm), from a uniform time of the variance-preserving "
        "process (vp), or log-uniformly (ve).")
      .one_of({"edm", "vp", "ve"});
  o.add("log_mean", log_mean, "For edm: the mean of ln sigma.");
  o.add("log_std", log_std, "For edm: the deviation of ln sigma.").at_least(0);
  o.add("beta_d", beta_d, "For vp: sigma² = exp(beta_d·t²/2 + beta_min·t) − 1.").above(0);
  o.add("beta_min", beta_min, "For vp: see `beta_d`.").at_least(0);
  o.add("t_min", t_min, "For vp: t is uniform between this and 1.").above(0).below(1);
  o.add("sigma_min", sigma_min, "For ve: the least sigma.").above(0);
  o.add("sigma_max", sigma_max, "For ve: the greatest sigma.").above(0);
}

void NoiseLevels::validate() const {
  const NoiseLevels usual;
  const auto only_for = [&](const char* owner, const char* key, double NoiseLevels::* member) {
    if (kind == owner || this->*member == usual.*member) return;
    fail_option(key, R"(applies to levels "{}", but they are "{}"; remove it)", owner, kind);
  };
  only_for("edm", "log_mean", &NoiseLevels::log_mean);
  only_for("edm", "log_std", &NoiseLevels::log_std);
  only_for("vp", "beta_d", &NoiseLevels::beta_d);
  only_for("vp", "beta_min", &NoiseLevels::beta_min);
  only_for("vp", "t_min", &NoiseLevels::t_min);
  only_for("ve", "sigma_min", &NoiseLevels::sigma_min);
  only_for("ve", "sigma_max", &NoiseLevels::sigma_max);
  require_rising_sigmas(sigma_min, sigma_max);
}

at::Tensor NoiseLevels::sigma(const at::Tensor& draws) const {
  if (kind == "edm") return (draws * log_std + log_mean).exp();
  if (kind == "ve") return (draws * std::log(sigma_max / sigma_min)).exp() * sigma_min;
  const at::Tensor t = draws * (1 - t_min) + t_min;
  return (t * (t * (beta_d / 2) + beta_min)).expm1().sqrt();
}

void DenoisingError::declare(Options& o) {
  o.add("weighting", weighting,
        "A sample's weight: 1/sigma² + 1/sigma_data² (edm), or 1/sigma² (vp and ve).")
      .one_of({"edm", "vp", "ve"});
  o.add("sigma_data", sigma_data, "For edm: the deviation of the clean data.").above(0);
  o.add("reduction", reduction, "Whether a sample's elements are averaged or added.")
      .one_of({"mean", "sum"});
}

at::Tensor DenoisingError::operator()(const at::Tensor& denoised, const at::Tensor& clean,
                                      const at::Tensor& sigma) const {
  const at::Tensor squares = (denoised - clean).square().flatten(1);
  const double floor = weighting == "edm" ? 1 / (sigma_data * sigma_data) : 0;
  return (sigma.square().reciprocal() + floor) *
         (reduction == "sum" ? squares.sum(1) : squares.mean(1));
}

void HeunSampler::declare(Options& o) {
  o.add("steps", steps, "Each but the last calls the denoiser twice.").at_least(2).at_most(100'000);
  o.add("sigma_min", sigma_min, "The last level before 0.").above(0);
  o.add("sigma_max", sigma_max, "The first level.").above(0);
  o.add("rho", rho, "The larger, the more steps are spent at low levels.").above(0);
  o.add("churn", churn, "Each step first raises its level by the share min(churn/steps, 0.41).")
      .at_least(0);
  o.add("churn_min", churn_min, "No churn below this level.").at_least(0);
  o.add("churn_max", churn_max, "No churn above this level.").at_least(0);
  o.add("churn_noise", churn_noise, "Scales the noise that churn adds.").at_least(0);
}

void HeunSampler::validate() const {
  require_rising_sigmas(sigma_min, sigma_max);
  if (churn_max && *churn_max < churn_min) {
    fail_option("churn_max", "must be at least 'churn_min' ({}), but is {}", churn_min, *churn_max);
  }
}

std::vector<double> HeunSampler::levels() const {
  const auto root = [&](double sigma) {
    if (known_levels.empty()) return std::pow(sigma, 1 / rho);
    const auto [least, greatest] = std::ranges::minmax(known_levels);
    return std::pow(std::clamp(sigma, least, greatest), 1 / rho);
  };
  const double first = root(sigma_max);
  const double last = root(sigma_min);
  std::vector<double> all(steps);
  for (int64_t i = 0; i < steps; ++i) {
    const double progress = static_cast<double>(i) / static_cast<double>(steps - 1);
    all[i] = nearest_level(known_levels, std::pow(std::lerp(first, last, progress), rho));
  }
  return all;
}

at::Tensor HeunSampler::operator()(const Denoiser& denoiser, const at::Tensor& latent,
                                   const std::function<at::Tensor(int64_t)>& noise) const {
  const auto slope = [&](const at::Tensor& x, double sigma) {
    const at::Tensor sigmas = at::full({x.size(0)}, sigma, latent.options());
    return (x - denoiser(x.to(latent.scalar_type()), sigmas)) / sigma;
  };
  const double growth = 1 + std::min(churn / static_cast<double>(steps), std::numbers::sqrt2 - 1);
  const std::vector<double> sigmas = levels();
  at::Tensor x = latent.to(at::kDouble) * sigmas[0];
  for (int64_t i = 0; i < steps; ++i) {
    const double level = sigmas[i];
    const bool churns = level >= churn_min && level <= churn_max.value_or(level);
    const double raised = churns ? nearest_level(known_levels, level * growth) : level;
    if (raised > level)
      x = x.add(noise(i), std::sqrt(raised * raised - level * level) * churn_noise);
    const at::Tensor first = slope(x, raised);
    if (i + 1 == steps) {
      x = x.sub(first, raised);
    } else {
      const double move = sigmas[i + 1] - raised;
      x = x.add(first + slope(x.add(first, move), sigmas[i + 1]), move / 2);
    }
  }
  return x.to(latent.scalar_type());
}

Guidance guidance_gradient(const Denoiser& prior, const at::Tensor& x, const at::Tensor& sigma,
                           const at::Tensor& noise) {
  const c10::NoGradGuard no_grad;
  const at::Tensor clean = x.unsqueeze(1);
  std::vector<int64_t> shape = sigma.sizes().vec();
  shape.resize(clean.dim(), 1);
  const at::Tensor noisy = clean + sigma.reshape(shape) * noise;
  const at::Tensor denoised = prior(noisy.flatten(0, 1), sigma.flatten()).reshape(noisy.sizes());
  const at::Tensor terms = clean - denoised;
  const at::Tensor bad = terms.isfinite().logical_not();
  // Dividing first keeps a sum of huge terms finite.
  return {(terms.masked_fill(bad, 0) / sigma.size(1)).sum(1), denoised.detach(), bad.sum()};
}

at::Tensor distillation_loss(const at::Tensor& x, const at::Tensor& gradient) {
  // Writing x - (x - gradient) would round a small gradient to x's precision.
  return (x - x.detach() + gradient.detach()).square().sum() / (2 * x.size(0));
}

}  // namespace lockstep
