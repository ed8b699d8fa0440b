#include "core/text.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <optional>

#include "core/error.h"
#include "core/utf8.h"

namespace lockstep {
namespace {

// In this edit distance, swapping two neighbours counts once and case does not count.
size_t edit_distance(std::string_view a, std::string_view b) {
  const auto same = [](unsigned char x, unsigned char y) {
    return std::tolower(x) == std::tolower(y);
  };
  std::vector<std::vector<size_t>> d(a.size() + 1, std::vector<size_t>(b.size() + 1));
  for (size_t i = 0; i <= a.size(); ++i) {
    for (size_t j = 0; j <= b.size(); ++j) {
      if (i == 0 || j == 0) {
        d[i][j] = i + j;
        continue;
      }
      d[i][j] = std::min(
          {d[i - 1][j] + 1, d[i][j - 1] + 1, d[i - 1][j - 1] + (same(a[i - 1], b[j - 1]) ? 0 : 1)});
      if (i > 1 && j > 1 && same(a[i - 1], b[j - 2]) && same(a[i - 2], b[j - 1])) {
        d[i][j] = std::min(d[i][j], d[i - 2][j - 2] + 1);
      }
    }
  }
  return d[a.size()][b.size()];
}

// Returns the length of the printable UTF-8 character that starts `text`, or 0 if there is none.
size_t printable_length(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  const size_t length = utf8_length(text);
  const bool is_control = lead < 0x20 || lead == 0x7f ||
                          (length == 2 && lead == 0xc2 && static_cast<uint8_t>(text[1]) < 0xa0);
  return is_control ? 0 : length;
}

// Takes a non-negative number off the front of `text`.
std::optional<double> take_number(std::string_view& text) {
  double value = 0;
  const auto [end, error] =
      std::from_chars(text.data(), text.data() + text.size(), value, std::chars_format::fixed);
  if (error != std::errc() || value < 0 || !std::isfinite(value)) return std::nullopt;
  text.remove_prefix(static_cast<size_t>(end - text.data()));
  return value;
}

// Reads numbers that are each followed by one of `marks`, which must come in that order.
std::optional<double> take_units(std::string_view text, std::string_view marks, bool all) {
  constexpr double kSeconds[] = {86400, 3600, 60, 1};
  double total = 0;
  size_t next = 0;
  while (!text.empty()) {
    const auto number = take_number(text);
    if (!number || text.empty()) return std::nullopt;
    const size_t unit = marks.find(text[0], next);
    if (unit == std::string_view::npos || (all && unit > std::max<size_t>(next, 1))) {
      return std::nullopt;
    }
    total += *number * kSeconds[unit];
    next = unit + 1;
    text.remove_prefix(1);
  }
  return next > 0 ? std::optional(total) : std::nullopt;
}

}  // namespace

std::string nearest_name(std::string_view name, const std::vector<std::string>& candidates) {
  constexpr size_t kLongest = 200;
  if (name.size() > kLongest) return "";
  std::string best;
  size_t best_distance = std::max<size_t>(name.size() / 3, 1) + 1;
  for (const auto& candidate : candidates) {
    if (const size_t distance = edit_distance(name, candidate); distance < best_distance) {
      best = candidate;
      best_distance = distance;
    }
  }
  if (!best.empty() || name.size() < 3) return best;
  for (const auto& candidate : candidates) {
    const bool related = name.starts_with(candidate) || candidate.starts_with(name);
    if (related && candidate.size() >= 3 && candidate.size() > best.size()) best = candidate;
  }
  return best;
}

std::string suggest(std::string_view name, const std::vector<std::string>& candidates) {
  if (const auto near = nearest_name(name, candidates); !near.empty()) {
    return fmt::format("did you mean '{}'?", near);
  }
  if (candidates.empty()) return "there are none";
  return fmt::format("the choices are {}", fmt::join(candidates, ", "));
}

bool matches_pattern(std::string_view pattern, std::string_view name) {
  size_t p = 0;
  size_t n = 0;
  size_t star = std::string_view::npos;
  size_t retry = 0;
  while (n < name.size()) {
    if (p < pattern.size() && pattern[p] == '*') {
      star = p++;
      retry = n;
    } else if (p < pattern.size() && (pattern[p] == '?' || pattern[p] == name[n])) {
      ++p;
      ++n;
    } else if (star != std::string_view::npos) {
      p = star + 1;
      n = ++retry;
    } else {
      return false;
    }
  }
  return pattern.find_first_not_of('*', p) == std::string_view::npos;
}

bool matches_any(const std::vector<std::string>& patterns, std::string_view name) {
  return std::ranges::any_of(patterns, [&](const auto& p) { return matches_pattern(p, name); });
}

std::string printable(std::string_view text, bool keep_newlines) {
  std::string result;
  while (!text.empty()) {
    const size_t length = keep_newlines && text[0] == '\n' ? 1 : printable_length(text);
    if (length == 0) result += fmt::format("\\x{:02x}", static_cast<unsigned char>(text[0]));
    result += text.substr(0, length);
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return result;
}

std::string format_count(int64_t count) {
  std::string text = std::to_string(count);
  const size_t first = count < 0 ? 1 : 0;
  for (size_t end = text.size(); end > first + 3;) text.insert(end -= 3, ",");
  return text;
}

std::string format_bytes(double bytes) {
  if (bytes < 1000) return fmt::format("{:.0f} B", bytes);
  for (const char* unit : {"kB", "MB", "GB"}) {
    bytes /= 1000;
    if (bytes < 999.95) return fmt::format("{:.1f} {}", bytes, unit);
  }
  return fmt::format("{:.1f} TB", bytes / 1000);
}

std::string format_duration(double seconds) {
  if (seconds < 9.95) return fmt::format("{:.1f}s", seconds);
  const int64_t whole = std::llround(seconds);
  if (whole < 60) return fmt::format("{}s", whole);
  if (whole < 3600) return fmt::format("{}m{:02}s", whole / 60, whole % 60);
  if (whole < 86400) return fmt::format("{}h{:02}m", whole / 3600, whole / 60 % 60);
  return fmt::format("{}d{:02}h", whole / 86400, whole / 3600 % 24);
}

double parse_duration(std::string_view text) {
  const auto seconds = std::ranges::count(text, ':') == 2
                           ? take_units(std::string(text) + "s", "-::s", true)
                           : take_units(text, "dhms", false);
  if (!seconds) {
    fail_input(R"("{}" is not a length of time; write it like "90s", "10m", "1h30m" or "04:00:00")",
               text);
  }
  // Clocks count nanoseconds in 64 bits, which last 292 years.
  constexpr int kMostYears = 200;
  if (*seconds > kMostYears * 365.0 * 86400) {
    fail_input(R"("{}" is too long a time; the most is {} years)", text, kMostYears);
  }
  return *seconds;
}

}  // namespace lockstep
