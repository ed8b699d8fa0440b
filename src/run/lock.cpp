#include "run/lock.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <condition_variable>
#include <fstream>
#include <iterator>
#include <nlohmann/json.hpp>
#include <optional>
#include <sstream>

#include "core/error.h"
#include "core/host.h"
#include "core/log.h"
#include "run/clock.h"
#include "supervisor/attempt.h"

namespace lockstep {
namespace {

constexpr std::chrono::seconds kHeartbeat{2};

std::string environment_text(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value != nullptr ? value : "";
}

// Returns a process's start time, which tells it from a later one with its id, or "" if it ended.
std::string process_start(int64_t pid) {
  std::ifstream file(fmt::format("/proc/{}/stat", pid));
  std::string line;
  if (!std::getline(file, line)) return "";
  std::istringstream rest(line.substr(line.rfind(')') + 1));
  const std::vector<std::string> fields{std::istream_iterator<std::string>(rest), {}};
  constexpr size_t kStartField = 19;
  return fields.size() > kStartField && fields[0] != "Z" ? fields[kStartField] : "";
}

nlohmann::json describe_this_process() {
  std::error_code unknown;
  const Attempt attempt = Attempt::of_this_process().value_or(Attempt());
  return {{"host", host_name()},
          {"pid", ::getpid()},
          {"started", process_start(::getpid())},
          // Containers on one host share its name, but not its process ids.
          {"pid_namespace", fs::read_symlink("/proc/self/ns/pid", unknown).string()},
          {"user", ::getuid()},
          {"job", environment_text("SLURM_JOB_ID")},
          {"restart", environment_text("SLURM_RESTART_COUNT")},
          {"supervisor", attempt.supervisor},
          {"attempt", attempt.restart}};
}

struct SeenLock {
  std::string text;
  double modified = 0;
};

// Opening the file, rather than calling stat, makes NFS ask its server.
std::optional<SeenLock> look_at_lock(const fs::path& file) {
  const int descriptor = ::open(file.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return std::nullopt;
  std::array<char, 4096> bytes{};
  const ssize_t size = ::read(descriptor, bytes.data(), bytes.size());
  struct stat status{};
  const bool known = size >= 0 && ::fstat(descriptor, &status) == 0;
  ::close(descriptor);
  if (!known) return std::nullopt;
  return SeenLock{{bytes.data(), static_cast<size_t>(size)},
                  static_cast<double>(status.st_mtim.tv_sec) +
                      (1e-9 * static_cast<double>(status.st_mtim.tv_nsec))};
}

bool shows_life(const fs::path& file, const SeenLock& seen, double stale_seconds) {
  // However old it looks, a few beats are awaited: the hosts' clocks may differ.
  const double least = std::min(stale_seconds, 3.0 * kHeartbeat.count());
  const double wait =
      std::clamp(stale_seconds - (unix_time() - seen.modified), least, stale_seconds);
  log::info("Waiting up to {:.0f}s to see whether the job that holds {} is alive", wait,
            file.string());
  for (const Stopwatch watch; watch.seconds() < wait;) {
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    const auto now = look_at_lock(file);
    // A lock that cannot be read just now has not been given up.
    if (std::error_code cause; !now && !fs::exists(file, cause) && !cause) return false;
    if (now && now->modified != seen.modified) return true;
  }
  return false;
}

nlohmann::json holder_of(const SeenLock& seen) {
  nlohmann::json holder = nlohmann::json::parse(seen.text, nullptr, false);
  return holder.is_object() ? holder : nlohmann::json::object();
}

// Tells whether the lock's holder is alive, or nothing if this process cannot see that one.
std::optional<bool> runs_here(nlohmann::json& holder) {
  const nlohmann::json self = describe_this_process();
  for (const char* key : {"host", "pid_namespace", "user"}) {
    if (holder[key] != self[key]) return std::nullopt;
  }
  if (!holder["pid"].is_number()) return std::nullopt;
  return holder["started"] == process_start(holder["pid"]);
}

// A supervisor ends the ranks of one attempt before it launches the next. Those that it cannot
// reach find within a heartbeat that they have lost the lock.
bool is_replaced_attempt(nlohmann::json& holder) {
  const std::optional<Attempt> own = Attempt::of_this_process();
  return own && holder["supervisor"] == own->supervisor && holder["attempt"] < own->restart;
}

void refuse_if_held(const fs::path& file, const SeenLock& seen, double stale_seconds) {
  nlohmann::json holder = holder_of(seen);
  const std::string own_job = environment_text("SLURM_JOB_ID");
  const bool is_requeued = !own_job.empty() && holder["job"] == own_job &&
                           holder["restart"] != environment_text("SLURM_RESTART_COUNT");
  if (is_requeued || is_replaced_attempt(holder)) return;
  const std::optional<bool> known = runs_here(holder);
  if (!(known ? *known : shows_life(file, seen, stale_seconds))) return;
  const std::string job = holder["job"].is_string() ? holder["job"].get<std::string>() : "";
  fail_input("{} is in use by process {} on host {}{}; stop that job, or use another --run",
             file.parent_path().string(), holder["pid"].dump(), holder["host"].dump(),
             job.empty() ? "" : fmt::format(" (Slurm job {})", job));
}

}  // namespace

RunLock::RunLock(const fs::path& run, double stale_seconds)
    : file_(run / "lock"), text_(describe_this_process().dump() + '\n') {
  for (int attempts = 0; !create(); ++attempts) {
    if (attempts == 10) fail("cannot read or replace {}", file_.string());
    const auto seen = look_at_lock(file_);
    if (!seen) continue;
    refuse_if_held(file_, *seen, stale_seconds);
    // Another job may have waited beside this one, and have been quicker.
    const auto now = look_at_lock(file_);
    if (now && now->text == seen->text) ::unlink(file_.c_str());
  }
  heartbeat_ = std::jthread([this](const std::stop_token& stop) { beat(stop); });
}

// A hard link appears whole or not at all, so a kill never leaves a lock that names nobody.
bool RunLock::create() const {
  const fs::path aside =
      file_.parent_path() / fmt::format(".writing-lock-{:x}", std::hash<std::string>()(text_));
  write_file(aside, text_, false);
  bool created = ::link(aside.c_str(), file_.c_str()) == 0;
  if (!created && errno != EEXIST) {  // The file system has no hard links.
    const int descriptor = ::open(file_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    created =
        descriptor >= 0 && ::close(descriptor) == 0 && ::rename(aside.c_str(), file_.c_str()) == 0;
  }
  ::unlink(aside.c_str());
  return created;
}

RunLock::~RunLock() {
  heartbeat_.request_stop();
  heartbeat_.join();
  const auto seen = look_at_lock(file_);
  if (seen && seen->text == text_) ::unlink(file_.c_str());
}

void RunLock::check_held() const {
  if (lost_)
    fail_input("another job has taken over {}; this one stops", file_.parent_path().string());
}

void RunLock::beat(const std::stop_token& stop) {
  std::mutex mutex;
  std::condition_variable_any wake;
  std::unique_lock lock(mutex);
  while (!wake.wait_for(lock, stop, kHeartbeat, [&] { return stop.stop_requested(); })) {
    const auto seen = look_at_lock(file_);
    if (seen && seen->text != text_) {
      lost_ = true;
      return;
    }
    ::utimensat(AT_FDCWD, file_.c_str(), nullptr, 0);
  }
}

bool is_run_lock(const fs::path& file) {
  const auto seen = look_at_lock(file);
  return seen ? holder_of(*seen).contains("pid_namespace") : !fs::is_directory(file);
}

std::optional<std::string> live_job(const fs::path& run) {
  const auto seen = look_at_lock(run / "lock");
  if (!seen) return std::nullopt;
  nlohmann::json holder = holder_of(*seen);
  const bool beats = unix_time() - seen->modified <= RunLock::kStaleSeconds;
  if (holder.empty() || !runs_here(holder).value_or(beats)) return std::nullopt;
  const auto text = [&](const char* key) {
    return holder[key].is_string() ? holder[key].get<std::string>() : holder[key].dump();
  };
  return text("job").empty() ? fmt::format("process {} on {}", text("pid"), text("host"))
                             : fmt::format("Slurm job {} on {}", text("job"), text("host"));
}

}  // namespace lockstep
