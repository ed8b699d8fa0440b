#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "core/files.h"
#include "media/audio.h"

struct soxr;

/// Audio of any length in bounded memory, with the values that media/audio.h gives for the whole.
namespace lockstep {

/// Decodes a file, whose name starts any error, and hands over blocks of interleaved frames, mixed
/// to `channels`. Damage may be found only after some blocks have been handed over.
void stream_audio_file(const fs::path& file, int64_t channels, const AudioSink& take);

/// Resamples interleaved frames as they come, and hands the results to `take`.
class StreamResampler {
 public:
  StreamResampler(int64_t from_rate, int64_t to_rate, int64_t channels,
                  std::function<void(std::span<const float>)> take);

  void add(std::span<const float> interleaved);
  /// Hands over the rest, up to the rounded length that `resample` gives.
  void finish();

 private:
  /// Returns the frames that came out. Null `input` drains the filter.
  size_t process(const float* input, size_t frames, size_t* used, size_t room);

  double from_rate_;
  double to_rate_;
  size_t channels_;
  std::function<void(std::span<const float>)> take_;
  std::unique_ptr<soxr, void (*)(soxr*)> filter_;  // It is null if the rates are equal.
  std::vector<float> block_;
  size_t frames_in_ = 0;
  size_t frames_out_ = 0;
};

}  // namespace lockstep
