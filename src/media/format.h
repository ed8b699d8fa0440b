#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "core/error.h"
#include "core/files.h"

namespace lockstep {

enum class MediaKind : uint8_t { kOther, kAudio, kImage, kArray };

/// Formats are grouped by `MediaKind`. Those from AAC to CAF need ffmpeg, and count as audio even
/// if they hold video. GIF and HEIF have no decoder, and are recognised only so that a rejection
/// can name them.
enum class Format : uint8_t {
  kUnknown,
  kWav,  ///< RIFF, RIFX, RF64 and BW64.
  kFlac,
  kMp3,
  kOgg,         ///< Ogg that holds Vorbis, Opus or FLAC.
  kOtherAudio,  ///< AIFF, AU, Wave64 and NIST SPHERE.
  kAac,         ///< AAC in ADTS frames.
  kMp4,         ///< MP4, M4A, MOV and 3GP.
  kMatroska,    ///< MKV and WebM.
  kAvi,
  kCaf,
  kJpeg,
  kPng,
  kWebp,
  kBmp,
  kGif,
  kTiff,
  kHeif,  ///< HEIF and AVIF.
  kNpy,
  kNpz,
  kHdf5,
  kIdx,  ///< IDX, plain or gzipped.
};

/// Tells a file's format by its content alone, of which it reads only a few kilobytes.
Format sniff_format(std::string_view bytes);
Format sniff_format(const InputFile& file);

MediaKind kind_of(Format format);
std::string_view format_name(Format format);  ///< A name for messages, such as "JPEG".

/// Returns the kind that a file's extension claims. It decides only whether a file of unknown
/// content is a damaged item or a stray.
MediaKind kind_by_extension(std::string_view name);

/// Every decoder compares a header's claims with these before it allocates.
struct DecodeLimits {
  int64_t max_pixels = 120'000'000;
  int64_t max_bytes = 2'000'000'000;  ///< The limit for a file, and for its decoded form.
};

/// The limits for a picture in a store, whose size was accepted when it was packed.
inline DecodeLimits limits_for_stored(int64_t height, int64_t width) {
  return {height * width, INT64_MAX};
}

/// Throws an `InputError`, reading "too large: `what` 3 GB, ...", if `bytes` is over the limit.
void check_byte_limit(std::string_view what, double bytes, const DecodeLimits& limits);

/// Reads a whole file. One over the limit is an `InputError` that does not name the file.
std::string read_media(const InputFile& file, const DecodeLimits& limits);

/// Returns `decode` of the opened file, and puts the file's name before any `InputError` from it.
template <class Decode>
auto decode_file(const fs::path& file, const Decode& decode) {
  const InputFile input(file);
  try {
    return decode(input);
  } catch (const InputError& error) {
    fail_input("{}: {}", file.string(), error.what());
  }
}

}  // namespace lockstep
