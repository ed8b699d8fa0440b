#pragma once

// Diffusion in the notation of Karras, Aittala, Aila and Laine, "Elucidating the Design Space of
// Diffusion-Based Generative Models" (2022): a denoiser D(x; sigma) estimates the clean sample from
// one with added noise of deviation sigma. Samples are [B, ...], and `sigma` is [B] in their type.
// Nothing here draws at random or waits for a device.

#include <ATen/core/Tensor.h>

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "config/options.h"

namespace lockstep {

using Denoiser = std::function<at::Tensor(const at::Tensor& x, const at::Tensor& sigma)>;

/// Reshapes `values` [B] to broadcast over `samples` [B, ...].
at::Tensor per_sample(const at::Tensor& values, const at::Tensor& samples);

/// The 1,001 falling noise levels of iDDPM's cosine schedule (Nichol and Dhariwal, 2021), the last
/// of them 0. Float64, on the CPU.
at::Tensor iddpm_levels();

/// Makes a denoiser of a bare network F: D = c_skip * x + c_out * F(c_in * x, c_noise).
struct Preconditioning {
  static std::vector<std::string> kinds() { return {"edm", "iddpm", "ve"}; }
  std::string kind = "edm";
  double sigma_data = 0.5;

  /// `levels` are iDDPM's, like `sigma` in type and device; no other kind reads them.
  at::Tensor denoise(const Denoiser& network, const at::Tensor& x, const at::Tensor& sigma,
                     const at::Tensor& levels) const;
};

/// The distribution of the noise levels that a denoiser trains on.
struct NoiseLevels {
  std::string kind = "edm";
  double log_mean = -1.2;
  double log_std = 1.2;
  double beta_d = 19.9;
  double beta_min = 0.1;
  double t_min = 1e-5;
  double sigma_min = 0.02;
  double sigma_max = 100;

  void declare(Options& options);
  void validate() const;

  /// Whether `sigma` takes standard normal draws, and not uniform ones on [0, 1).
  bool takes_normal_draws() const { return kind == "edm"; }
  at::Tensor sigma(const at::Tensor& draws) const;
};

/// The weighted squared error of a denoiser.
struct DenoisingError {
  std::string weighting = "edm";
  double sigma_data = 0.5;
  std::string reduction = "mean";

  void declare(Options& options);
  /// Returns one error for each sample.
  at::Tensor operator()(const at::Tensor& denoised, const at::Tensor& clean,
                        const at::Tensor& sigma) const;
};

/// The paper's second-order sampler, its Algorithm 2.
struct HeunSampler {
  int64_t steps = 18;
  double sigma_min = 0.002;
  double sigma_max = 80;
  double rho = 7;
  double churn = 0;
  double churn_min = 0;
  std::optional<double> churn_max;
  double churn_noise = 1;
  /// If not empty, the only levels that the denoiser knows; it is asked for no others.
  std::vector<double> known_levels;

  void declare(Options& options);
  void validate() const;

  /// The level that each step starts from.
  std::vector<double> levels() const;
  /// `latent` is standard normal, and `noise(step)` gives more like it. The state is kept in
  /// float64; the denoiser's arguments and the result have the latent's type.
  at::Tensor operator()(const Denoiser& denoiser, const at::Tensor& latent,
                        const std::function<at::Tensor(int64_t step)>& noise) const;
};

/// The direction away from a frozen prior (Poole, Jain, Barron and Mildenhall, 2023), detached.
struct Guidance {
  at::Tensor gradient;    ///< The mean of x - D over the draws, with non-finite terms as 0.
  at::Tensor denoised;    ///< [B, draws, ...]
  at::Tensor non_finite;  ///< An int64 scalar: how many terms were taken as 0.
};

/// `sigma` is [B, draws]; `noise` is [B, draws, ...], or [B, 1, ...] for draws that share it.
Guidance guidance_gradient(const Denoiser& prior, const at::Tensor& x, const at::Tensor& sigma,
                           const at::Tensor& noise);

/// |gradient|^2 / 2B, whose derivative with respect to `x` [B, ...] is exactly gradient / B.
at::Tensor distillation_loss(const at::Tensor& x, const at::Tensor& gradient);

}  // namespace lockstep
