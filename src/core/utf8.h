#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace lockstep {

/// Returns the length in bytes of the character that starts `text`, which is not empty, or 0 if it
/// is malformed, overlong, a surrogate or beyond Unicode.
size_t utf8_length(std::string_view text);

/// Whether TOML and JSON can hold the text.
bool is_utf8(std::string_view text);

/// Returns Unicode's composed form, in which a name that macOS wrote with separate accents equals
/// the same name as it is typed. Text that is not UTF-8, or has over 4,096 bytes, is unchanged.
std::string to_nfc(std::string_view text);

}  // namespace lockstep
