#include "run/event_records.h"

#include <crc32c/crc32c.h>

#include <algorithm>
#include <bit>
#include <fstream>

#include "core/error.h"
#include "media/bytes.h"

namespace lockstep::events {
namespace {

static_assert(std::endian::native == std::endian::little);

// These field numbers come from TensorBoard's event.proto and summary.proto.
enum EventField : uint8_t { kWallTime = 1, kStep, kFileVersion, kSummary = 5, kSessionLog = 7 };
enum ValueField : uint8_t { kTag = 1, kSimpleValue, kImage = 4, kAudio = 6 };
enum ImageField : uint8_t { kHeight = 1, kWidth, kColorspace, kEncodedImage };
enum AudioField : uint8_t { kSampleRate = 1, kChannels, kFrames, kEncodedAudio, kContentType };
constexpr uint8_t kSummaryValue = 1;
constexpr uint8_t kSessionStatus = 1;
constexpr uint8_t kSessionStart = 1;

enum Wire : uint8_t { kVarint = 0, kFixed64 = 1, kSized = 2, kFixed32 = 5 };

constexpr size_t kLengthBytes = 8;
constexpr size_t kCrcBytes = 4;

// The format stores a CRC-32C that is rotated and offset.
uint32_t masked_crc(std::string_view bytes) {
  return std::rotr(crc32c::Crc32c(bytes.data(), bytes.size()), 15) + 0xa282ead8U;
}

template <class T>
std::string bytes_of(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7U) bytes += static_cast<char>(value | 0x80U);
  return bytes + static_cast<char>(value);
}

char key_of(unsigned field, Wire wire) {
  return static_cast<char>((field << 3U) | wire);
}

std::string integer_field(unsigned field, uint64_t value) {
  return key_of(field, kVarint) + varint(value);
}

std::string float_field(unsigned field, double value) {
  return key_of(field, kFixed32) + bytes_of(static_cast<float>(value));
}

std::string sized_field(unsigned field, std::string_view bytes) {
  return (key_of(field, kSized) + varint(bytes.size())).append(bytes);
}

std::string event_record(Stamp stamp, EventField field, std::string_view content) {
  const std::string event = key_of(kWallTime, kFixed64) + bytes_of(stamp.time) +
                            integer_field(kStep, static_cast<uint64_t>(stamp.step)) +
                            sized_field(field, content);
  const std::string length = bytes_of(uint64_t{event.size()});
  return length + bytes_of(masked_crc(length)) + event + bytes_of(masked_crc(event));
}

std::string tagged_value(std::string_view tag, const std::string& content) {
  return sized_field(kSummaryValue, sized_field(kTag, tag) + content);
}

std::optional<std::string> image_field(std::string_view png) {
  if (png.size() < 26 || !png.starts_with("\x89PNG")) return std::nullopt;
  // PNG's colour type has a bit for colour and one for alpha; the event wants the channels.
  const auto type = little_at(png, 25, 1);
  const uint64_t channels = 1 + (type & 2U) + ((type >> 2U) & 1U);
  return sized_field(kImage, integer_field(kHeight, big_at(png, 20, 4)) +
                                 integer_field(kWidth, big_at(png, 16, 4)) +
                                 integer_field(kColorspace, channels) +
                                 sized_field(kEncodedImage, png));
}

// Expects the layout of `encode_wav`, with the format chunk first and the samples last.
std::optional<std::string> audio_field(std::string_view wav) {
  const size_t data = wav.starts_with("RIFF") ? wav.find("data", 36) : std::string_view::npos;
  if (data == std::string_view::npos || data + 8 > wav.size()) return std::nullopt;
  const size_t frame_bytes = std::max<size_t>(little_at(wav, 32, 2), 1);
  return sized_field(kAudio, float_field(kSampleRate, static_cast<double>(little_at(wav, 24, 4))) +
                                 integer_field(kChannels, little_at(wav, 22, 2)) +
                                 integer_field(kFrames, (wav.size() - data - 8) / frame_bytes) +
                                 sized_field(kEncodedAudio, wav) +
                                 sized_field(kContentType, "audio/wav"));
}

// Takes a key and the varint after it, which is a value or a size, off the front of `bytes`.
std::optional<uint64_t> take_field(std::string_view& bytes, unsigned field, Wire wire) {
  if (!bytes.starts_with(key_of(field, wire))) return std::nullopt;
  uint64_t value = 0;
  for (size_t i = 1; i < std::min<size_t>(bytes.size(), 11); ++i) {
    const auto byte = static_cast<uint8_t>(bytes[i]);
    value |= uint64_t{byte & 0x7fU} << (7 * (i - 1));
    if (byte >= 0x80) continue;
    bytes.remove_prefix(i + 1);
    return value;
  }
  return std::nullopt;
}

// Returns the step and first tag if `event` is a summary.
std::optional<std::pair<int64_t, std::string_view>> summary_in(std::string_view event) {
  event.remove_prefix(std::min(event.size(), 1 + sizeof(Stamp::time)));
  const auto step = take_field(event, kStep, kVarint);
  if (!step || !take_field(event, kSummary, kSized) || !take_field(event, kSummaryValue, kSized))
    return std::nullopt;
  const uint64_t tag_size = take_field(event, kTag, kSized).value_or(0);
  return std::pair(static_cast<int64_t>(*step), event.substr(0, tag_size));
}

// Reads `size` bytes and the checksum after them. Returns false if they are cut short or differ.
bool read_checked(std::istream& input, uint64_t size, std::string& bytes) {
  bytes.resize(size + kCrcBytes);
  if (!input.read(bytes.data(), std::ssize(bytes))) return false;
  const auto crc = little_at(bytes, size, 4);
  bytes.resize(size);
  return crc == masked_crc(bytes);
}

// A length has a checksum of its own, so a record can be found without those before it.
std::optional<uint64_t> find_record(const InputFile& file, uint64_t from, uint64_t to) {
  constexpr size_t kHeaderBytes = kLengthBytes + kCrcBytes;
  std::string block(std::min(to + kHeaderBytes, file.size()) - from, '\0');
  file.read(from, block.data(), block.size());
  for (size_t at = 0; at + kHeaderBytes <= block.size(); ++at) {
    const std::string_view header = std::string_view(block).substr(at, kHeaderBytes);
    if (little_at(header, 0, kLengthBytes) <= file.size() &&
        little_at(header, kLengthBytes, kCrcBytes) == masked_crc(header.substr(0, kLengthBytes)))
      return from + at;
  }
  return std::nullopt;
}

}  // namespace

std::string opening_records(Stamp first) {
  return event_record({first.time, 0}, kFileVersion, "brain.Event:2") +
         event_record(first, kSessionLog, integer_field(kSessionStatus, kSessionStart));
}

std::string scalars_record(Stamp stamp, const Scalars& scalars) {
  std::string summary;
  for (const auto& [tag, value] : scalars)
    summary += tagged_value(tag, float_field(kSimpleValue, value));
  return event_record(stamp, kSummary, summary);
}

std::optional<std::string> media_record(Stamp stamp, std::string_view tag, std::string_view file) {
  std::optional<std::string> content = image_field(file);
  if (!content) content = audio_field(file);
  if (!content) return std::nullopt;
  return event_record(stamp, kSummary, tagged_value(tag, *content));
}

uint64_t read_until(const fs::path& file, int64_t last_step,
                    const std::function<void(int64_t, std::string_view)>& visit, uint64_t offset) {
  std::ifstream input(file, std::ios::binary);
  if (!input) fail("cannot read {}: {}", file.string(), system_error_text());
  const uint64_t file_size = fs::file_size(file);
  input.seekg(static_cast<std::streamoff>(offset));
  for (std::string bytes; read_checked(input, kLengthBytes, bytes);) {
    const auto size = little_at(bytes, 0, 8);
    if (size > file_size - offset || !read_checked(input, size, bytes)) break;
    if (const auto summary = summary_in(bytes)) {
      if (summary->first > last_step) break;
      visit(summary->first, summary->second);
    }
    offset += kLengthBytes + size + (2 * kCrcBytes);
  }
  if (input.bad()) fail("cannot read {}: {}", file.string(), system_error_text());
  return offset;
}

uint64_t find_last_steps(const fs::path& file, int64_t last_step) {
  constexpr uint64_t kSoughtBytes = 32'768;
  const InputFile input(file);
  for (uint64_t tail = kSoughtBytes; tail < input.size(); tail *= 2) {
    std::optional<uint64_t> start;
    for (uint64_t from = input.size() - tail; !start && from < input.size(); from += kSoughtBytes)
      start = find_record(input, from, from + kSoughtBytes);
    if (!start) continue;
    int64_t first = INT64_MAX;
    int64_t last = INT64_MIN;
    const auto note = [&](int64_t step, std::string_view /*tag*/) {
      first = std::min(first, step);
      last = step;
    };
    read_until(file, last_step, note, *start);
    if (first < last) return *start;
  }
  return 0;
}

}  // namespace lockstep::events
