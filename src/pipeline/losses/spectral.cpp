// Losses that compare two waveforms by their spectra.

#include <ATen/ATen.h>

#include "media/tensor/mel.h"
#include "media/tensor/stft.h"
#include "pipeline/losses/operands.h"

namespace lockstep {
namespace {

class MelLoss final : public Comparison {
 public:
  void declare(Options& options) override {
    Comparison::declare(options);
    criterion_.declare(options);
    options_.declare(options);
  }
  void validate() override {
    options_.validate();
    mel_ = MelTransform(options_.settings());
  }

  at::Tensor compute(const State& state, const Context& /*context*/) const override {
    for (const std::string& key : {fake_, real_}) mel_.check_rate(key, state.sample_rate(key));
    const Operand fake(state, fake_);
    const Operand real(state, real_);
    fake.require_same_shapes(real);
    return fake.sum([&](size_t i) { return criterion_(mel_(fake[i]) - mel_(real[i])); });
  }

 private:
  Criterion criterion_;
  MelOptions options_;
  MelTransform mel_;
};

/// Yamamoto, Song and Kim (2020), whose resolutions are the defaults.
class MultiResolutionStftLoss final : public Comparison {
 public:
  void declare(Options& options) override {
    Comparison::declare(options);
    options.add("filter_lengths", sizes_, "The size of the FFT at each resolution.")
        .at_least(2)
        .at_most(65536);
    options.add("hop_lengths", hops_, "The samples from one frame to the next, at each.")
        .at_least(1);
    options.add("win_lengths", windows_, "The length of the Hann window at each.").at_least(2);
    options
        .add("convergence_weight", convergence_weight_,
             "The factor on the magnitudes' relative error, over the whole micro-batch.")
        .at_least(0);
    options
        .add("magnitude_weight", magnitude_weight_,
             "The factor on the mean absolute error of their logarithms.")
        .at_least(0);
  }

  void validate() override {
    if (sizes_.empty() || hops_.size() != sizes_.size() || windows_.size() != sizes_.size()) {
      fail_option("filter_lengths",
                  "needs one or more entries, and 'hop_lengths' and 'win_lengths' as many, but "
                  "they have {}, {} and {}",
                  sizes_.size(), hops_.size(), windows_.size());
    }
    transforms_.clear();
    for (size_t i = 0; i < sizes_.size(); ++i) {
      if (windows_[i] > sizes_[i]) {
        fail_option("win_lengths", "a window must fit its FFT of {} points, but has {}", sizes_[i],
                    windows_[i]);
      }
      transforms_.emplace_back(
          StftSettings{.fft_size = sizes_[i], .hop = hops_[i], .window = windows_[i]});
    }
  }

  at::Tensor compute(const State& state, const Context& /*context*/) const override {
    const Operand fake(state, fake_);
    const Operand real(state, real_);
    fake.require_same_shapes(real);
    return fake.sum([&](size_t i) {
      std::vector<at::Tensor> terms;
      for (const Stft& stft : transforms_) terms.push_back(distance(stft, fake[i], real[i]));
      return at::stack(terms).mean();
    });
  }

 private:
  at::Tensor distance(const Stft& stft, const at::Tensor& fake, const at::Tensor& real) const {
    constexpr double kLeastPower = 1e-7;  // Keeps inaudible bins from ruling the logarithms.
    const at::Tensor made = stft.power(fake).clamp_min(kLeastPower).sqrt();
    const at::Tensor wanted = stft.power(real).clamp_min(kLeastPower).sqrt();
    return convergence_weight_ * (made - wanted).norm() / wanted.norm() +
           magnitude_weight_ * (made / wanted).log().abs().mean();
  }

  std::vector<int64_t> sizes_{1024, 2048, 512};
  std::vector<int64_t> hops_{120, 240, 50};
  std::vector<int64_t> windows_{600, 1200, 240};
  double convergence_weight_ = 1;
  double magnitude_weight_ = 1;
  std::vector<Stft> transforms_;
};

}  // namespace

void add_spectral_losses(Registry<Loss>& all) {
  all.add<MelLoss>("mel", "The distance between the mel spectrograms of two waveforms.");
  all.add<MultiResolutionStftLoss>(
      "multi_resolution_stft",
      "Spectral convergence plus log-magnitude error of two waveforms, averaged over resolutions.");
}

}  // namespace lockstep
