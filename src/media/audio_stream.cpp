#include "media/audio_stream.h"

#include <fcntl.h>
#include <soxr.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>

#include "core/file_system.h"

namespace lockstep {
namespace {

constexpr size_t kResampledBlockFrames = 16384;

// The decoders take a file's bytes as one view. A mapping gives that, and its pages can be dropped.
class MappedAudioFile {
 public:
  explicit MappedAudioFile(const InputFile& file) : size_(file.size()) {
    if (size_ == 0) return;
    const fs::path& path = file.path();
    const int descriptor =
        retried_call("read", path, [&] { return ::open(path.c_str(), O_RDONLY | O_CLOEXEC); });
    if (descriptor < 0) fail_on_path("read", path);
    start_ = ::mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, descriptor, 0);
    const int error = errno;
    ::close(descriptor);
    if (start_ == MAP_FAILED) fail_with_errno(error, "cannot map " + path.string());
  }
  MappedAudioFile(const MappedAudioFile&) = delete;
  MappedAudioFile& operator=(const MappedAudioFile&) = delete;
  ~MappedAudioFile() {
    if (size_ > 0) ::munmap(start_, size_);
  }

  std::string_view bytes() const { return {static_cast<const char*>(start_), size_}; }
  /// The bytes stay readable, and come back from the kernel's cache if they are touched again.
  void drop_pages() const { ::madvise(start_, size_, MADV_DONTNEED); }

 private:
  size_t size_;
  void* start_ = nullptr;
};

}  // namespace

void stream_audio_file(const fs::path& file, int64_t channels, const AudioSink& take) {
  constexpr size_t kSamplesBetweenDrops = 1 << 18;
  decode_file(file, [&](const InputFile& input) {
    const MappedAudioFile mapped(input);
    size_t since_drop = 0;
    decode_audio_blocks(mapped.bytes(), channels, [&](std::span<const float> block, int64_t rate) {
      take(block, rate);
      since_drop += block.size();
      if (since_drop < kSamplesBetweenDrops) return;
      mapped.drop_pages();
      since_drop = 0;
    });
  });
}

StreamResampler::StreamResampler(int64_t from_rate, int64_t to_rate, int64_t channels,
                                 std::function<void(std::span<const float>)> take)
    : from_rate_(static_cast<double>(from_rate)),
      to_rate_(static_cast<double>(to_rate)),
      channels_(static_cast<size_t>(channels)),
      take_(std::move(take)),
      filter_(nullptr, soxr_delete) {
  if (from_rate == to_rate) return;
  const soxr_quality_spec_t quality = soxr_quality_spec(SOXR_HQ, 0);
  soxr_error_t error = nullptr;
  filter_.reset(soxr_create(from_rate_, to_rate_, static_cast<unsigned>(channels), &error, nullptr,
                            &quality, nullptr));
  if (error != nullptr) fail_input("cannot resample {} Hz to {} Hz: {}", from_rate, to_rate, error);
  block_.resize(kResampledBlockFrames * channels_);
}

size_t StreamResampler::process(const float* input, size_t frames, size_t* used, size_t room) {
  size_t made = 0;
  const soxr_error_t error =
      soxr_process(filter_.get(), input, frames, used, block_.data(), room, &made);
  if (error != nullptr)
    fail_input("cannot resample {} Hz to {} Hz: {}", from_rate_, to_rate_, error);
  take_(std::span(block_).first(made * channels_));
  frames_out_ += made;
  return made;
}

void StreamResampler::add(std::span<const float> interleaved) {
  if (!filter_) return take_(interleaved);
  frames_in_ += interleaved.size() / channels_;
  while (!interleaved.empty()) {
    size_t used = 0;
    process(interleaved.data(), interleaved.size() / channels_, &used, kResampledBlockFrames);
    interleaved = interleaved.subspan(used * channels_);
  }
}

void StreamResampler::finish() {
  if (!filter_) return;
  const auto length =
      static_cast<size_t>(std::round(static_cast<double>(frames_in_) * to_rate_ / from_rate_));
  while (frames_out_ < length) {
    const size_t room = std::min(kResampledBlockFrames, length - frames_out_);
    if (process(nullptr, 0, nullptr, room) > 0) continue;
    take_(std::vector<float>(room * channels_));  // The filter may round the other way.
    frames_out_ += room;
  }
}

}  // namespace lockstep
