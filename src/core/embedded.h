#pragma once

#include <string_view>

namespace lockstep {

/// A text file that cmake/Embed.cmake has built into the program.
struct EmbeddedFile {
  std::string_view text;
  std::string_view sha256;  ///< The 32 bytes of the text's digest.
};

}  // namespace lockstep
