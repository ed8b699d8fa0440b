#include "store/table/json_object.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/text.h"
#include "core/utf8.h"

namespace lockstep {
namespace {

constexpr std::string_view kJsonSpace = " \t\r\n";

void skip_json_space(std::string_view& text) {
  text.remove_prefix(std::min(text.find_first_not_of(kJsonSpace), text.size()));
}

[[noreturn]] void refuse_json(std::string_view expected, std::string_view text) {
  fail_input(
      "it is not JSON: {} must stand {}", expected,
      text.empty() ? "where it ends" : fmt::format("at '{}'", printable(text.substr(0, 40))));
}

bool take_json_sign(std::string_view& text, char sign) {
  if (!text.starts_with(sign)) return false;
  text.remove_prefix(1);
  skip_json_space(text);
  return true;
}

// Only finds where a value would end. The library judges what lies before that.
size_t json_value_end(std::string_view text) {
  int64_t depth = 0;
  bool is_quoted = false;
  for (size_t at = 0; at < text.size(); ++at) {
    const char c = text[at];
    if (c == '"') is_quoted = !is_quoted;
    if (is_quoted) {
      if (c == '\\') ++at;
    } else if (c == '[' || c == '{') {
      ++depth;
    } else if (depth > 0) {
      if (c == ']' || c == '}') --depth;
    } else if (c == ',' || c == ':' || c == '}' || c == '\0' ||
               kJsonSpace.find(c) != std::string_view::npos) {
      return at;
    }
  }
  return text.size();
}

std::string take_json_value(std::string_view& text) {
  const std::string_view before = text;
  const std::string_view value = text.substr(0, json_value_end(text));
  text.remove_prefix(value.size());
  skip_json_space(text);
  if (value.size() > 1 && value.starts_with('"') && value.ends_with('"')) {
    const std::string_view inside = value.substr(1, value.size() - 2);
    const auto is_special = [](unsigned char c) { return c < ' ' || c == '\\' || c == '"'; };
    if (std::ranges::none_of(inside, is_special) && is_utf8(inside)) return std::string(inside);
  }
  const bool is_pythons = value == "NaN" || value == "Infinity" || value == "-Infinity";
  // The library would pass over a byte-order mark, and stop at a NUL.
  const bool is_odd = value.starts_with('\xef') || value.find('\0') != std::string_view::npos;
  if (!is_pythons && (is_odd || !nlohmann::json::accept(value))) refuse_json("a value", before);
  if (value.starts_with('"')) return nlohmann::json::parse(value).get<std::string>();
  return value == "null" ? std::string() : std::string(value);
}

}  // namespace

JsonMembers take_json_object(std::string_view& text) {
  skip_json_space(text);
  if (!take_json_sign(text, '{')) refuse_json("an object", text);
  JsonMembers members;
  while (!take_json_sign(text, '}')) {
    if (!members.empty() && !take_json_sign(text, ',')) refuse_json("',' or '}'", text);
    if (!text.starts_with('"')) refuse_json("a key in double quotes", text);
    std::string key = take_json_value(text);
    if (!take_json_sign(text, ':')) refuse_json("':'", text);
    members.emplace_back(std::move(key), take_json_value(text));
  }
  return members;
}

}  // namespace lockstep
