#pragma once

#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "media/audio.h"
#include "media/bytes.h"

/// These are the decoders behind `decode_audio`.
namespace lockstep {

/// Every decoder sends its samples to a `Downmix`, which checks them and gives them the wanted
/// number of channels. It keeps them, unless it has a `sink` to hand them to.
class Downmix {
 public:
  Downmix(const DecodeLimits& limits, int64_t channels, AudioSink sink = {})
      : limits_(limits), audio_{.channels = channels}, sink_(std::move(sink)) {}

  /// Checks a length that a header states, before any time is spent on it.
  void expect(uint64_t frames) const;
  void add(std::span<const float> interleaved, int64_t channels, int64_t sample_rate);
  int64_t frames() const { return frames_; }
  const DecodeLimits& limits() const { return limits_; }
  Audio finish();

 private:
  DecodeLimits limits_;
  Audio audio_;  ///< Its samples are interleaved until `finish`.
  AudioSink sink_;
  int64_t frames_ = 0;
};

void decode_wav(std::string_view bytes, Downmix& out);
void decode_flac(std::string_view bytes, bool in_ogg, Downmix& out);
void decode_mp3(std::string_view bytes, Downmix& out);
void decode_ogg(std::string_view bytes, Downmix& out);
/// Decodes AIFF, AU, Wave64 and SPHERE.
void decode_other_audio(std::string_view bytes, Downmix& out);
/// Trusts the file to be whole, as libsndfile does.
void decode_with_sndfile(std::string_view bytes, Downmix& out);
/// Decodes whole frames that have no header. `format` is libsndfile's subtype and byte order.
void decode_raw_samples(std::string_view bytes, int format, int64_t channels, int64_t sample_rate,
                        Downmix& out);

}  // namespace lockstep
