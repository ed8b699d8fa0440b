#include "signal/mel.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <vector>

#include "core/tensor/full_precision.h"

namespace lockstep {
namespace {

// Slaney's scale (Auditory Toolbox, 1998) is linear up to 1 kHz, which is 15 mel.
double hertz_to_mel(double hertz, bool htk) {
  if (htk) return 2595 * std::log10(1 + (hertz / 700));
  return hertz < 1000 ? 3 * hertz / 200 : 15 + (27 * std::log(hertz / 1000) / std::log(6.4));
}

double mel_to_hertz(double mel, bool htk) {
  if (htk) return 700 * (std::pow(10, mel / 2595) - 1);
  return mel < 15 ? 200 * mel / 3 : 1000 * std::pow(6.4, (mel - 15) / 27);
}

// Filter m rises from edge m to edge m + 1, and falls to edge m + 2.
std::vector<double> mel_edges(const MelSettings& s) {
  const double low = hertz_to_mel(s.low_hertz, s.htk_scale);
  const double high = hertz_to_mel(s.high_hertz, s.htk_scale);
  std::vector<double> edges;
  for (int64_t i = 0; i < s.bands + 2; ++i) {
    const double fraction = static_cast<double>(i) / static_cast<double>(s.bands + 1);
    edges.push_back(mel_to_hertz(std::lerp(low, high, fraction), s.htk_scale));
  }
  return edges;
}

double hertz_per_bin(const MelSettings& s) {
  return static_cast<double>(s.sample_rate) / static_cast<double>(s.stft.fft_size);
}

MelSettings mel_preset(const std::string& name) {
  MelSettings s;
  if (name == "torchaudio") {
    s.power = 2;
    s.htk_scale = true;
  } else if (name == "flowavenet") {
    s.power = 2;
    s.low_hertz = 125;
    s.high_hertz = 7600;
    s.compression = MelCompression::kUnitDecibels;
    s.floor = 1e-4;
  } else if (name == "hifigan") {
    s.stft.framing = Framing::kSame;
    s.epsilon = 1e-9;
  }
  return s;
}

// The names are in the order of their enumerations.
const std::vector<std::string> kFramingNames = {"center", "same", "valid"};
const std::vector<std::string> kCompressionNames = {"log", "log10", "unit_db", "none"};

template <class Enum>
Enum enum_named(const std::vector<std::string>& names, const std::string& name) {
  return static_cast<Enum>(std::ranges::find(names, name) - names.begin());
}

}  // namespace

void MelOptions::declare(Options& o) {
  o.add("preset", preset, "The convention that gives every setting below its default.")
      .one_of({"tacotron", "torchaudio", "flowavenet", "hifigan"});
  o.add("sampling_rate", sampling_rate, "The rate of the audio, in hertz.").at_least(1);
  o.add("filter_length", filter_length, "The size of the FFT.").at_least(2).at_most(65536);
  o.add("hop_length", hop_length, "The samples from one frame to the next.").at_least(1);
  o.add("win_length", win_length, "The length of the periodic Hann window.").at_least(2);
  o.add("n_mel_channels", n_mel_channels, "The number of bands.").at_least(1).at_most(4096);
  o.add("mel_fmin", mel_fmin, "Where the lowest filter starts, in hertz.").at_least(0);
  o.add("mel_fmax", mel_fmax, "Where the highest filter ends, in hertz.").above(0);
  o.add("power", power, "The filters weigh magnitudes (1) or powers (2).").at_least(1).at_most(2);
  o.add("epsilon", epsilon, "Added to each bin's squared magnitude.").at_least(0);
  o.add("mel_scale", mel_scale, "The formula for mels.").one_of({"slaney", "htk"});
  o.add("filter_norm", filter_norm, "Whether each filter has unit area or unit height.")
      .one_of({"area", "peak"});
  o.add("framing", framing,
        "L samples give 1 + L/hop frames (center), L/hop (same), or those that need no padding.")
      .one_of(kFramingNames);
  o.add("pad_mode", pad_mode, "What lies beyond the audio's ends.").one_of({"reflect", "zeros"});
  o.add("normalize", normalize, "Scales the window to unit energy.");
  o.add("compression", compression,
        "What is taken of a band's sum S; unit_db is (20 log10 S + 80) / 100, clipped to [0, 1].")
      .one_of(kCompressionNames);
  o.add("floor", floor, "The least value of S before compression.").at_least(0);
}

MelSettings MelOptions::settings() const {
  MelSettings s = mel_preset(preset);
  s.sample_rate = sampling_rate.value_or(s.sample_rate);
  s.stft.fft_size = filter_length.value_or(s.stft.fft_size);
  s.stft.hop = hop_length.value_or(s.stft.hop);
  s.stft.window = win_length.value_or(s.stft.window);
  s.stft.normalized = normalize.value_or(s.stft.normalized);
  s.bands = n_mel_channels.value_or(s.bands);
  s.low_hertz = mel_fmin.value_or(s.low_hertz);
  s.high_hertz = mel_fmax.value_or(s.high_hertz);
  s.power = power.value_or(s.power);
  s.epsilon = epsilon.value_or(s.epsilon);
  s.floor = floor.value_or(s.floor);
  if (mel_scale) s.htk_scale = *mel_scale == "htk";
  if (filter_norm) s.area_normalized = *filter_norm == "area";
  if (pad_mode) s.stft.reflect = *pad_mode == "reflect";
  if (framing) s.stft.framing = enum_named<Framing>(kFramingNames, *framing);
  if (compression) s.compression = enum_named<MelCompression>(kCompressionNames, *compression);
  return s;
}

void MelOptions::validate() const {
  const MelSettings s = settings();
  if (s.stft.window > s.stft.fft_size) {
    fail_option("win_length", "must be at most filter_length ({}), but is {}", s.stft.fft_size,
                s.stft.window);
  }
  if (s.stft.hop > s.stft.window) {
    fail_option("hop_length", "must be at most win_length ({}), or samples go unheard, but is {}",
                s.stft.window, s.stft.hop);
  }
  const double nyquist = static_cast<double>(s.sample_rate) / 2;
  if (s.high_hertz > nyquist) {
    fail_option("mel_fmax", "must be at most half the sampling rate ({} Hz), but is {}", nyquist,
                s.high_hertz);
  }
  if (s.low_hertz >= s.high_hertz) {
    fail_option("mel_fmin", "must be below mel_fmax ({}), but is {}", s.high_hertz, s.low_hertz);
  }
  if (s.floor < 1e-37 && s.compression != MelCompression::kNone) {
    fail_option("floor", "must be at least 1e-37 before a logarithm, but is {}", s.floor);
  }
  const std::vector<double> edges = mel_edges(s);
  const double spacing = hertz_per_bin(s);
  for (int64_t band = 0; band < s.bands; ++band) {
    if ((std::floor(edges[band] / spacing) + 1) * spacing < edges[band + 2]) continue;
    fail_option("n_mel_channels",
                "with {} bands, band {} ({:.1f} to {:.1f} Hz) is empty, since the FFT's bins lie "
                "{:.1f} Hz apart; use fewer bands or a larger filter_length",
                s.bands, band, edges[band], edges[band + 2], spacing);
  }
}

at::Tensor mel_filterbank(const MelSettings& settings) {
  const at::Tensor edges = at::tensor(mel_edges(settings), at::kDouble).unsqueeze(1);
  const at::Tensor start = edges.narrow(0, 0, settings.bands);
  const at::Tensor peak = edges.narrow(0, 1, settings.bands);
  const at::Tensor end = edges.narrow(0, 2, settings.bands);
  const at::Tensor hertz =
      at::arange((settings.stft.fft_size / 2) + 1, at::kDouble) * hertz_per_bin(settings);
  const at::Tensor triangles =
      at::minimum((hertz - start) / (peak - start), (end - hertz) / (end - peak)).clamp_min(0);
  return settings.area_normalized ? triangles * 2 / (end - start) : triangles;
}

MelTransform::MelTransform(const MelSettings& settings)
    : settings_(settings), stft_(settings.stft) {
  const auto bins = static_cast<int64_t>(settings.high_hertz / hertz_per_bin(settings)) + 1;
  filters_ = ConstantTensor(mel_filterbank(settings).slice(1, 0, bins).contiguous());
}

at::Tensor MelTransform::operator()(const at::Tensor& audio) const {
  const FullPrecision no_autocast;
  const int64_t bins = filters_.values().size(1);
  at::Tensor spectrum;
  if (settings_.epsilon > 0) {
    spectrum = (stft_.power(audio, bins) + settings_.epsilon).pow(0.5 * settings_.power);
  } else {
    spectrum = settings_.power == 2 ? stft_.power(audio, bins) : stft_.magnitude(audio, bins);
  }
  // Frames are the rows in memory, so that the whole batch is one matrix product.
  at::Tensor sums = at::linear(spectrum.transpose(-1, -2), filters_.like(spectrum))
                        .transpose(-1, -2)
                        .contiguous()
                        .clamp_min(settings_.floor);
  switch (settings_.compression) {
    case MelCompression::kLog:
      return sums.log();
    case MelCompression::kLog10:
      return sums.log10();
    case MelCompression::kUnitDecibels:
      return sums.log().mul_(0.2 / std::numbers::ln10).add_(0.8).clamp(0, 1);
    case MelCompression::kNone:
      break;
  }
  return sums;
}

void MelTransform::check_rate(const std::string& key, std::optional<int64_t> sample_rate) const {
  if (!sample_rate || *sample_rate == settings_.sample_rate) return;
  fail_input(
      "'{}' is audio of {} Hz, but the mel settings are for {} Hz; set sampling_rate = {}, or "
      "resample the audio",
      key, *sample_rate, settings_.sample_rate, *sample_rate);
}

}  // namespace lockstep
