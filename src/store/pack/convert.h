#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "media/array.h"
#include "media/audio.h"
#include "store/pack/pack.h"

namespace lockstep {

/// A file that is not meant as an item.
struct Stray {};

/// What became of one entry.
struct Converted {
  std::variant<Stray, Reject, PackedItem> result;
  int64_t sample_rate = 0;           ///< The rate of an audio item.
  std::vector<std::string> tallies;  ///< What `inspect` counts it among.
};

// Bad input is an `InputError` whose message is the reason alone. Any thread may call these.

/// Makes an item of the bytes of an audio, picture or mask file.
Converted convert_encoded(std::string bytes, const PackOptions& options);
/// Does the same for a file, which may be a video that is larger than the limit on items.
Converted convert_media_file(const fs::path& file, const PackOptions& options);
Converted convert_array(Array array);

/// Decodes all of a file at its own rate, so that several segments can be cut from it.
Audio decode_for_packing(const fs::path& file, const PackOptions& options);
/// Makes an item of a segment, in seconds, by the rules of `audio_segment`.
Converted convert_segment(const Audio& whole, double offset, std::optional<double> duration,
                          const PackOptions& options);

}  // namespace lockstep
