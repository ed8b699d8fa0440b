// mpg123 is called directly, since libsndfile hides skipped damage and a missing end, and lets
// mpg123 write to the terminal.

#include <mpg123.h>

#include <memory>

#include "media/audio_codecs.h"
#include "media/bytes.h"

namespace lockstep {
namespace {

using Mp3Decoder = std::unique_ptr<mpg123_handle, void (*)(mpg123_handle*)>;

Mp3Decoder open_mp3(MemoryFile& file) {
  // The portable decoder keeps a shard's bytes independent of the node that made it.
  Mp3Decoder decoder(mpg123_new("generic", nullptr), mpg123_delete);
  if (!decoder) decoder.reset(mpg123_new(nullptr, nullptr));
  if (!decoder) throw std::bad_alloc();
  mpg123_param(decoder.get(), MPG123_ADD_FLAGS, MPG123_QUIET | MPG123_GAPLESS, 0);
  // Searching to the end tells padding, after which no frame follows, from a hole.
  mpg123_param(decoder.get(), MPG123_RESYNC_LIMIT, -1, 0);
  mpg123_format_none(decoder.get());
  mpg123_format2(decoder.get(), 0, MPG123_MONO | MPG123_STEREO, MPG123_ENC_FLOAT_32);
  mpg123_replace_reader_handle(
      decoder.get(),
      [](void* self, void* out, size_t size) -> mpg123_ssize_t {
        return static_cast<MemoryFile*>(self)->read(out, static_cast<int64_t>(size));
      },
      [](void* self, off_t offset, int whence) -> off_t {
        return static_cast<MemoryFile*>(self)->seek(offset, whence);
      },
      nullptr);
  if (mpg123_open_handle(decoder.get(), &file) != MPG123_OK ||
      mpg123_getformat(decoder.get(), nullptr, nullptr, nullptr) != MPG123_OK) {
    fail_input("truncated or damaged: it has no whole MP3 frame");
  }
  return decoder;
}

// Only a Xing or LAME header states the length; without one, mpg123 guesses.
int64_t stated_mp3_length(mpg123_handle* decoder) {
  long delay = -1;
  mpg123_getstate(decoder, MPG123_ENC_DELAY, &delay, nullptr);
  return delay >= 0 ? std::max<int64_t>(0, mpg123_length(decoder)) : 0;
}

// Joined files keep their tags in the middle.
bool starts_with_tag(std::string_view bytes) {
  return bytes.starts_with("ID3") || bytes.starts_with("TAG") || bytes.starts_with("APETAGEX");
}

}  // namespace

void decode_mp3(std::string_view bytes, Downmix& out) {
  MemoryFile file{bytes};
  const Mp3Decoder decoder = open_mp3(file);
  const int64_t stated = stated_mp3_length(decoder.get());
  out.expect(stated);

  size_t end_of_frame = 0;
  int status = MPG123_OK;
  while (status == MPG123_OK || status == MPG123_NEW_FORMAT) {
    unsigned char* samples = nullptr;
    size_t size = 0;
    status = mpg123_decode_frame(decoder.get(), nullptr, &samples, &size);
    if (status != MPG123_OK) continue;
    const auto start = static_cast<size_t>(mpg123_framepos(decoder.get()));
    const bool is_past_the_end = stated > 0 && out.frames() >= stated;
    if (end_of_frame > 0 && start > end_of_frame && !is_past_the_end &&
        !starts_with_tag(bytes.substr(end_of_frame))) {
      fail_input("damaged: bytes {} to {} are not MP3 frames", end_of_frame, start);
    }
    mpg123_frameinfo frame{};
    mpg123_info(decoder.get(), &frame);
    end_of_frame = std::min(bytes.size(), start + frame.framesize);
    long rate = 0;
    int channels = 0;
    mpg123_getformat(decoder.get(), &rate, &channels, nullptr);
    out.add({reinterpret_cast<const float*>(samples), size / sizeof(float)}, channels, rate);
  }

  if (out.frames() < stated) {
    fail_input("truncated or damaged: its header states {} samples, but it has {}", stated,
               out.frames());
  }
  if (stated > 0) return;
  const std::string_view rest = bytes.substr(end_of_frame);
  if (rest.starts_with('\xff')) {
    fail_input("truncated: it ends inside a frame, after {} samples", out.frames());
  }
  if (status != MPG123_DONE && !starts_with_tag(rest)) {
    fail_input("damaged: what follows byte {} is not MP3 frames", end_of_frame);
  }
}

}  // namespace lockstep
