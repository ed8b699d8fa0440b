#pragma once

#include <optional>
#include <string>

#include "config/options.h"
#include "signal/stft.h"

namespace lockstep {

/// The compression applies to a band's energy S, once that is clamped to `MelSettings::floor`.
enum class MelCompression : uint8_t {
  kLog,
  kLog10,
  kUnitDecibels,  ///< (20·log10(S) + 80) / 100, clipped to [0, 1].
  kNone,
};

/// One mel convention in full. The defaults are Tacotron 2's.
struct MelSettings {
  StftSettings stft;
  int64_t sample_rate = 22050;
  int64_t bands = 80;
  double low_hertz = 0;
  double high_hertz = 8000;
  int64_t power = 1;            ///< The filters weigh |X| or |X|².
  double epsilon = 0;           ///< A constant that is added to |X|².
  bool htk_scale = false;       ///< Whether the mel scale is HTK's or Slaney's.
  bool area_normalized = true;  ///< Whether each filter has unit area or peaks at 1.
  MelCompression compression = MelCompression::kLog;
  double floor = 1e-5;
};

/// A preset, and whichever of its settings a recipe overrides.
struct MelOptions {
  std::string preset = "tacotron";
  std::optional<int64_t> sampling_rate;
  std::optional<int64_t> filter_length;
  std::optional<int64_t> hop_length;
  std::optional<int64_t> win_length;
  std::optional<int64_t> n_mel_channels;
  std::optional<double> mel_fmin;
  std::optional<double> mel_fmax;
  std::optional<int64_t> power;
  std::optional<double> epsilon;
  std::optional<std::string> mel_scale;
  std::optional<std::string> filter_norm;
  std::optional<std::string> framing;
  std::optional<std::string> pad_mode;
  std::optional<bool> normalize;
  std::optional<std::string> compression;
  std::optional<double> floor;

  void declare(Options& options);
  void validate() const;
  MelSettings settings() const;
};

/// Returns the triangular filters as float64 [bands, fft_size/2 + 1], on the CPU.
at::Tensor mel_filterbank(const MelSettings& settings);

/// Maps audio [..., L] to [..., bands, frames], with the guarantees of `Stft`. Make it once, from
/// validated options: `MelTransform mel(options.settings())`.
class MelTransform {
 public:
  MelTransform() = default;
  explicit MelTransform(const MelSettings& settings);

  at::Tensor operator()(const at::Tensor& audio) const;
  const MelSettings& settings() const { return settings_; }

  /// Throws `InputError` if `key`, whose rate may be unknown, is audio of another rate.
  void check_rate(const std::string& key, std::optional<int64_t> sample_rate) const;

 private:
  MelSettings settings_;
  Stft stft_;
  ConstantTensor filters_;  ///< The filterbank, without the bins above the highest filter.
};

}  // namespace lockstep
