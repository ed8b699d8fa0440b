#pragma once

#include <cstddef>
#include <string_view>

namespace lockstep {

/// Returns the length in bytes of the character that starts `text`, which is not empty, or 0 if it
/// is malformed, overlong, a surrogate or beyond Unicode.
size_t utf8_length(std::string_view text);

/// Whether TOML and JSON can hold the text.
bool is_utf8(std::string_view text);

}  // namespace lockstep
