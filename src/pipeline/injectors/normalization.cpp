// Injectors that shift and scale.

#include <ATen/ATen.h>

#include "pipeline/injectors/common.h"
#include "pipeline/injectors/number_file.h"
#include "pipeline/scalar.h"
#include "signal/constant_tensor.h"

namespace lockstep {
namespace {

enum class Scaling : uint8_t { kNormalize, kDenormalize };

template <class Factor>
at::Tensor shift_and_scale(const at::Tensor& x, const Factor& shift, const Factor& scale,
                           Scaling way) {
  return way == Scaling::kNormalize ? (x - shift) / scale : x * scale + shift;
}

// Reshapes one value for each channel to broadcast against `x` [B, C, ...].
at::Tensor per_channel(const at::Tensor& values, const at::Tensor& x) {
  return along_dim(values.unsqueeze(0), x, 1);
}

class NormalizeInjector final : public UnaryInjector {
 public:
  explicit NormalizeInjector(Scaling way) : way_(way) {}

  void declare(Options& o) override {
    UnaryInjector::declare(o);
    o.add("shift", shift_, "One value, or one for each channel.");
    o.add("scale", scale_, "One value, or one for each channel.");
  }
  void validate() override {
    if (shift_.empty() || scale_.empty()) {
      fail_option(shift_.empty() ? "shift" : "scale", "must hold a value, but is empty");
    }
    if (shift_.size() > 1 && scale_.size() > 1 && shift_.size() != scale_.size()) {
      fail_option("scale", "must have {} values, as shift does, but has {}", shift_.size(),
                  scale_.size());
    }
    for (const Scalar& scale : scale_) {
      if (way_ == Scaling::kNormalize && scale.range().low <= 0 && scale.range().high >= 0) {
        fail_option("scale", "is a divisor, and must never be 0 or pass through it");
      }
    }
  }

 private:
  at::Tensor apply(const at::Tensor& x, const Context& context) const override {
    const auto channels = static_cast<int64_t>(std::max(shift_.size(), scale_.size()));
    if (channels == 1) {
      return shift_and_scale(x, shift_[0].at(context.step), scale_[0].at(context.step), way_);
    }
    if (x.dim() < 2 || x.size(1) != channels) {
      fail_shape(in_, x, fmt::format("[B, {}, ...], a channel for each listed value", channels));
    }
    const auto values = [&](const std::vector<Scalar>& scalars) {
      std::vector<double> now;
      for (const Scalar& scalar : scalars) now.push_back(scalar.at(context.step));
      return per_channel(on_device(now, x.device()).to(at::result_type(x, 1.0)), x);
    };
    return shift_and_scale(x, values(shift_), values(scale_), way_);
  }

  Scaling way_;
  std::vector<Scalar> shift_ = {Scalar(0)};
  std::vector<Scalar> scale_ = {Scalar(1)};
};

class FrequencyBinNormalize final : public UnaryInjector {
 public:
  explicit FrequencyBinNormalize(Scaling way) : way_(way) {}

  void declare(Options& o) override {
    UnaryInjector::declare(o);
    o.add("stats_of", stats_of_,
          "Borrows the statistics of the frequency_bin_normalize that writes this key.");
    o.add("stats_file", file_,
          "Takes them from an NPY file [2, bins], or `shift` and `scale` in a safetensors file.");
    o.add("min_scale", min_scale_, "The least scale, which keeps a constant bin finite.").above(0);
  }
  void validate() override {
    if (file_.given() && !stats_of_.empty()) fail_input("give stats_of or stats_file, not both");
    if (way_ == Scaling::kDenormalize && needs_statistics()) {
      fail_input("needs stats_of or stats_file, to know what to undo");
    }
    if (!file_.given()) return;
    if (const auto least = file_.rows()[1].min().item<double>(); least < 0) {
      fail_option("stats_file", "must hold no negative scale, but holds {}", least);
    }
    set_shift_and_scale(file_.rows()[0], file_.rows()[1]);
  }

  bool needs_statistics() const override { return !file_.given() && stats_of_.empty(); }

  // Returns [3, bins]: the count, the sum and the sum of squares.
  at::Tensor measure(const State& state) const override {
    const Padding padding = state.padding(in_);
    const at::Tensor x = checked(state.tensor(in_)).detach().to(at::kDouble);
    const auto by_bin = [&](const at::Tensor& values) {
      return padding.fill(values).transpose(0, 1).flatten(1).sum(1);
    };
    return at::stack({by_bin(at::ones_like(x)), by_bin(x), by_bin(x.square())}).cpu();
  }

  void set_statistics(const std::function<at::Tensor(const std::string&)>& totals) override {
    if (file_.given()) return;
    const at::Tensor total = totals(source());
    if (!total.defined() || total.dim() != 2 || total.size(0) != 3) fail_unmeasured();
    const at::Tensor moments = (total / total[0]).cpu();
    if (!moments.isfinite().all().item<bool>()) {
      fail_input("the statistics of '{}' are not finite: its data holds NaN or infinity", source());
    }
    set_shift_and_scale(moments[1], (moments[2] - moments[1].square()).clamp_min(0).sqrt());
  }

 private:
  const std::string& source() const { return stats_of_.empty() ? out_ : stats_of_; }

  [[noreturn]] void fail_unmeasured() const {
    fail_input(
        "no statistics were measured for '{}'; stats_of must name the out of one "
        "frequency_bin_normalize that measures its own in a phase, or else give a stats_file",
        source());
  }

  at::Tensor checked(const at::Tensor& x) const {
    if (x.dim() != 3 || !x.is_floating_point()) fail_shape(in_, x, "floats [B, bins, frames]");
    return x;
  }

  void set_shift_and_scale(const at::Tensor& shift, const at::Tensor& scale) {
    statistics_ = ConstantTensor(at::stack({shift, scale.clamp_min(min_scale_)}).unsqueeze(2));
  }

  at::Tensor apply(const at::Tensor& x, const Context& /*context*/) const override {
    if (!statistics_.defined()) fail_unmeasured();
    const at::Tensor values = at_least_float32(checked(x));
    const at::Tensor statistics = statistics_.like(values);
    if (x.size(1) != statistics.size(1)) {
      fail_shape(in_, x, fmt::format("[B, {}, frames], as its statistics are", statistics.size(1)));
    }
    return shift_and_scale(values, statistics[0], statistics[1], way_);
  }

  Scaling way_;
  std::string stats_of_;
  NumberFile file_{std::vector<std::string>{"shift", "scale"}};
  double min_scale_ = 1e-3;
  ConstantTensor statistics_;  // The shift and the scale, as [2, bins, 1].
};

}  // namespace

void register_normalization_injectors(Registry<Injector>& all) {
  all.add<NormalizeInjector>("normalize", "Gives (x - shift) / scale.", Scaling::kNormalize);
  all.add<NormalizeInjector>("denormalize", "Gives x · scale + shift.", Scaling::kDenormalize);
  all.add<FrequencyBinNormalize>(
      "frequency_bin_normalize",
      "Standardises each bin of [B, bins, frames], by default with the training data's statistics.",
      Scaling::kNormalize);
  all.add<FrequencyBinNormalize>("frequency_bin_denormalize", "Undoes frequency_bin_normalize.",
                                 Scaling::kDenormalize);
}

}  // namespace lockstep
