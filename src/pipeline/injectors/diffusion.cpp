// Injectors that train a denoiser, sample from it, or take it as a prior.

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>

#include "core/tensor/noise.h"
#include "nn/denoising.h"
#include "pipeline/arguments.h"
#include "pipeline/injectors/common.h"
#include "signal/constant_tensor.h"

namespace lockstep {
namespace {

const at::Tensor& float_batch(const State& state, const std::string& key) {
  const at::Tensor& x = state.tensor(key);
  if (x.dim() < 2 || x.numel() == 0 || !x.is_floating_point()) {
    fail_shape(key, x, "a floating-point batch [B, ...]");
  }
  return x;
}

/// The options that turn a network of the recipe into a `Denoiser`.
class DenoiserOptions {
 public:
  /// `role` is the option that names the network.
  void declare(Options& o, const std::string& role) {
    o.add(role, call_.network, "The network, called with samples, sigmas [B] and any labels.")
        .required();
    o.add("method", call_.method, "The method to call.");
    o.add("ema", call_.ema, "Uses the network's averaged weights, in eval mode.");
    o.add("labels", labels_, "The key of each sample's class, or one class for all.");
    o.add("guidance", guidance_,
          "Classifier-free guidance: the result is this far along the line from that without "
          "labels (0) to that with them (1).");
    o.add("preconditioning", preconditioning_,
          "Wraps a network that has none of its own, which then gets c_noise for sigma.")
        .one_of(Preconditioning::kinds());
    o.add("sigma_data", sigma_data_, "For edm `preconditioning`: the deviation of the clean data.")
        .above(0);
  }

  void validate(bool eval) {
    call_.eval = eval;
    const bool has_labels = !labels_.keys().empty() || labels_.resolve({}, 0).is_integer();
    if (!has_labels && !labels_.resolve({}, 0).is_none()) {
      fail_option("labels", "must be a key or a whole number");
    }
    if (guidance_ != 1 && !has_labels) {
      fail_option("guidance", "is {}, which needs 'labels' to guide towards", guidance_);
    }
    if (sigma_data_ && preconditioning_ != "edm") {
      fail_option("sigma_data",
                  R"(applies only beside preconditioning = "edm"; set it on the network instead)");
    }
    if (preconditioning_ == "iddpm") levels_ = ConstantTensor(iddpm_levels());
  }

  std::vector<std::string> inputs(std::vector<std::string> others) const {
    return concat_keys(std::move(others), labels_.keys());
  }
  const NetworkCall& call() const { return call_; }
  NetworkCall call(std::string method) const {
    NetworkCall other = call_;
    other.method = std::move(method);
    return other;
  }
  bool preconditions() const { return preconditioning_.has_value(); }
  /// Returns the noise levels that the preconditioning accepts, or none if it accepts any.
  at::Tensor levels() const { return levels_.defined() ? levels_.values() : at::empty({0}); }

  /// Makes a denoiser for `samples` samples, each repeated `repeats` times. It refers to `context`.
  Denoiser bind(const State& state, const Context& context, int64_t samples,
                int64_t repeats = 1) const {
    const at::Tensor labels = labels_of(state, context, samples, repeats);
    return [this, &context, labels](const at::Tensor& x, const at::Tensor& sigma) {
      at::Tensor denoised = denoise(context, x, sigma, labels);
      if (guidance_ == 1) return denoised;
      return denoise(context, x, sigma, {}).lerp(denoised, guidance_);
    };
  }

 private:
  at::Tensor labels_of(const State& state, const Context& context, int64_t samples,
                       int64_t repeats) const {
    const Value labels = labels_.resolve(state, context.step);
    if (labels.is_none()) return {};
    if (labels.is_integer()) {
      return at::full({samples * repeats}, labels.integer(),
                      at::device(context.device).dtype(at::kLong));
    }
    if (!labels.is_tensor() || labels.tensor().dim() == 0 || labels.tensor().size(0) != samples) {
      fail_input("'labels' must have an entry for each of the {} samples, but is {}", samples,
                 labels.describe());
    }
    return repeats == 1 ? labels.tensor() : labels.tensor().repeat_interleave(repeats, 0);
  }

  at::Tensor denoise(const Context& context, const at::Tensor& x, const at::Tensor& sigma,
                     const at::Tensor& labels) const {
    const auto network = [&](const at::Tensor& input, const at::Tensor& level) {
      Values arguments = {input, level};
      if (labels.defined()) arguments.emplace_back(labels);
      const Values results = context.call(call_, std::move(arguments), {});
      if (results.size() != 1 || !results[0].is_tensor() ||
          results[0].tensor().sizes() != input.sizes()) {
        fail_input("the denoiser '{}' must give one tensor of its input's shape {}, but gives {}",
                   call_.network, format_shape(input.sizes()), Value(results).describe());
      }
      return results[0].tensor();
    };
    if (!preconditioning_) return network(x, sigma);
    const Preconditioning wrapper{*preconditioning_,
                                  sigma_data_.value_or(Preconditioning().sigma_data)};
    return wrapper.denoise(network, x, sigma, levels_.defined() ? levels_.like(x) : at::Tensor());
  }

  NetworkCall call_;
  Argument labels_;
  double guidance_ = 1;
  std::optional<std::string> preconditioning_;
  std::optional<double> sigma_data_;
  ConstantTensor levels_;
};

class DiffusionNoise final : public InOutInjector {
 public:
  void declare(Options& o) override {
    declare_keys(o, "The clean samples.", "Gets them with noise.");
    o.add("sigma", sigma_, "Gets each sample's noise level.");
    levels_.declare(o);
  }
  void validate() override {
    levels_.validate();
    if (sigma_ == out_) fail_option("sigma", "must differ from 'out', but both are '{}'", out_);
  }
  std::vector<std::string> outputs() const override { return {out_, sigma_}; }

  void run(State& state, const Context& context) const override {
    const at::Tensor x = at_least_float32(float_batch(state, in_));
    const auto draw = levels_.takes_normal_draws() ? normal_noise : uniform_noise;
    const at::Tensor sigma =
        levels_.sigma(draw(context.key.fold("sigma"), {x.size(0)}, x.options()));
    const at::Tensor noise = normal_noise(context.key.fold("noise"), x.sizes(), x.options());
    state.set(out_, x + per_sample(sigma, x) * noise, state.sample_rate(in_));
    state.set(sigma_, sigma);
  }

 private:
  std::string sigma_ = "sigma";
  NoiseLevels levels_;
};

class Denoise final : public InOutInjector {
 public:
  void declare(Options& o) override {
    o.add("in", in_, "The noisy samples.").required();
    o.add("sigma", sigma_, "The key of their noise levels [B].");
    o.add("out", out_, "Gets the estimate of the clean samples.").required();
    denoiser_.declare(o, "denoiser");
  }
  void validate() override { denoiser_.validate(/*eval=*/false); }
  std::vector<std::string> inputs(int64_t /*step*/) const override {
    return denoiser_.inputs({in_, sigma_});
  }
  std::vector<NetworkCall> calls() const override { return {denoiser_.call()}; }

  void run(State& state, const Context& context) const override {
    const at::Tensor x = at_least_float32(float_batch(state, in_));
    const at::Tensor& sigma = state.tensor(sigma_);
    if (sigma.numel() != x.size(0)) {
      fail_shape(sigma_, sigma, fmt::format("a level for each of the {} samples", x.size(0)));
    }
    const Denoiser denoiser = denoiser_.bind(state, context, x.size(0));
    state.set(out_, denoiser(x, sigma.flatten().to(x.scalar_type())), state.sample_rate(in_));
  }

 private:
  std::string sigma_ = "sigma";
  DenoiserOptions denoiser_;
};

class SampleByHeun final : public Injector {
 public:
  void declare(Options& o) override {
    o.add("out", out_, "Gets the samples.").required();
    o.add("in", in_, "Standard normal noise to start from. By default it is drawn.");
    o.add("shape", shape_, "One sample's shape. By default the denoiser's `sample_shape`.")
        .at_least(1)
        .at_most(1 << 24);
    o.add("snap", snap_, "Visits only the denoiser's `noise_levels`, where it has such a table.");
    denoiser_.declare(o, "denoiser");
    sampler_.declare(o);
  }
  void validate() override {
    denoiser_.validate(/*eval=*/true);
    sampler_.validate();
    if (in_ && !shape_.empty()) fail_option("shape", "follows from 'in'; give only one of them");
  }
  std::vector<std::string> inputs(int64_t /*step*/) const override {
    return in_ ? denoiser_.inputs({*in_}) : denoiser_.inputs({});
  }
  std::vector<std::string> outputs() const override { return {out_}; }
  std::vector<NetworkCall> calls() const override {
    std::vector<NetworkCall> all = {denoiser_.call()};
    if (!in_ && shape_.empty()) all.push_back(denoiser_.call("sample_shape"));
    if (snap_ && !denoiser_.preconditions()) all.push_back(denoiser_.call("noise_levels"));
    return all;
  }

  void run(State& state, const Context& context) const override {
    const c10::NoGradGuard no_grad;
    const at::Tensor latent = in_ ? at_least_float32(float_batch(state, *in_))
                                  : noise_by_sample(context.key.fold("latent"), context.samples,
                                                    shape(context), at::device(context.device));
    const auto noise = [&](int64_t step) {
      return noise_by_sample(context.key.fold(step), latent.size(0), latent.sizes().slice(1),
                             latent.options());
    };
    HeunSampler sampler = sampler_;
    if (snap_) sampler.known_levels = known_levels(context);
    state.set(out_, sampler(denoiser_.bind(state, context, latent.size(0)), latent, noise));
  }

 private:
  /// Sample i does not depend on how many are drawn with it.
  static at::Tensor noise_by_sample(Key key, int64_t samples, at::IntArrayRef shape,
                                    const at::TensorOptions& options) {
    std::vector<at::Tensor> all(samples);
    for (int64_t i = 0; i < samples; ++i) all[i] = normal_noise(key.fold(i), shape, options);
    return at::stack(all);
  }

  std::vector<int64_t> shape(const Context& context) const {
    if (!shape_.empty()) return shape_;
    std::vector<int64_t> sizes;
    for (const Value& size : context.call(denoiser_.call("sample_shape"), {}, {})) {
      sizes.push_back(size.integer());
    }
    return sizes;
  }

  std::vector<double> known_levels(const Context& context) const {
    const at::Tensor table =
        denoiser_.preconditions()
            ? denoiser_.levels()
            : at::cat(Value(context.call(denoiser_.call("noise_levels"), {}, {})).tensors());
    const at::Tensor levels = table.masked_select(table > 0).to(at::kCPU, at::kDouble);
    return {levels.data_ptr<double>(), levels.data_ptr<double>() + levels.numel()};
  }

  std::string out_;
  std::optional<std::string> in_;
  std::vector<int64_t> shape_;
  bool snap_ = false;
  DenoiserOptions denoiser_;
  HeunSampler sampler_;
};

class GuidanceGradient final : public InOutInjector {
 public:
  void declare(Options& o) override {
    declare_keys(o, "What is being optimised: a batch in the prior's shape and range.",
                 "Gets the gradient, a constant in the same shape.");
    o.add("denoised", denoised_, "Gets every draw's estimate, [B, draws, ...].");
    o.add("draws", draws_, "Noise levels for each sample of a micro-batch, denoised in one call.")
        .at_least(1)
        .at_most(1 << 20);
    o.add("sigma_min", sigma_min_, "The least noise level.").above(0);
    o.add("sigma_span", sigma_span_, "Levels are uniform up to this far above `sigma_min`.");
    o.add("scale", scale_, "Multiplies the gradient.");
    o.add("shared_noise", shared_noise_, "Scales one noise to all levels of a sample.");
    prior_.declare(o, "prior");
  }
  void validate() override {
    prior_.validate(/*eval=*/true);
    if (const double least = sigma_span_.range().low; least < 0) {
      fail_option("sigma_span", "must be at least 0, but goes down to {}", least);
    }
    if (denoised_ == out_)
      fail_option("denoised", "must differ from 'out', but both are '{}'", out_);
  }
  std::vector<std::string> inputs(int64_t /*step*/) const override { return prior_.inputs({in_}); }
  std::vector<std::string> outputs() const override {
    return denoised_ ? std::vector{out_, *denoised_} : std::vector{out_};
  }
  std::vector<NetworkCall> calls() const override { return {prior_.call()}; }

  void run(State& state, const Context& context) const override {
    const at::Tensor x = at_least_float32(float_batch(state, in_).detach());
    const at::Tensor sigma =
        uniform_noise(context.key.fold("sigma"), {x.size(0), draws_}, x.options())
            .mul_(sigma_span_.at(context.step))
            .add_(sigma_min_);
    std::vector<int64_t> shape = x.sizes().vec();
    shape.insert(shape.begin() + 1, shared_noise_ ? 1 : draws_);
    const Guidance guidance =
        guidance_gradient(prior_.bind(state, context, x.size(0), draws_), x, sigma,
                          normal_noise(context.key.fold("noise"), shape, x.options()));
    context.report(out_ + "_non_finite",
                   {guidance.non_finite.to(x.scalar_type()), Count::of(context.samples)});
    state.set(out_, guidance.gradient * scale_);
    if (denoised_) state.set(*denoised_, guidance.denoised);
  }

 private:
  std::optional<std::string> denoised_;
  int64_t draws_ = 32;
  double sigma_min_ = 0.01;
  Scalar sigma_span_{1};
  double scale_ = 1;
  bool shared_noise_ = false;
  DenoiserOptions prior_;
};

}  // namespace

void register_diffusion_injectors(Registry<Injector>& all) {
  all.add<DiffusionNoise>("diffusion_noise",
                          "Adds Gaussian noise of a random level to each sample.");
  all.add<Denoise>("denoise", "Estimates clean samples from noisy ones, with a denoiser.");
  all.add<SampleByHeun>("heun_sampler", "Draws samples from a denoiser (Karras and others, 2022).");
  all.add<GuidanceGradient>(
      "guidance_gradient",
      "The mean of x − D(x + noise) under a frozen denoiser D, for `score_distillation`. "
      "Non-finite terms count as 0, and their number is logged as OUT_non_finite.");
}

}  // namespace lockstep
