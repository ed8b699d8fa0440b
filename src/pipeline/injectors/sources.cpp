// Injectors that make constants and noise, or mix samples at random.

#include <ATen/ATen.h>

#include "core/tensor/noise.h"
#include "pipeline/arguments.h"
#include "pipeline/injectors/common.h"

namespace lockstep {
namespace {

class ScheduledScalar final : public Injector {
 public:
  void declare(Options& o) override {
    o.add("out", out_, "The key to write.").required();
    o.add("scheduler", value_, "The number at each step.").required();
  }
  std::vector<std::string> inputs(int64_t /*step*/) const override { return {}; }
  std::vector<std::string> outputs() const override { return {out_}; }
  void run(State& state, const Context& context) const override {
    state.set(out_, value_.at(context.step));
  }

 private:
  std::string out_;
  Scalar value_;
};

class ConstantInjector final : public InOutInjector {
 public:
  void declare(Options& o) override {
    o.add("like", in_, "The key whose shape, type and device to take.").required();
    o.add("out", out_, "The key to write.").required();
    o.add("value", value_, "Every element.");
  }
  void run(State& state, const Context& context) const override {
    const at::Tensor& like = state.tensor(in_);
    const double value = value_.at(context.step);
    if (!like.is_floating_point() && value != std::floor(value)) {
      fail_shape(in_, like, fmt::format("of a floating-point type to hold {}", value));
    }
    state.set(out_, at::full_like(like, value), state.sample_rate(in_));
  }

 private:
  Scalar value_{0};
};

class AddNoise final : public InOutInjector {
 public:
  void declare(Options& o) override {
    InOutInjector::declare(o);
    o.add("scale", scale_, "The noise's factor; a key may hold one for each sample.");
    o.add("mode", mode_, "Draws from N(0, 1) or from [0, 1).").one_of({"normal", "uniform"});
  }
  std::vector<std::string> inputs(int64_t /*step*/) const override {
    return concat_keys({in_}, scale_.keys());
  }

  void run(State& state, const Context& context) const override {
    const at::Tensor& x = state.tensor(in_);
    if (!x.is_floating_point()) fail_shape(in_, x, "of a floating-point type");
    const at::Tensor noise = draw(x, context.key);
    const Value scale = scale_.resolve(state, context.step);
    const at::Tensor noisy =
        scale.is_number() ? x.add(noise, scale.number()) : x + noise * per_sample(scale, x);
    state.set(out_, noisy, state.sample_rate(in_));
  }

 private:
  at::Tensor draw(const at::Tensor& x, Key key) const {
    if (mode_ == "normal") return normal_noise(key, x.sizes(), x.options());
    at::Tensor noise = uniform_noise(key, x.sizes(), x.options());
    // Rounding to half precision turns the highest draws into 1.
    if (x.scalar_type() == at::kHalf) return noise.clamp_max_(1 - 0x1p-11);
    return x.scalar_type() == at::kBFloat16 ? noise.clamp_max_(1 - 0x1p-8) : noise;
  }

  at::Tensor per_sample(const Value& scale, const at::Tensor& x) const {
    if (scale.is_tensor() && scale.tensor().dim() <= x.dim()) {
      at::Tensor factor = scale.tensor().to(x.options());
      while (factor.dim() < x.dim()) factor = factor.unsqueeze(-1);
      if (at::is_expandable_to(factor.sizes(), x.sizes())) return factor;
    }
    fail_input(
        "scale must be a number, or a tensor with the first dimensions of '{}' {}, but is {}", in_,
        format_shape(x.sizes()), scale.describe());
  }

  Argument scale_{1};
  std::string mode_ = "normal";
};

// Draws float32 values for each sample of the micro-batch.
class NoiseSource : public Injector {
 public:
  void declare(Options& o) override {
    o.add("in", in_, "A key whose batch size and device to take, instead of the micro-batch's.");
  }
  std::vector<std::string> inputs(int64_t /*step*/) const override {
    return in_.empty() ? std::vector<std::string>() : std::vector{in_};
  }

 protected:
  at::Tensor normal(const State& state, const Context& context, Key key,
                    std::vector<int64_t> shape) const {
    int64_t samples = context.samples;
    at::Device device = context.device;
    if (!in_.empty()) {
      const at::Tensor& x = state.tensor(in_);
      samples = x.size(checked_dim(in_, x, 0));
      device = x.device();
    }
    shape.insert(shape.begin(), samples);
    return normal_noise(key, shape, at::TensorOptions(device).dtype(at::kFloat));
  }

 private:
  std::string in_;
};

class NoiseInjector final : public NoiseSource {
 public:
  void declare(Options& o) override {
    NoiseSource::declare(o);
    o.add("out", out_, "The key to write.").required();
    o.add("shape", shape_, "The shape of one sample.").required().at_least(1);
  }
  std::vector<std::string> outputs() const override { return {out_}; }
  void run(State& state, const Context& context) const override {
    state.set(out_, normal(state, context, context.key, shape_));
  }

 private:
  std::string out_;
  std::vector<int64_t> shape_;
};

// Draws the latents for the style mixing of Karras, Laine and Aila (2019).
class StyleNoise final : public NoiseSource {
 public:
  void declare(Options& o) override {
    NoiseSource::declare(o);
    o.add("out", out_, "Two keys, or one without brackets that gets both as a list.").required();
    o.add("mix_probability", probability_, "The chance that a sample's two latents differ.");
    o.add("latent_dim", size_, "The length of a latent.").at_least(1);
  }
  void validate() override {
    if (!out_.lone && out_.names.size() != 2) {
      fail_option("out", "must list two keys, but lists {}", out_.names.size());
    }
    if (const auto [low, high] = probability_.range(); low < 0 || high > 1) {
      fail_option("mix_probability", "must lie from 0 to 1, but reaches {}", low < 0 ? low : high);
    }
  }
  std::vector<std::string> outputs() const override { return out_.names; }

  void run(State& state, const Context& context) const override {
    const at::Tensor first = normal(state, context, context.key.fold("first"), {size_});
    const at::Tensor other = normal(state, context, context.key.fold("second"), {size_});
    const at::Tensor coins =
        uniform_noise(context.key.fold("coins"), {first.size(0), 1}, first.options());
    const at::Tensor second = at::where(coins < probability_.at(context.step), other, first);
    out_.assign(state, {first, second}, "stylegan2_noise");
  }

 private:
  OutputKeys out_;
  Scalar probability_{0.9};
  int64_t size_ = 512;
};

class MixAndLabel final : public Injector {
 public:
  void declare(Options& o) override {
    o.add("in", in_, "Two or more keys of one shape.").required();
    o.add("out", out_, "Gets each sample from one of them.").required();
    o.add("out_labels", labels_, "Gets which one, as int64 [B].").required();
  }
  void validate() override {
    if (in_.size() < 2) fail_option("in", "must list two or more keys, but has {}", in_.size());
    if (labels_ == out_) fail_option("out_labels", "must differ from out, but is '{}' too", out_);
  }
  std::vector<std::string> inputs(int64_t /*step*/) const override { return in_; }
  std::vector<std::string> outputs() const override { return {out_, labels_}; }

  void run(State& state, const Context& context) const override {
    const std::vector<at::Tensor> sources = matching_tensors(state, in_);
    const int64_t samples = sources[0].size(checked_dim(in_[0], sources[0], 0));
    std::vector<int64_t> choices;
    for (int64_t b = 0; b < samples; ++b) {
      choices.push_back(Random(context.key.fold(b)).integer(0, std::ssize(in_) - 1));
    }
    const at::Tensor labels = on_device(choices, sources[0].device());
    const at::Tensor mixed = gather_per_sample(at::stack(sources, 1), 1, labels.unsqueeze(1));
    const at::Tensor on_host = at::tensor(choices, at::kLong);
    const State before = state;
    state.set(out_, mixed.squeeze(1), common_sample_rate(state, in_));
    state.set(labels_, labels);
    state.set_host_copy(labels_, on_host);
    if (!before.has_padding()) return;
    state.defer_paddings(out_, [this, before, on_host] { return chosen_padding(before, on_host); });
  }

 private:
  Paddings chosen_padding(const State& before, const at::Tensor& choices) const {
    const at::Tensor& x = before.tensor(in_.front());
    Padding padding;
    for (int64_t dim = 1; dim < x.dim(); ++dim) {
      std::vector<at::Tensor> lengths;
      for (const std::string& key : in_)
        lengths.push_back(before.padding(key).lengths_along(x, dim).cpu());
      padding.set(dim, at::stack(lengths).gather(0, choices.unsqueeze(0))[0], x.size(dim));
    }
    return {padding};
  }

  std::vector<std::string> in_;
  std::string out_;
  std::string labels_;
};

}  // namespace

void register_source_injectors(Registry<Injector>& all) {
  all.add<ScheduledScalar>("scheduled_scalar", "Writes a number that follows a schedule.");
  all.add<ConstantInjector>("constant", "Fills a tensor of another's shape with one value.");
  all.add<AddNoise>("add_noise", "Adds scaled noise to every element.");
  all.add<NoiseInjector>("noise", "Draws a tensor from N(0, 1) for each sample.");
  all.add<StyleNoise>("stylegan2_noise", "Draws two latents a sample, for style mixing.");
  all.add<MixAndLabel>("mix_and_label", "Takes each sample from a random key, and says which.");
}

}  // namespace lockstep
