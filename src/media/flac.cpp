// libFLAC is called directly, since libsndfile refuses depths other than 8, 16 and 24 bits, and
// streams of unknown length.

#include <FLAC/stream_decoder.h>

#include <cmath>
#include <exception>
#include <memory>

#include "media/audio_codecs.h"
#include "media/bytes.h"

namespace lockstep {
namespace {

struct FlacStream {
  MemoryFile file;
  Downmix* out;
  int64_t stated_frames = 0;  // The header's length, or 0 if unknown.
  uint64_t end_of_audio = 0;  // The byte after the last whole frame.
  bool damaged = false;
  std::exception_ptr failure;  // No exception may cross libFLAC.
  std::vector<float> block;

  static FlacStream& of(void* self) { return *static_cast<FlacStream*>(self); }
  bool is_complete() const { return stated_frames > 0 && out->frames() >= stated_frames; }
};

FLAC__StreamDecoderReadStatus on_flac_read(const FLAC__StreamDecoder* /*decoder*/,
                                           FLAC__byte* buffer, size_t* size, void* self) {
  *size = FlacStream::of(self).file.read(buffer, static_cast<int64_t>(*size));
  return *size > 0 ? FLAC__STREAM_DECODER_READ_STATUS_CONTINUE
                   : FLAC__STREAM_DECODER_READ_STATUS_END_OF_STREAM;
}

FLAC__StreamDecoderTellStatus on_flac_tell(const FLAC__StreamDecoder* /*decoder*/,
                                           FLAC__uint64* offset, void* self) {
  *offset = FlacStream::of(self).file.position;
  return FLAC__STREAM_DECODER_TELL_STATUS_OK;
}

FLAC__StreamDecoderWriteStatus on_flac_frame(const FLAC__StreamDecoder* decoder,
                                             const FLAC__Frame* frame,
                                             const FLAC__int32* const* channels, void* self) {
  FlacStream& stream = FlacStream::of(self);
  if (stream.damaged) return FLAC__STREAM_DECODER_WRITE_STATUS_ABORT;
  const FLAC__FrameHeader& header = frame->header;
  const float scale = std::ldexp(1.0F, 1 - static_cast<int>(header.bits_per_sample));
  try {
    stream.block.resize(size_t{header.blocksize} * header.channels);
    for (size_t channel = 0; channel < header.channels; ++channel) {
      for (size_t i = 0; i < header.blocksize; ++i) {
        stream.block[(i * header.channels) + channel] =
            static_cast<float>(channels[channel][i]) * scale;
      }
    }
    stream.out->add(stream.block, header.channels, header.sample_rate);
  } catch (...) {
    stream.failure = std::current_exception();
    return FLAC__STREAM_DECODER_WRITE_STATUS_ABORT;
  }
  FLAC__stream_decoder_get_decode_position(decoder, &stream.end_of_audio);
  return FLAC__STREAM_DECODER_WRITE_STATUS_CONTINUE;
}

void on_flac_metadata(const FLAC__StreamDecoder* /*decoder*/, const FLAC__StreamMetadata* block,
                      void* self) {
  if (block->type != FLAC__METADATA_TYPE_STREAMINFO) return;
  FlacStream::of(self).stated_frames = static_cast<int64_t>(block->data.stream_info.total_samples);
}

// What follows the last stated sample is a tag, not damage.
void on_flac_error(const FLAC__StreamDecoder* /*decoder*/,
                   FLAC__StreamDecoderErrorStatus /*status*/, void* self) {
  FlacStream& stream = FlacStream::of(self);
  stream.damaged = stream.damaged || !stream.is_complete();
}

std::string_view without_id3v1_tag(std::string_view bytes) {
  constexpr size_t kSize = 128;
  const bool tagged = bytes.size() > kSize && has_text_at(bytes, bytes.size() - kSize, "TAG");
  return tagged ? bytes.substr(0, bytes.size() - kSize) : bytes;
}

}  // namespace

void decode_flac(std::string_view bytes, bool in_ogg, Downmix& out) {
  FlacStream stream{.file = {without_id3v1_tag(bytes)}, .out = &out};
  const std::unique_ptr<FLAC__StreamDecoder, void (*)(FLAC__StreamDecoder*)> decoder(
      FLAC__stream_decoder_new(), FLAC__stream_decoder_delete);
  if (!decoder) throw std::bad_alloc();
  FLAC__stream_decoder_set_md5_checking(decoder.get(), 1);
  const auto init =
      in_ogg ? FLAC__stream_decoder_init_ogg_stream : FLAC__stream_decoder_init_stream;
  if (init(decoder.get(), on_flac_read, nullptr, on_flac_tell, nullptr, nullptr, on_flac_frame,
           on_flac_metadata, on_flac_error, &stream) != FLAC__STREAM_DECODER_INIT_STATUS_OK) {
    fail_input("unsupported: this build of libFLAC cannot read it");
  }
  if (FLAC__stream_decoder_process_until_end_of_metadata(decoder.get()) == 0) {
    fail_input("truncated or damaged: its FLAC metadata cannot be read");
  }
  out.expect(stream.stated_frames);
  FLAC__stream_decoder_process_until_end_of_stream(decoder.get());
  if (stream.failure) std::rethrow_exception(stream.failure);

  const bool reached_the_end =
      FLAC__stream_decoder_get_state(decoder.get()) != FLAC__STREAM_DECODER_ABORTED;
  if (reached_the_end && out.frames() < stream.stated_frames) {
    fail_input("truncated: its header states {} samples, but it has {}", stream.stated_frames,
               out.frames());
  }
  if (reached_the_end && stream.stated_frames == 0 && !in_ogg && out.frames() > 0 &&
      stream.end_of_audio < stream.file.bytes.size()) {
    fail_input("truncated: it ends inside a frame, after {} samples", out.frames());
  }
  if (stream.damaged) fail_input("damaged: the frame after sample {} cannot be read", out.frames());
  if (FLAC__stream_decoder_finish(decoder.get()) == 0) {
    fail_input("damaged: its samples do not match their MD5 checksum");
  }
}

}  // namespace lockstep
