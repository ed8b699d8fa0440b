#include "signal/mel.h"

#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>
#include <c10/core/InferenceMode.h>
#include <rapidcheck.h>

#include <numbers>

#include "signal/sinc_resampler.h"
#include "support/files.h"
#include "support/golden.h"

namespace lockstep::testing {
namespace {

MelTransform mel_written_as(const std::string& options) {
  return MelTransform(from_toml<MelOptions>(options).settings());
}

at::Tensor sine_at(double hertz, int64_t rate, int64_t length) {
  return (at::arange(length, at::kDouble) * (2 * std::numbers::pi * hertz / rate)).sin();
}

TEST(Stft, MatchesLibTorchForAnyGeometry) {
  EXPECT_TRUE(rc::check([] {
    StftSettings s;
    s.fft_size = 2 * *rc::gen::inRange<int64_t>(1, 40);
    s.window = *rc::gen::inRange<int64_t>(2, s.fft_size + 1);
    s.hop = *rc::gen::inRange<int64_t>(1, s.window + 1);
    s.reflect = *rc::gen::arbitrary<bool>();
    s.framing = *rc::gen::element(Framing::kCenter, Framing::kValid);
    const Stft stft(s);
    const int64_t length = stft.shortest() + *rc::gen::inRange<int64_t>(0, 200);
    const at::Tensor x = golden_tensor("x", {2, length}).to(at::kDouble);
    const at::Tensor expected =
        at::stft(x, s.fft_size, s.hop, s.window, at::hann_window(s.window, at::kDouble),
                 s.framing == Framing::kCenter, s.reflect ? "reflect" : "constant",
                 /*normalized=*/false, /*onesided=*/true, /*return_complex=*/true);
    RC_ASSERT(stft.magnitude(x).sizes().vec() == expected.sizes().vec());
    RC_ASSERT(stft.magnitude(x).allclose(expected.abs(), 1e-10, 1e-12));
  }));
}

TEST(Stft, SameFramingGivesOneFrameAHop) {
  EXPECT_TRUE(rc::check([] {
    const auto size = *rc::gen::inRange<int64_t>(2, 80);
    const auto hop = *rc::gen::inRange<int64_t>(1, size + 1);
    const Stft stft({.fft_size = size, .hop = hop, .window = size, .framing = Framing::kSame});
    const int64_t length = stft.shortest() + *rc::gen::inRange<int64_t>(0, 200);
    RC_ASSERT(stft.power(at::ones({length})).size(-1) == length / hop);
    RC_ASSERT_THROWS_AS(stft.power(at::ones({stft.shortest() - 1})), InputError);
  }));
}

TEST(Mel, FiltersAndTonesMatchLibrosaAndTorchaudio) {
  const at::Tensor tones = 0.5 * sine_at(440, 22050, 4096) + 0.25 * sine_at(3000, 22050, 4096);
  const MelTransform tacotron = mel_written_as("");
  const MelTransform torchaudio = mel_written_as("preset = 'torchaudio'");
  EXPECT_NEAR(mel_filterbank(tacotron.settings()).sum().item<double>(), 3.713688, 1e-6);
  EXPECT_NEAR(mel_filterbank(torchaudio.settings()).sum().item<double>(), 3.714725, 1e-5);
  EXPECT_NEAR(tacotron(tones)[11][8].item<double>(), 1.44280, 1e-3);
  EXPECT_NEAR(tacotron(tones)[0][0].item<double>(), -0.94295, 1e-3);
  EXPECT_NEAR(torchaudio(tones)[15][8].item<double>(), 6.09482, 1e-3);
  EXPECT_NEAR(torchaudio(tones)[0][0].item<double>(), 1.23282, 1e-3);
}

TEST(Mel, HifiGanPresetPadsWithoutCentring) {
  const at::Tensor x = golden_tensor("x", {1, 8192}, 0, 1e-4).to(at::kDouble);
  const MelTransform mel = mel_written_as("preset = 'hifigan'");
  const at::Tensor spectrum =
      at::stft(at::reflection_pad1d(x, {384, 384}), 1024, 256, 1024,
               at::hann_window(1024, at::kDouble), /*center=*/false, "reflect", false, true, true);
  const at::Tensor magnitude = (spectrum.abs().square() + 1e-9).sqrt();
  const at::Tensor expected =
      mel_filterbank(mel.settings()).matmul(magnitude).clamp_min(1e-5).log();
  EXPECT_EQ(format_shape(mel(x).sizes()), "[1, 80, 32]");
  EXPECT_LT(relative_error(mel(x), expected), 1e-12);
  EXPECT_EQ(mel_written_as("")(x).size(-1), 33);
}

TEST(Mel, EachSettingOverridesItsPreset) {
  const at::Tensor x = golden_tensor("x", {3000}).to(at::kDouble);
  const MelTransform linear = mel_written_as(
      "compression = 'none'\nfloor = 0\nfilter_norm = 'peak'\npad_mode = 'zeros'\nmel_fmax = "
      "11025");
  const at::Tensor filters = mel_filterbank(linear.settings());
  EXPECT_TRUE(filters.sum(0).slice(0, 3, 480).allclose(at::ones({1}, at::kDouble)));
  EXPECT_LT(relative_error(linear(x), filters.matmul(Stft({.reflect = false}).magnitude(x))),
            1e-12);
  EXPECT_TRUE(mel_written_as("compression = 'log10'")(x).allclose(mel_written_as("")(x) /
                                                                  std::numbers::ln10));
  EXPECT_EQ(mel_written_as("framing = 'valid'")(x).size(-1), 8);
}

TEST(Mel, AHopAlignedCropHasTheFramesOfItsClipAwayFromItsEdges) {
  const MelTransform mel = mel_written_as("preset = 'flowavenet'");
  const at::Tensor clip = golden_tensor("clip", {1, 20011}, 0, 0.1);
  const at::Tensor whole = mel(clip).narrow(-1, 13, 17);
  const at::Tensor crop = mel(clip.narrow(-1, 13 * 256, 16 * 256));
  ASSERT_EQ(crop.sizes(), whole.sizes());
  EXPECT_LT(relative_error(crop.slice(-1, 2, -2), whole.slice(-1, 2, -2)), 1e-6);
  EXPECT_GT(relative_error(crop, whole), 1e-2);
}

TEST(Mel, SilenceHasAFiniteValueAndGradient) {
  for (const std::string preset : {"tacotron", "torchaudio", "flowavenet", "hifigan"}) {
    const MelTransform mel = mel_written_as("preset = '" + preset + "'");
    const at::Tensor x = at::zeros({1, 2048}).requires_grad_();
    const at::Tensor y = mel(x);
    y.sum().backward();
    EXPECT_NEAR(y.max().item<double>(), preset == "flowavenet" ? 0 : std::log(1e-5), 1e-6);
    EXPECT_TRUE(x.grad().isfinite().all().item<bool>()) << preset;
  }
}

TEST(Mel, IgnoresAutocastAndSurvivesInferenceMode) {
  const at::Tensor x = golden_tensor("x", {2, 2048});
  const MelTransform mel = mel_written_as("");
  const SincResampler resample(3, 2);
  at::Tensor first;
  {
    const c10::InferenceMode inference;
    at::autocast::set_autocast_enabled(at::kCPU, true);
    first = mel(resample(x));
    at::autocast::set_autocast_enabled(at::kCPU, false);
  }
  const at::Tensor second = mel(resample(x.requires_grad_()));
  second.sum().backward();
  EXPECT_TRUE(first.equal(second.detach()));
  EXPECT_EQ(mel(x.to(at::kBFloat16)).scalar_type(), at::kFloat);
}

TEST(Mel, RefusesSettingsThatCannotWork) {
  EXPECT_INPUT_ERROR(mel_written_as("sampling_rate = 8000"), "mel_fmax: must be at most half");
  EXPECT_INPUT_ERROR(mel_written_as("filter_length = 512"), "win_length: must be at most");
  EXPECT_INPUT_ERROR(mel_written_as("hop_length = 2000"), "hop_length: must be at most");
  EXPECT_INPUT_ERROR(mel_written_as("mel_fmin = 8000"), "must be below mel_fmax");
  EXPECT_INPUT_ERROR(mel_written_as("floor = 0"), "before a logarithm");
  EXPECT_INPUT_ERROR(mel_written_as("n_mel_channels = 400"), "is empty");
}

TEST(Mel, AcceptsExactlyTheFilterbanksWithNoEmptyBand) {
  EXPECT_TRUE(rc::check([] {
    MelOptions options;
    options.preset = *rc::gen::element<std::string>("tacotron", "torchaudio", "flowavenet");
    options.n_mel_channels = *rc::gen::resize(100, rc::gen::inRange<int64_t>(1, 400));
    if (mel_filterbank(options.settings()).amax(1).min().item<double>() > 0) {
      options.validate();
    } else {
      RC_ASSERT_THROWS_AS(options.validate(), InputError);
    }
  }));
}

// The definition, with every pair of an output and an input sample in one matrix.
at::Tensor resampled_by_definition(const at::Tensor& x, int64_t from, int64_t to) {
  const double cutoff = 0.99 * static_cast<double>(std::min(from, to));
  const at::Tensor out = at::arange(((x.size(0) * to) + from - 1) / from, at::kDouble) / to;
  const at::Tensor u = cutoff * (at::arange(x.size(0), at::kDouble) / from - out.unsqueeze(1));
  const at::Tensor weights = u.sinc() * (u * std::numbers::pi / 12).cos().square() * (u.abs() < 6);
  return weights.mv(x) * cutoff / from;
}

TEST(SincResampler, FollowsItsDefinitionForAnyRates) {
  EXPECT_TRUE(rc::check([] {
    const auto rates =
        rc::gen::oneOf(rc::gen::inRange<int64_t>(1, 13), rc::gen::element<int64_t>(8, 16, 24, 48));
    const int64_t from = *rates;
    const int64_t to = *rc::gen::distinctFrom(rates, from);
    const at::Tensor x = golden_tensor("x", {*rc::gen::inRange<int64_t>(1, 60)}).to(at::kDouble);
    RC_ASSERT(relative_error(SincResampler(from, to)(x), resampled_by_definition(x, from, to)) <
              1e-11);
  }));
}

TEST(SincResampler, TakesRatesWithNoCommonFactor) {
  const at::Tensor x = golden_tensor("x", {500}).to(at::kDouble);
  for (const auto& [from, to] : {std::pair{22050, 22051}, std::pair{44101, 16000}}) {
    EXPECT_LT(relative_error(SincResampler(from, to)(x), resampled_by_definition(x, from, to)),
              1e-11);
  }
}

TEST(SincResampler, MatchesTorchaudioAndCountsInIntegers) {
  const at::Tensor ramp = at::arange(8, at::kDouble);
  const at::Tensor halved = at::tensor({0.1318, 2.0665, 3.7950, 6.5047}, at::kDouble);
  EXPECT_TRUE(SincResampler(2, 1)(ramp).allclose(halved, 0, 1e-4));
  EXPECT_TRUE(SincResampler(16000, 16000)(ramp).is_same(ramp));
  EXPECT_EQ(SincResampler(441, 160)(at::zeros({1'000'064})).size(0), 362'836);
}

TEST(SincResampler, ItsOvershootIsNoTroubleForAMel) {
  const at::Tensor square = SincResampler(16000, 22050)(sine_at(210, 16000, 4000).sign());
  EXPECT_GT(square.max().item<double>(), 1.1);
  EXPECT_TRUE(mel_written_as("")(square).isfinite().all().item<bool>());
}

}  // namespace
}  // namespace lockstep::testing
