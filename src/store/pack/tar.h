#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/files.h"

/// Tars in WebDataset's layout. A member is only ever read from the tar, by its place there, so its
/// name never becomes a path.
namespace lockstep {

struct TarMember {
  std::string suffix;  ///< What follows the first dot of its file name: "jpg" or "seg.png".
  uint64_t start = 0;
  int64_t size = 0;
  std::string problem;  ///< Why it has no bytes to read, as for a symbolic link, or empty.
};

/// The members that share their name up to its first dot.
struct TarSample {
  std::string key;  ///< No other sample of the tar has it. It has no "..", nor a slash in front.
  std::vector<TarMember> members;
};

struct TarContents {
  std::vector<TarSample> samples;  ///< They are in the tar's order.
  int64_t hidden = 0;              ///< The members whose name or folder starts with a dot.
};

/// Reads the headers of an uncompressed tar. One that is truncated, damaged or compressed is an
/// `InputError` that names it.
TarContents read_tar_contents(const InputFile& tar);

}  // namespace lockstep
