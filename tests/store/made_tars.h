#pragma once

#include <string>
#include <vector>

namespace lockstep::testing {

struct MadeMember {
  std::string name;  ///< It has fewer than 100 bytes.
  std::string bytes;
  char type = '0';  ///< With '1', a hard link, or '2', a symbolic one, `bytes` is the target.
};

/// The bytes of a ustar archive, with the zeros that end it.
std::string tar_bytes(const std::vector<MadeMember>& members);

/// Puts the right checksum into each block that claims to be a header.
std::string with_tar_checksums(std::string bytes);

}  // namespace lockstep::testing
