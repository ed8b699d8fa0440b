#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "core/files.h"

namespace lockstep {

enum class MediaKind : uint8_t { kOther, kAudio, kImage, kArray };

/// What a file holds, grouped by kind. Those marked "named only" have no decoder, and are known
/// so that a rejection can name them.
enum class Format : uint8_t {
  kUnknown,
  kWav,  ///< RIFF, RIFX, RF64 and BW64.
  kFlac,
  kMp3,
  kOgg,         ///< Vorbis, Opus or FLAC inside.
  kOtherAudio,  ///< AIFF, AU, Wave64 and NIST SPHERE.
  kAac,         ///< Named only.
  kJpeg,
  kPng,
  kWebp,
  kBmp,
  kGif,   ///< Named only.
  kTiff,  ///< Named only.
  kHeif,  ///< Named only; AVIF too.
  kNpy,
  kNpz,
  kHdf5,
  kIdx,  ///< Plain or gzipped.
};

/// The format of a file's bytes, told by content alone.
Format sniff_format(std::string_view bytes);
/// The same, reading only a few kilobytes.
Format sniff_format(const InputFile& file);

MediaKind kind_of(Format format);
std::string_view format_name(Format format);  // "JPEG"

/// What a file's extension, in either case, claims. It decides only whether a file of unknown
/// content is a damaged item or a stray.
MediaKind kind_by_extension(std::string_view name);

/// Every decoder compares a header's claims with these before it allocates.
struct DecodeLimits {
  int64_t max_pixels = 120'000'000;
  int64_t max_bytes = 2'000'000'000;  ///< Of one file, and of what it decodes to.
};

/// An `InputError`, reading "too large: `what` 3 GB, ...", if `bytes` is over the limit.
void check_byte_limit(std::string_view what, double bytes, const DecodeLimits& limits);

/// A whole file, or an `InputError` if it is over the limit. The message does not name the file.
std::string read_media(const InputFile& file, const DecodeLimits& limits);

}  // namespace lockstep
