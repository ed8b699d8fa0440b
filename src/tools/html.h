#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>

#include "core/text.h"

/// Puts users' text and files into an HTML page.
namespace lockstep {

/// Returns `text` as it may stand in an element or a quoted attribute. Control characters and bytes
/// that are not UTF-8 are shown as \xNN.
inline std::string escape_html(std::string_view text) {
  std::string escaped;
  for (const char letter : printable(text)) {
    if (std::string_view("&<>\"'").find(letter) == std::string_view::npos) {
      escaped += letter;
    } else {
      escaped += "&#" + std::to_string(static_cast<int>(letter)) + ';';
    }
  }
  return escaped;
}

/// Returns an address that holds the file itself. `media_type` is such as "image/png".
inline std::string data_uri(std::string_view media_type, std::string_view bytes) {
  constexpr std::string_view kDigits =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string uri = "data:" + std::string(media_type) + ";base64,";
  for (size_t start = 0; start < bytes.size(); start += 3) {
    const size_t count = std::min<size_t>(3, bytes.size() - start);
    uint32_t group = 0;
    for (size_t i = 0; i < count; ++i)
      group |= uint32_t{static_cast<uint8_t>(bytes[start + i])} << (16 - (8 * i));
    for (size_t i = 0; i < 4; ++i)
      uri += i <= count ? kDigits[(group >> (18 - (6 * i))) & 63U] : '=';
  }
  return uri;
}

}  // namespace lockstep
