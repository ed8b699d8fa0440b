#include "core/log.h"

#include <fmt/chrono.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <mutex>

#include "core/error.h"
#include "core/files.h"
#include "core/text.h"

namespace lockstep::log {
namespace {

struct Sink {
  std::mutex mutex;
  fs::path file;
  bool quiet = false;
  bool line_open = false;
};

// The sink is process-wide, because a process has only one standard error.
Sink& sink() {
  static Sink instance;
  return instance;
}

// Returns the terminal's width, or 0 if standard error is no terminal that can erase a line.
size_t terminal_columns() {
  const char* kind = std::getenv("TERM");  // NOLINT(concurrency-mt-unsafe)
  if (kind != nullptr && std::string_view(kind) == "dumb") return 0;
  winsize size{};
  return ::ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 ? size.ws_col : 0;
}

std::string timestamp() {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  ::localtime_r(&now, &local);
  return fmt::format("{:%F %T}", local);
}

// Returns a warning if that fails, since a full disk must not hide the message that reports it.
std::string copy_to_file(Sink& out, const std::string& line) {
  try {
    if (!out.file.empty()) append_to_file(out.file, fmt::format("{} {}\n", timestamp(), line));
    return "";
  } catch (const Error& error) {
    out.file.clear();
    return fmt::format("warning: {}\n", printable(error.what()));
  }
}

void emit(Level level, const std::string& line, bool replaceable) {
  Sink& out = sink();
  const std::scoped_lock lock(out.mutex);
  if (out.quiet && level != Level::kError) return;
  std::string shown = out.line_open ? "\r\x1b[K" : "";
  const size_t columns = replaceable ? terminal_columns() : 0;
  out.line_open = columns > 1;
  shown += out.line_open ? line.substr(0, columns - 1) : line + '\n';
  shown += copy_to_file(out, line);
  std::fputs(shown.c_str(), stderr);
}

}  // namespace

void write(Level level, std::string_view text) {
  constexpr const char* kPrefixes[] = {"", "warning: ", "error: "};
  emit(level, kPrefixes[static_cast<size_t>(level)] + printable(text, true), false);
}

void progress(std::string_view text) {
  emit(Level::kInfo, printable(text), true);
}

void record(std::string_view text) {
  const std::scoped_lock lock(sink().mutex);
  std::fputs(copy_to_file(sink(), printable(text, true)).c_str(), stderr);
}

void set_quiet(bool quiet) {
  const std::scoped_lock lock(sink().mutex);
  sink().quiet = quiet;
}

void copy_to(const std::filesystem::path& file) {
  const std::scoped_lock lock(sink().mutex);
  sink().file = file;
}

}  // namespace lockstep::log
