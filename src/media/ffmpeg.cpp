#include "media/ffmpeg.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <csignal>

#include "core/text.h"
#include "media/bytes.h"
#include "media/child_process.h"

namespace lockstep {
namespace {

std::string demuxer_of(Format format) {
  if (format == Format::kMp4) return "mov";
  if (format == Format::kMatroska) return "matroska";
  if (format == Format::kAvi) return "avi";
  return format == Format::kCaf ? "caf" : "aac";
}

std::vector<std::string> ffmpeg_arguments(const std::string& demuxer) {
  // MP4 must be read out of order, which the protocol `pipe` cannot do, and `fd` is new in
  // ffmpeg 6. None of these demuxers opens a further file unless an option allows it.
  // clang-format off
  return {"-nostdin", "-loglevel", "level+error", "-xerror", "-threads", "1",
          "-protocol_whitelist", "file", "-format_whitelist", demuxer, "-f", demuxer,
          "-i", "file:/proc/self/fd/0",
          "-map", "0:a:0", "-map_metadata", "-1", "-filter_threads", "1",
          "-c:a", "pcm_f32be", "-f", "au", "pipe:1"};
  // clang-format on
}

/// Reads a stream in Sun's AU format, which is a short header and then big-endian floats.
class AuStream {
 public:
  explicit AuStream(Downmix& out) : out_(out) {}

  void take(std::string_view bytes) {
    rest_ += bytes;
    if (channels_ == 0 && !read_header()) return;
    samples_.resize(rest_.size() / (4 * channels_) * channels_);
    for (size_t i = 0; i < samples_.size(); ++i) {
      uint32_t word = 0;
      std::memcpy(&word, &rest_[4 * i], 4);
      samples_[i] = std::bit_cast<float>(__builtin_bswap32(word));
    }
    rest_.erase(0, 4 * samples_.size());
    if (!samples_.empty()) out_.add(samples_, static_cast<int64_t>(channels_), sample_rate_);
  }

 private:
  bool read_header() {
    constexpr uint64_t kFloats = 6;
    constexpr uint64_t kMost = 4096;  // Neither the header's bytes nor the channels come near it.
    if (rest_.size() < 24) return false;
    const uint64_t size = big_at(rest_, 4, 4);
    const uint64_t channels = big_at(rest_, 20, 4);
    if (!rest_.starts_with(".snd") || big_at(rest_, 12, 4) != kFloats || size > kMost ||
        channels < 1 || channels > kMost) {
      fail("the ffmpeg on the PATH does not write the samples that it was asked for");
    }
    if (rest_.size() < size) return false;
    sample_rate_ = static_cast<int64_t>(big_at(rest_, 16, 4));
    channels_ = channels;
    rest_.erase(0, size);
    return true;
  }

  Downmix& out_;
  std::string rest_;
  std::vector<float> samples_;
  size_t channels_ = 0;
  int64_t sample_rate_ = 0;
};

// A line reads "[who @ address] [level] text". Only the text is returned, since a reason is kept in
// the shard, whose bytes must not vary. It is empty if no line that starts with `who` is an error.
std::string first_error(std::string_view log, std::string_view who = "") {
  while (!log.empty()) {
    const std::string_view line = log.substr(0, log.find('\n'));
    log.remove_prefix(std::min(line.size() + 1, log.size()));
    const size_t level = std::min(line.find("[error] "), line.find("[fatal] "));
    if (line.starts_with(who) && level != std::string_view::npos) {
      return printable(line.substr(level + 8, 200));
    }
  }
  return "";
}

// A decoder's failure shows in the exit code, but a demuxer skips what it cannot read. That of MP4
// also calls harmless things errors, such as a cover picture without a time scale.
std::string demuxer_error(const std::string& log, const std::string& demuxer) {
  if (demuxer == "mov") return log.find("partial file") != std::string::npos ? "partial file" : "";
  const std::string error = first_error(log, "[" + demuxer);
  return !error.empty() ? error : first_error(log, "[in#0/" + demuxer);
}

// Returns what is wrong with the file, or "" once all its sound is in `out`.
std::string run_ffmpeg(const Descriptor& input, uint64_t size, Format format, Downmix& out) {
  const std::optional<fs::path> program = find_program("ffmpeg");
  if (!program) {
    fail_input("{}: its format is {}, and no ffmpeg is on the PATH; install it, or load its module",
               kNeedsFfmpeg, format_name(format));
  }
  const std::string demuxer = demuxer_of(format);
  const std::chrono::seconds patience(120 + (size / 200'000));
  AuStream stream(out);
  const ChildResult result = run_child(*program, ffmpeg_arguments(demuxer), input, patience,
                                       [&](std::string_view bytes) { stream.take(bytes); });
  if (result.timed_out) fail_input("damaged: ffmpeg did not finish in {} s", patience.count());
  const auto crashes = {SIGSEGV, SIGBUS, SIGFPE, SIGABRT};
  if (std::ranges::count(crashes, result.signal) > 0) return "damaged: it makes ffmpeg crash";
  // ffmpeg catches the usual requests to stop, and then exits with 255.
  if (result.signal != 0 || result.exit_code == 255) {
    fail("{} was stopped by a signal; run the same command again", program->string());
  }
  const std::string error =
      result.exit_code != 0 ? first_error(result.log) : demuxer_error(result.log, demuxer);
  if (result.exit_code != 0 && error.empty()) {
    fail("{} does not work, or is older than version 4: it exits with {} and says \"{}\"",
         program->string(), result.exit_code, printable(result.log.substr(0, 300)));
  }
  if (result.log.find("matches no streams") != std::string::npos) {
    return "empty: it has no sound track";
  }
  return error.empty() ? "" : "truncated, damaged or unsupported: ffmpeg says: " + error;
}

}  // namespace

bool has_ffmpeg() {
  return find_program("ffmpeg").has_value();
}

void decode_with_ffmpeg(std::string_view bytes, Format format, Downmix& out) {
  require_whole_container(format, bytes.size(), [&](uint64_t offset, size_t count) {
    return std::string(bytes.substr(offset, count));
  });
  const Descriptor input(memfd_create("media", MFD_CLOEXEC), "make a file in memory");
  for (std::string_view rest = bytes; !rest.empty();) {
    const ssize_t count = write(input.get(), rest.data(), rest.size());
    if (count < 0 && errno != EINTR) fail("cannot fill a file in memory: {}", system_error_text());
    rest.remove_prefix(std::max<ssize_t>(count, 0));
  }
  const std::string problem = run_ffmpeg(input, bytes.size(), format, out);
  if (!problem.empty()) fail_input("{}", problem);
}

void decode_with_ffmpeg(const InputFile& file, Format format, Downmix& out) {
  const auto read = [&](uint64_t offset, size_t count) {
    std::string bytes(count, '\0');
    file.read(offset, bytes.data(), count);
    return bytes;
  };
  require_whole_container(format, file.size(), read);
  const auto decode = [&](Downmix& into) {
    const Descriptor input(open(file.path().c_str(), O_RDONLY | O_CLOEXEC),
                           "open " + file.path().string());
    return run_ffmpeg(input, file.size(), format, into);
  };
  const std::string problem = decode(out);
  if (problem.empty()) return;
  // ffmpeg reports a fault of the file system as it does damage, so the file is blamed only if all
  // of it can be read and it then fails again.
  constexpr uint64_t kStep = 1 << 20;
  for (uint64_t at = 0; at < file.size(); at += kStep) read(at, std::min(kStep, file.size() - at));
  Downmix nowhere(out.limits(), 1, [](std::span<const float>, int64_t) {});
  if (const std::string again = decode(nowhere); !again.empty()) fail_input("{}", again);
  fail("ffmpeg failed once to read {} ({}); run the same command again", file.path().string(),
       problem);
}

}  // namespace lockstep
