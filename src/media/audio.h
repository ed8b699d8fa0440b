#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "media/format.h"

/// Every function here may be called from any thread. Bytes that cannot be decoded are an
/// `InputError` whose message is the reason alone: the caller knows the name.
namespace lockstep {

struct Audio {
  int64_t sample_rate = 0;
  std::vector<float> samples;  ///< The shape is [channels, frames], and full scale is ±1.
  int64_t source_channels = 1;
  int64_t channels = 1;

  int64_t frames() const { return std::ssize(samples) / channels; }
};

/// Float samples may overshoot full scale, as mixes and lossy decoders do, and are kept as they
/// are. Beyond this peak (+18 dB) the file is on another scale, or damaged, and is refused.
inline constexpr float kMaxAudioPeak = 8;

/// Decodes all of a file. For one channel, the file's are averaged. For more, it must have as many,
/// or one, which is copied to each. An n-bit integer is divided by 2^(n-1). Truncated, damaged,
/// empty and non-finite audio is an error. Containers of video and AAC need ffmpeg (ffmpeg.h).
Audio decode_audio(std::string_view bytes, const DecodeLimits& limits = {}, int64_t channels = 1);
/// Does the same, but leaves a container on the disk, so that only its sound counts as its size.
Audio decode_audio(const InputFile& file, const DecodeLimits& limits = {}, int64_t channels = 1);

using AudioSink = std::function<void(std::span<const float> interleaved, int64_t sample_rate)>;

/// Decodes as `decode_audio` does, but hands the samples over in blocks of some thousands of frames
/// and keeps none, so there is no limit on their number.
void decode_audio_blocks(std::string_view bytes, int64_t channels, const AudioSink& take);

/// Reads and decodes a file, whose name starts any error.
Audio read_audio(const fs::path& file, const DecodeLimits& limits = {}, int64_t channels = 1);

/// Gives audio that many channels, by the rule of `decode_audio`.
Audio with_channels(Audio audio, int64_t channels);

/// Copies `duration` seconds from `offset`, or all from there, both rounded to whole samples. Since
/// manifests round their times, a segment may overshoot the end by 0.1 s, and is then cut there.
Audio audio_segment(const Audio& whole, double offset, std::optional<double> duration);

/// Resamples at soxr's high quality, rounding the length. Audio already at the rate is unchanged.
Audio resample(Audio audio, int64_t sample_rate, const DecodeLimits& limits = {});

enum class WavSamples : uint8_t { kFloat32, kInt16 };

/// The same audio always gives the same bytes. 16-bit samples are rounded and clipped.
std::string encode_wav(const Audio& audio, WavSamples samples = WavSamples::kFloat32);

}  // namespace lockstep
