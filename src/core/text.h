#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

/// Returns the candidate that `name` is most likely a misspelling of, or "" if none is close.
std::string nearest_name(std::string_view name, const std::vector<std::string>& candidates);

/// Returns "did you mean 'x'?", or else the valid names, to end an "unknown name" message.
std::string suggest(std::string_view name, const std::vector<std::string>& candidates);

/// Matches the whole name as a shell does: `*` is any characters, dots included, and `?` any one.
bool matches_pattern(std::string_view pattern, std::string_view name);
bool matches_any(const std::vector<std::string>& patterns, std::string_view name);

/// Writes control characters and invalid UTF-8 as \xNN, so that a user's file name cannot drive a
/// terminal or break a JSON line. Newlines are kept only on request.
std::string printable(std::string_view text, bool keep_newlines = false);

std::string format_count(int64_t count);      // 1,234,567
std::string format_bytes(double bytes);       // 1.5 GB
std::string format_duration(double seconds);  // 42s, 3m05s, 2h07m, 3d04h

/// Returns the seconds in "90s", "10m", "1h30m", "2d", or Slurm's "HH:MM:SS" and "D-HH:MM:SS".
double parse_duration(std::string_view text);

}  // namespace lockstep
