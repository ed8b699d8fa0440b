#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace lockstep {

/// What a data table's stores added to its options when a run trained on them. Each checkpoint
/// keeps it, so that the run needs no store to name its classes or to prepare an input.
struct TableRecord {
  std::string kind;                  ///< "audio", "image" or "array".
  std::vector<std::string> classes;  ///< The names by label; empty for bare numbers.
  int64_t sample_rate = 0;           ///< The rate of audio; otherwise 0.
  int64_t short_side = 0;            ///< What `pack` shrank the validated pictures to, or 0.
  std::string validation;            ///< A hash of the held-out items; empty if there are none.
};

using TableRecords = std::map<std::string, TableRecord>;

}  // namespace lockstep
