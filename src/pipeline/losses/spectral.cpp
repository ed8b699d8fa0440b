// Losses that compare two waveforms by their spectra.

#include <ATen/ATen.h>

#include <numeric>

#include "pipeline/losses/operands.h"
#include "pipeline/padded_audio.h"
#include "signal/mel.h"
#include "signal/stft.h"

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

  Terms compute(const State& state, const Context& /*context*/) const override {
    for (const std::string& key : {fake_, real_}) mel_.check_rate(key, state.sample_rate(key));
    const auto [fake, real] = operands(state);
    return fake.terms([&](size_t i) {
      const PaddedFrames frames(mel_.settings().stft, real[i], real.padding(i));
      return criterion_(frames(fake[i], mel_) - frames(real[i], mel_), frames.result_padding());
    });
  }

 private:
  Criterion criterion_;
  MelOptions options_;
  MelTransform mel_;
};

/// The STFT loss of Yamamoto, Song and Kim (2020), whose resolutions are the defaults.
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
             "The factor on the relative error of each sample's magnitudes.")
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
      transforms_.emplace_back(resolution(i));
    }
  }

  Terms compute(const State& state, const Context& /*context*/) const override {
    const auto [fake, real] = operands(state);
    Terms terms;
    for (size_t i = 0; i < fake.tensors.size(); ++i) {
      // A lone waveform is a batch of one.
      const auto batch = [](const at::Tensor& x) { return x.dim() == 1 ? x.unsqueeze(0) : x; };
      for (size_t r = 0; r < transforms_.size(); ++r)
        add_distances(r, batch(fake[i]), batch(real[i]), real.padding(i), terms);
    }
    return terms;
  }

 private:
  StftSettings resolution(size_t r) const {
    return {.fft_size = sizes_[r], .hop = hops_[r], .window = windows_[r]};
  }

  void add_distances(size_t r, const at::Tensor& fake, const at::Tensor& real,
                     const Padding& padding, Terms& terms) const {
    constexpr double kLeastPower = 1e-7;  // Keeps inaudible bins from ruling the logarithms.
    const auto magnitudes = [&](const at::Tensor& audio) {
      return transforms_[r].power(audio).clamp_min(kLeastPower).sqrt();
    };
    const PaddedFrames frames(resolution(r), real, padding);
    const at::Tensor made = frames(fake, magnitudes);
    const at::Tensor wanted = frames(real, magnitudes);

    std::vector<int64_t> dims(made.dim() - 1);
    std::iota(dims.begin(), dims.end(), 1);
    const auto norms = [&](const at::Tensor& x) {
      return at::linalg_vector_norm(frames.result_padding().fill(x), 2, dims);
    };
    const double fraction = 1 / static_cast<double>(transforms_.size());
    terms.push_back({(norms(made - wanted) / norms(wanted)).mean(), Count::of(real.size(0)),
                     convergence_weight_ * fraction});
    terms.push_back(frames.result_padding().mean((made / wanted).log().abs()));
    terms.back().weight = magnitude_weight_ * fraction;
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
