#pragma once

#include <string>
#include <variant>
#include <vector>

#include "media/array.h"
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

/// Makes an item of the bytes of an audio or picture file. A bad one is an `InputError`.
Converted convert_encoded(std::string bytes, const PackOptions& options);
Converted convert_array(Array array);

}  // namespace lockstep
