#include "store/table/spelling.h"

#include <algorithm>
#include <charconv>
#include <clocale>
#include <cmath>
#include <cwchar>
#include <cwctype>

#include "core/utf8.h"

namespace lockstep {
namespace {

constexpr std::string_view kDecimalDigits = "0123456789";

// The C library's own tables of letters are used, whatever the user's locale is.
std::wstring lower_case_characters(std::string_view text) {
  static const locale_t kUnicode = ::newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
  const locale_t before = ::uselocale(kUnicode);
  std::wstring characters;
  while (!text.empty()) {
    wchar_t character = 0;
    std::mbstate_t state{};
    size_t length = std::mbrtowc(&character, text.data(), text.size(), &state);
    if (length == 0 || length > text.size()) {  // A file's name may hold any bytes.
      character = static_cast<unsigned char>(text[0]);
      length = 1;
    }
    if (character > 0xff00 && character < 0xff5f) character -= 0xfee0;  // ASCII at full width.
    characters += static_cast<wchar_t>(std::towlower(character));
    text.remove_prefix(length);
  }
  ::uselocale(before);
  return characters;
}

// A key is only ever compared, so it needs no encoding.
std::string as_key(std::wstring_view characters) {
  return {reinterpret_cast<const char*>(characters.data()), characters.size() * sizeof(wchar_t)};
}

std::optional<double> plain_number(std::string text) {
  std::ranges::replace(text, ',', '.');
  const char* end = text.data() + text.size();
  double value = 0;
  const auto result = std::from_chars(text.data() + (text.starts_with('+') ? 1 : 0), end, value);
  if (result.ec != std::errc() || result.ptr != end || !std::isfinite(value)) return std::nullopt;
  return value;
}

// Reads one to three digits, then groups of three that each follow `mark`, then any decimals.
std::optional<double> grouped_number(std::string_view text, std::string_view mark) {
  const size_t sign = text.starts_with('+') || text.starts_with('-') ? 1 : 0;
  const size_t head = text.find(mark);
  if (head > sign + 3 || head <= sign || text[sign] == '0') return std::nullopt;
  if (!is_all_digits(text.substr(sign, head - sign))) return std::nullopt;
  std::string plain(text.substr(0, head));
  for (text.remove_prefix(head); text.starts_with(mark); text.remove_prefix(mark.size() + 3)) {
    const std::string_view group = text.substr(mark.size(), 3);
    if (group.size() != 3 || !is_all_digits(group)) return std::nullopt;
    plain += group;
  }
  const bool ends_well =
      text.empty() || ((text[0] == '.' || text[0] == ',') && is_all_digits(text.substr(1)));
  return ends_well ? plain_number(plain.append(text)) : std::nullopt;
}

}  // namespace

bool is_all_digits(std::string_view text) {
  return !text.empty() && text.find_first_not_of(kDecimalDigits) == std::string_view::npos;
}

std::string spelling_key(std::string_view text) {
  const std::wstring lower = lower_case_characters(to_nfc(text));
  constexpr std::wstring_view kAround = L" \u00a0\"'“”‘’.";
  const size_t first = lower.find_first_not_of(kAround);
  if (first == std::wstring::npos) return as_key(lower);
  const size_t end = lower.find_last_not_of(kAround) + 1;
  std::wstring key;
  for (size_t at = first; at < end;) {
    const size_t next = std::min(lower.find_first_not_of(L" \u00a0_-–", at), end);
    // The marks of "B-" and "1-2" are part of their meaning.
    if (next > at && !key.empty() && next < end) {
      if (std::iswdigit(key.back()) != 0 && std::iswdigit(lower[next]) != 0) key += L' ';
    } else {
      key.append(lower, at, next - at);
    }
    if (next < end) key += lower[next] == L'’' ? L'\'' : lower[next];
    at = next + 1;
  }
  return as_key(key);
}

std::vector<double> readings_as_number(std::string_view text) {
  constexpr size_t kLongestNumber = 64;
  if (text.empty() || text.size() > kLongestNumber ||
      std::string_view("0123456789+-.,").find(text[0]) == std::string_view::npos) {
    return {};
  }
  std::vector<double> readings;
  if (const auto value = plain_number(std::string(text))) readings.push_back(*value);
  for (const std::string_view mark : {",", ".", " ", "'", "’", "\u00a0", "\u202f"}) {
    if (const auto value = grouped_number(text, mark)) readings.push_back(*value);
  }
  return readings;
}

std::optional<int64_t> as_whole_number(std::string_view text) {
  const std::vector<double> readings = readings_as_number(text);
  // "1,234" is whole in one reading only, but a column of such may well hold measurements.
  if (readings.size() != 1) return std::nullopt;
  const double value = readings[0];
  if (value < 0 || value > 0x1p53 || value != std::floor(value)) return std::nullopt;
  return static_cast<int64_t>(value);
}

bool is_less_by_numbers(std::string_view a, std::string_view b) {
  const auto take_number = [](std::string_view& text) {
    std::string_view digits = text.substr(0, text.find_first_not_of(kDecimalDigits));
    text.remove_prefix(digits.size());
    digits.remove_prefix(std::min(digits.find_first_not_of('0'), digits.size()));
    return std::pair(digits.size(), digits);
  };
  while (!a.empty() && !b.empty()) {
    if (is_all_digits(a.substr(0, 1)) && is_all_digits(b.substr(0, 1))) {
      const auto first = take_number(a);
      const auto second = take_number(b);
      if (first != second) return first < second;
    } else if (a[0] != b[0]) {
      return a < b;
    } else {
      a.remove_prefix(1);
      b.remove_prefix(1);
    }
  }
  return a.size() < b.size();
}

}  // namespace lockstep
