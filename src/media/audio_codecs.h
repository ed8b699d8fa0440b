#pragma once

#include <algorithm>
#include <cstring>
#include <span>
#include <string_view>

#include "media/audio.h"

/// These are the decoders behind `decode_audio`.
namespace lockstep {

/// Every decoder sends its samples to a `Downmix`, which checks them and averages their channels.
class Downmix {
 public:
  explicit Downmix(const DecodeLimits& limits) : limits_(limits) {}

  /// Checks a length that a header states, before any time is spent on it.
  void expect(uint64_t frames) const;
  void add(std::span<const float> interleaved, int64_t channels, int64_t sample_rate);
  int64_t frames() const { return std::ssize(audio_.samples); }
  Audio finish();

 private:
  DecodeLimits limits_;
  Audio audio_;
};

/// A file in memory, for libraries that read through callbacks.
struct MemoryFile {
  std::string_view bytes;
  int64_t position = 0;

  int64_t read(void* out, int64_t count) {
    count = std::min(count, std::ssize(bytes) - position);
    if (count <= 0) return 0;
    std::memcpy(out, bytes.data() + position, count);
    position += count;
    return count;
  }

  /// Moves the position as `lseek` does, and returns it or -1.
  int64_t seek(int64_t offset, int whence) {
    const int64_t base = whence == SEEK_SET ? 0 : whence == SEEK_CUR ? position : std::ssize(bytes);
    if (offset < -base || offset > INT64_MAX - base) return -1;
    return position = base + offset;
  }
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
