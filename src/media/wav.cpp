// The chunks of a WAV file are parsed here, because libsndfile accepts a truncated file and
// misreads samples that are narrower than their slots. It converts the samples wherever it can.

#include <sndfile.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <optional>

#include "core/text.h"
#include "media/audio_codecs.h"
#include "media/bytes.h"

namespace lockstep {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr uint64_t kWavPcm = 1;
constexpr uint64_t kWavFloat = 3;
constexpr uint64_t kWavALaw = 6;
constexpr uint64_t kWavMuLaw = 7;
constexpr uint64_t kWavMp3 = 0x55;
constexpr uint64_t kWavExtensible = 0xfffe;

struct WavLayout {
  bool big_endian = false;
  bool extensible = false;
  uint64_t encoding = 0;
  uint64_t channels = 0;
  uint64_t sample_rate = 0;
  uint64_t frame_size = 0;
  uint64_t bits = 0;  // A sample's own bits may be fewer than its slot's.
  std::string_view data;

  uint64_t slot_size() const { return frame_size / channels; }
};

void read_format_chunk(std::string_view chunk, WavLayout& wav) {
  const auto field = [&](size_t at, size_t size) {
    return integer_at(chunk, at, size, wav.big_endian);
  };
  wav.encoding = field(0, 2);
  wav.channels = field(2, 2);
  wav.sample_rate = field(4, 4);
  wav.frame_size = field(12, 2);
  wav.bits = field(14, 2);
  wav.extensible = wav.encoding == kWavExtensible;
  if (wav.extensible) {
    if (field(18, 2) != 0) wav.bits = field(18, 2);
    wav.encoding = field(24, 4);
  }
  if (wav.channels == 0) fail_input("damaged: its header states 0 channels");
}

bool is_whole_chunk(std::string_view rest, bool big_endian) {
  return rest.size() >= 8 &&
         std::ranges::all_of(rest.substr(0, 4), [](char c) { return c >= ' ' && c <= '~'; }) &&
         integer_at(rest, 4, 4, big_endian) <= rest.size() - 8;
}

// A program that writes to a pipe cannot go back to fill in the size. It leaves zero, or about the
// largest signed or unsigned number.
bool is_unknown_size(uint64_t size, std::string_view rest, bool big_endian) {
  if (size == 0) return !is_whole_chunk(rest, big_endian);
  const bool near_limit = (size >= 0x7fff'0000 && size <= 0x8000'0000) ||
                          (size >= 0xffff'0000 && size <= 0xffff'ffff) || size >= INT64_MAX;
  return near_limit && size > rest.size();
}

// Some programs that leave the size unknown append tags, which are not samples.
std::string_view without_final_tags(std::string_view rest) {
  constexpr size_t kReach = 4096;
  const size_t at = rest.find("LIST", rest.size() - std::min(rest.size(), kReach));
  const bool ends_the_file = at != std::string_view::npos && at + 8 <= rest.size() &&
                             at + 8 + little_at(rest, at + 4, 4) == rest.size();
  return ends_the_file ? rest.substr(0, at) : rest;
}

// The outermost size is too often wrong to be worth checking.
WavLayout parse_wav(std::string_view bytes) {
  WavLayout wav{.big_endian = bytes.starts_with("RIFX")};
  std::optional<uint64_t> long_data_size;
  bool has_data = false;
  for (size_t at = 12; !has_data || wav.channels == 0;) {
    if (at + 8 > bytes.size()) {
      fail_input("truncated or damaged: it has no '{}' chunk", wav.channels == 0 ? "fmt" : "data");
    }
    const std::string_view name = bytes.substr(at, 4);
    const std::string_view rest = bytes.substr(at + 8);
    uint64_t size = integer_at(bytes, at + 4, 4, wav.big_endian);
    if (name == "ds64") long_data_size = little_at(rest, 8, 8);
    if (name == "fmt ") read_format_chunk(rest.substr(0, size), wav);
    if (name == "data") {
      if (long_data_size && size == 0xffff'ffff) size = *long_data_size;
      if (is_unknown_size(size, rest, wav.big_endian)) size = without_final_tags(rest).size();
      if (size > rest.size()) {
        fail_input("truncated: its header states {} bytes of samples, but it has {}", size,
                   rest.size());
      }
      wav.data = rest.substr(0, size);
      has_data = true;
    }
    at += 8 + size;
    // An odd chunk should be followed by a zero, which some writers leave out.
    if (size % 2 == 1 && at < bytes.size() && !is_whole_chunk(bytes.substr(at), wav.big_endian)) {
      ++at;
    }
  }
  return wav;
}

// The standard puts a narrow sample at the top of its slot, but ALSA and its like put it at the
// bottom, and the header does not say which. The spare bytes do. Returns how far to shift up.
uint64_t padding_above(const WavLayout& wav) {
  const uint64_t slot_bits = 8 * wav.slot_size();
  const uint64_t used_bits = (wav.bits + 7) / 8 * 8;
  if (wav.encoding != kWavPcm || used_bits >= slot_bits) return 0;
  const uint64_t spare_bits = slot_bits - used_bits;
  const uint64_t spare_mask = (uint64_t{1} << spare_bits) - 1;
  bool fits_top = true;
  bool fits_bottom = true;
  for (size_t at = 0; at < wav.data.size(); at += wav.slot_size()) {
    const uint64_t slot = integer_at(wav.data, at, wav.slot_size(), wav.big_endian);
    const bool negative = ((slot >> (used_bits - 1)) & 1U) != 0;
    fits_top = fits_top && (slot & spare_mask) == 0;
    fits_bottom =
        fits_bottom && (slot >> used_bits == 0 || (negative && slot >> used_bits == spare_mask));
  }
  if (fits_bottom && !(fits_top && wav.extensible)) return spare_bits;
  if (fits_top || wav.extensible) return 0;
  fail_input("damaged: its header states {}-bit samples, but they fill their {}-bit slots",
             wav.bits, slot_bits);
}

// Returns libsndfile's name for the samples, or 0 for integers of more than 32 bits.
int sndfile_subtype(const WavLayout& wav) {
  if (wav.encoding == kWavALaw) return SF_FORMAT_ALAW;
  if (wav.encoding == kWavMuLaw) return SF_FORMAT_ULAW;
  if (wav.encoding == kWavFloat) return wav.slot_size() == 4 ? SF_FORMAT_FLOAT : SF_FORMAT_DOUBLE;
  if (wav.slot_size() == 1) return SF_FORMAT_PCM_U8;
  if (wav.slot_size() == 2) return SF_FORMAT_PCM_16;
  if (wav.slot_size() == 3) return SF_FORMAT_PCM_24;
  return wav.slot_size() == 4 ? SF_FORMAT_PCM_32 : 0;
}

// Converts the integers that libsndfile cannot: very wide ones, and those low in their slots.
void convert_integers(const WavLayout& wav, uint64_t padding, Downmix& out) {
  const uint64_t size = wav.slot_size();
  const uint64_t shift = 64 - (8 * size) + padding;
  const size_t block_size = (65536 / wav.frame_size) * wav.frame_size;
  std::vector<float> block;
  for (size_t at = 0; at < wav.data.size(); at += block_size) {
    std::string bytes(wav.data.substr(at, block_size));
    block.resize(bytes.size() / size);
    bytes.append(8, '\0');  // Each slot is loaded as the start of eight bytes.
    for (size_t i = 0; i < block.size(); ++i) {
      uint64_t slot = 0;
      std::memcpy(&slot, &bytes[i * size], 8);
      if (wav.big_endian) slot = __builtin_bswap64(slot) >> (64 - (8 * size));
      block[i] = static_cast<float>(static_cast<int64_t>(slot << shift)) * 0x1p-63F;
    }
    out.add(block, wav.channels, wav.sample_rate);
  }
}

void check_slots(const WavLayout& wav) {
  const uint64_t size = wav.slot_size();
  const bool suits_encoding = wav.encoding == kWavPcm     ? size >= 1 && size <= 8
                              : wav.encoding == kWavFloat ? size == 4 || size == 8
                                                          : size == 1;
  if (suits_encoding && wav.frame_size % wav.channels == 0 && wav.bits >= 1 &&
      wav.bits <= 8 * size) {
    return;
  }
  fail_input("damaged: its header states {} channels of {} bits in frames of {} bytes",
             wav.channels, wav.bits, wav.frame_size);
}

void append_little(std::string& out, uint64_t value, size_t size) {
  for (size_t i = 0; i < size; ++i) out.push_back(static_cast<char>(value >> (8 * i)));
}

uint64_t sixteen_bits_of(float sample) {
  const float scaled = std::isnan(sample) ? 0 : std::clamp(sample * 32768, -32768.0F, 32767.0F);
  return static_cast<uint64_t>(std::lrint(scaled));
}

}  // namespace

void decode_wav(std::string_view bytes, Downmix& out) {
  WavLayout wav = parse_wav(bytes);
  if (wav.encoding == kWavMp3) return decode_mp3(wav.data, out);
  if (wav.encoding != kWavPcm && wav.encoding != kWavFloat && wav.encoding != kWavALaw &&
      wav.encoding != kWavMuLaw) {
    return decode_with_sndfile(bytes, out);
  }
  check_slots(wav);
  wav.data.remove_suffix(wav.data.size() % wav.frame_size);
  out.expect(wav.data.size() / wav.frame_size);

  const uint64_t padding = padding_above(wav);
  const int subtype = sndfile_subtype(wav);
  if (padding > 0 || subtype == 0) return convert_integers(wav, padding, out);
  decode_raw_samples(wav.data, subtype | (wav.big_endian ? SF_ENDIAN_BIG : SF_ENDIAN_LITTLE),
                     wav.channels, wav.sample_rate, out);
}

std::string encode_wav(const Audio& audio, WavSamples samples) {
  const bool is_float = samples == WavSamples::kFloat32;
  const uint64_t sample_size = is_float ? 4 : 2;
  const uint64_t data_size = audio.samples.size() * sample_size;
  // Every encoding but PCM needs the longer format chunk, and a count of frames.
  const uint64_t riff_size = (is_float ? 50 : 36) + data_size;
  if (riff_size > UINT32_MAX) {
    fail_input("{} samples are too many for a WAV file", format_count(std::ssize(audio.samples)));
  }
  std::string out = "RIFF";
  out.reserve(8 + riff_size);
  append_little(out, riff_size, 4);
  out += "WAVEfmt ";
  append_little(out, is_float ? 18 : 16, 4);
  append_little(out, is_float ? kWavFloat : kWavPcm, 2);
  append_little(out, audio.channels, 2);
  append_little(out, audio.sample_rate, 4);
  append_little(out, audio.sample_rate * audio.channels * sample_size, 4);
  append_little(out, audio.channels * sample_size, 2);
  append_little(out, 8 * sample_size, 2);
  if (is_float) {
    append_little(out, 0, 2);
    out += "fact";
    append_little(out, 4, 4);
    append_little(out, audio.frames(), 4);
  }
  out += "data";
  append_little(out, data_size, 4);
  const int64_t frames = audio.frames();
  for (int64_t frame = 0; frame < frames; ++frame) {
    for (int64_t channel = 0; channel < audio.channels; ++channel) {
      const float sample = audio.samples[(channel * frames) + frame];
      append_little(out, is_float ? std::bit_cast<uint32_t>(sample) : sixteen_bits_of(sample),
                    sample_size);
    }
  }
  return out;
}

}  // namespace lockstep
