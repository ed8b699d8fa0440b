#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <filesystem>
#include <string_view>
#include <utility>

/// Messages for the user, on standard error; standard output is kept for a command's result.
/// Every function may be called from any thread, and escapes control characters.
namespace lockstep::log {

enum class Level : uint8_t { kInfo, kWarning, kError };

void write(Level level, std::string_view text);

template <class... Args>
void info(fmt::format_string<Args...> text, Args&&... args) {
  write(Level::kInfo, fmt::format(text, std::forward<Args>(args)...));
}

template <class... Args>
void warning(fmt::format_string<Args...> text, Args&&... args) {
  write(Level::kWarning, fmt::format(text, std::forward<Args>(args)...));
}

/// Writes a line that the next message replaces on a terminal. Elsewhere it is an ordinary line, so
/// callers limit how often they send one.
void progress(std::string_view text);

/// Adds a line to the file of `copy_to` alone.
void record(std::string_view text);

/// Drops everything but errors. All ranks but rank 0 are quiet, so that a message appears once.
void set_quiet(bool quiet);

/// Appends every later message to `file` too, with the time. An empty path stops that.
void copy_to(const std::filesystem::path& file);

}  // namespace lockstep::log
