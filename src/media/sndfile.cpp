// libsndfile reads as much of a truncated or damaged file as it can and says nothing, so each
// container is checked first.

#include <ogg/ogg.h>
#include <sndfile.h>

#include <charconv>
#include <memory>
#include <mutex>

#include "media/audio_codecs.h"
#include "media/bytes.h"

namespace lockstep {
namespace {

using SoundFile = std::unique_ptr<SNDFILE, int (*)(SNDFILE*)>;

SoundFile open_sound(MemoryFile& file, SF_INFO& info) {
  SF_VIRTUAL_IO callbacks = {
      .get_filelen = [](void* self) -> sf_count_t {
        return std::ssize(static_cast<MemoryFile*>(self)->bytes);
      },
      .seek = [](sf_count_t offset, int whence, void* self) -> sf_count_t {
        return static_cast<MemoryFile*>(self)->seek(offset, whence);
      },
      .read = [](void* out, sf_count_t size, void* self) -> sf_count_t {
        return static_cast<MemoryFile*>(self)->read(out, size);
      },
      .write = nullptr,
      .tell = [](void* self) -> sf_count_t { return static_cast<MemoryFile*>(self)->position; }};
  // libsndfile keeps the reason for a failed open in a global, so the lock is process-wide.
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  SoundFile sound(sf_open_virtual(&callbacks, SFM_READ, &info, &file), sf_close);
  if (!sound) fail_input("damaged or unsupported: {}", sf_strerror(nullptr));
  return sound;
}

void read_frames(SNDFILE* sound, int64_t channels, int64_t sample_rate, Downmix& out) {
  std::vector<float> block(std::max<int64_t>(16384 / channels, 1) * channels);
  while (const sf_count_t count = sf_read_float(sound, block.data(), std::ssize(block))) {
    out.add(std::span(block).first(count), channels, sample_rate);
  }
  if (sf_error(sound) != SF_ERR_NO_ERROR) fail_input("damaged: {}", sf_strerror(sound));
}

// Checks the page at `at`, which must be the stream's `number`-th, and returns its size.
size_t check_ogg_page(std::string_view bytes, size_t at, uint64_t number) {
  constexpr size_t kFixedHeader = 27;
  const std::string_view rest = bytes.substr(at);
  if (rest.size() < kFixedHeader) fail_input("truncated: it ends before its last Ogg page");
  if (!rest.starts_with("OggS")) fail_input("damaged: byte {} does not start an Ogg page", at);
  std::string header(rest.substr(0, kFixedHeader + unsigned_data(rest)[26]));
  size_t body_size = 0;
  for (const char segment : header.substr(kFixedHeader)) body_size += static_cast<uint8_t>(segment);
  if (kFixedHeader + unsigned_data(rest)[26] + body_size > rest.size()) {
    fail_input("truncated: it ends inside an Ogg page");
  }
  ogg_page page = {reinterpret_cast<uint8_t*>(header.data()), std::ssize(header),
                   const_cast<uint8_t*>(unsigned_data(rest)) + header.size(),
                   static_cast<long>(body_size)};
  ogg_page_checksum_set(&page);
  if (!rest.starts_with(header)) fail_input("damaged: the Ogg page at byte {} fails its CRC", at);
  if (rest.substr(14, 4) != bytes.substr(14, 4)) {
    fail_input("unsupported: it holds several Ogg streams, such as video and sound");
  }
  if (little_at(rest, 18, 4) != number) {
    fail_input("damaged: an Ogg page is missing at byte {}", at);
  }
  return header.size() + body_size;
}

void check_ogg_pages(std::string_view bytes) {
  constexpr uint8_t kLastPage = 4;
  size_t at = 0;
  bool ended = false;
  for (uint64_t number = little_at(bytes, 18, 4); !ended; ++number) {
    const size_t size = check_ogg_page(bytes, at, number);
    ended = (unsigned_data(bytes)[at + 5] & kLastPage) != 0;
    at += size;
  }
  const bool is_chained = has_text_at(bytes, at, "OggS") && bytes.size() >= at + 18 &&
                          (unsigned_data(bytes)[at + 5] & kLastPage) == 0;
  if (is_chained) fail_input("unsupported: it holds several Ogg streams, one after another");
}

uint64_t stated_file_size(std::string_view bytes) {
  if (bytes.starts_with("FORM")) return big_at(bytes, 4, 4) / 2 * 2 + 8;
  if (bytes.starts_with("riff")) return little_at(bytes, 16, 8);
  if (!bytes.starts_with(".snd") || big_at(bytes, 8, 4) == UINT32_MAX) return 0;
  return big_at(bytes, 4, 4) + big_at(bytes, 8, 4);
}

int64_t stated_sphere_length(std::string_view bytes) {
  constexpr std::string_view kField = "\nsample_count -i ";
  const size_t at = bytes.substr(0, 1024).find(kField);
  int64_t length = 0;
  if (bytes.starts_with("NIST") && at != std::string_view::npos) {
    std::from_chars(bytes.data() + at + kField.size(), bytes.data() + bytes.size(), length);
  }
  return length;
}

}  // namespace

void decode_with_sndfile(std::string_view bytes, Downmix& out) {
  MemoryFile file{bytes};
  SF_INFO info{};
  const SoundFile sound = open_sound(file, info);
  if (info.frames != SF_COUNT_MAX) out.expect(info.frames);
  read_frames(sound.get(), info.channels, info.samplerate, out);
}

void decode_raw_samples(std::string_view bytes, int format, int64_t channels, int64_t sample_rate,
                        Downmix& out) {
  MemoryFile file{bytes};
  // The samples are opened as one channel, since libsndfile limits the number of channels.
  SF_INFO info{.samplerate = 1, .channels = 1, .format = SF_FORMAT_RAW | format};
  read_frames(open_sound(file, info).get(), channels, sample_rate, out);
}

void decode_ogg(std::string_view bytes, Downmix& out) {
  check_ogg_pages(bytes);
  if (has_text_at(bytes, 27 + unsigned_data(bytes)[26], "\177FLAC")) {
    return decode_flac(bytes, /*in_ogg=*/true, out);
  }
  decode_with_sndfile(bytes, out);
}

void decode_other_audio(std::string_view bytes, Downmix& out) {
  if (const uint64_t size = stated_file_size(bytes); size > bytes.size()) {
    fail_input("truncated: its header states {} bytes, but it has {}", size, bytes.size());
  }
  decode_with_sndfile(bytes, out);
  if (const int64_t length = stated_sphere_length(bytes); length > out.frames()) {
    fail_input("truncated: its header states {} samples, but it has {}", length, out.frames());
  }
}

}  // namespace lockstep
