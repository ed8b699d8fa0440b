#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "media/format.h"

/// Every function here may be called from any thread. Bytes that cannot be decoded are an
/// `InputError` whose message is the reason alone: the caller knows the name.
namespace lockstep {

struct Audio {
  int64_t sample_rate = 0;
  std::vector<float> samples;  ///< Mono samples, whose full scale is ±1.
  int64_t source_channels = 1;
};

/// Float samples may overshoot full scale, as mixes and lossy decoders do, and are kept as they
/// are. Beyond this peak (+18 dB) the file is on another scale, or damaged, and is refused.
inline constexpr float kMaxAudioPeak = 8;

/// Decodes all of a file, and averages its channels. An n-bit integer is divided by 2^(n-1).
/// Truncated, damaged, empty and non-finite audio is an error.
Audio decode_audio(std::string_view bytes, const DecodeLimits& limits = {});

/// Reads and decodes a file, whose name starts any error.
Audio read_audio(const fs::path& file, const DecodeLimits& limits = {});

/// Resamples at soxr's high quality, rounding the length. Audio already at the rate is unchanged.
Audio resample(Audio audio, int64_t sample_rate, const DecodeLimits& limits = {});

enum class WavSamples : uint8_t { kFloat32, kInt16 };

/// The same audio always gives the same bytes. 16-bit samples are rounded and clipped.
std::string encode_wav(const Audio& audio, WavSamples samples = WavSamples::kFloat32);

}  // namespace lockstep
