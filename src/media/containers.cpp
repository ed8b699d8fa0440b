#include "media/containers.h"

#include <algorithm>
#include <bit>

#include "media/bytes.h"

namespace lockstep {
namespace {

// A walk over a file's parts ends here, and leaves the rest to ffmpeg.
constexpr int kMostContainerParts = 100'000;

uint64_t end_of_part(uint64_t start, uint64_t length) {
  return start + std::min(length, UINT64_MAX - start);
}

void require_part_at(std::string_view name, uint64_t at) {
  if (std::ranges::all_of(name, [](char c) { return c >= ' ' && c <= '~'; })) return;
  fail_input("damaged: no part of the container starts at byte {}", at);
}

// Whatever else overshoots the end is a tag or padding that some program has appended.
uint64_t stated_mp4_size(uint64_t size, const ReadBytes& read) {
  uint64_t at = 0;
  bool has_fragments = false;  // No index then says how much more there should be.
  for (int part = 0; part < kMostContainerParts && size - at >= 8; ++part) {
    const std::string header = read(at, std::min<uint64_t>(16, size - at));
    const uint64_t length = big_at(header, 0, 4) == 1 ? big_at(header, 8, 8) : big_at(header, 0, 4);
    const std::string name = header.substr(4, 4);
    if (has_fragments) require_part_at(name, at);
    has_fragments = has_fragments || name == "moof";
    if (length < 8) break;  // 0 stands for the rest of the file.
    if (length > size - at) {
      return name == "mdat" || name == "moov" || name == "moof" ? end_of_part(at, length) : 0;
    }
    at += length;
  }
  return 0;
}

uint64_t stated_caf_size(uint64_t size, const ReadBytes& read) {
  uint64_t at = 8;
  for (int part = 0; part < kMostContainerParts && at <= size && size - at >= 12; ++part) {
    const uint64_t length = big_at(read(at, 12), 4, 8);
    if (length == UINT64_MAX) return 0;  // The part runs to the end of the file.
    at = end_of_part(at + 12, length);
  }
  return at;
}

// A file is a header and a segment. Each has a name of four bytes, and then a length whose leading
// zeros say how many more bytes it takes. All ones stand for a length that the writer did not know.
uint64_t stated_matroska_size(std::string_view head) {
  uint64_t at = 0;
  for (const std::string_view name : {"\x1a\x45\xdf\xa3", "\x18\x53\x80\x67"}) {
    if (!has_text_at(head, at, name)) return 0;
    const size_t width = std::countl_zero(static_cast<uint8_t>(big_at(head, at + 4, 1))) + 1;
    if (width > 8) return 0;
    const uint64_t unknown = (uint64_t{1} << (7 * width)) - 1;
    const uint64_t length = big_at(head, at + 4, width) & unknown;
    if (length == unknown) return 0;
    at += 4 + width + length;
  }
  return at;
}

// The walk goes into every list, since ffmpeg would skip to the next sound part in silence.
uint64_t stated_avi_size(uint64_t size, const ReadBytes& read) {
  const uint64_t length = little_at(read(0, std::min<uint64_t>(size, 8)), 4, 4);
  const uint64_t end = length == UINT32_MAX ? size : length + 8;
  uint64_t at = 12;
  for (int part = 0; part < kMostContainerParts && end <= size && at + 8 <= end; ++part) {
    const std::string header = read(at, 8);
    require_part_at(header.substr(0, 4), at);
    at += header.starts_with("LIST") ? 12 : 8 + ((little_at(header, 4, 4) + 1) / 2 * 2);
  }
  return end;
}

uint64_t stated_container_size(Format format, uint64_t size, const ReadBytes& read) {
  if (format == Format::kMp4) return stated_mp4_size(size, read);
  if (format == Format::kCaf) return stated_caf_size(size, read);
  if (format == Format::kAvi) return stated_avi_size(size, read);
  if (format != Format::kMatroska) return 0;
  return stated_matroska_size(read(0, std::min<uint64_t>(size, 4096)));
}

}  // namespace

void require_whole_container(Format format, uint64_t size, const ReadBytes& read) {
  if (const uint64_t stated = stated_container_size(format, size, read); stated > size) {
    fail_input("truncated: its header states {} bytes, but it has {}", stated, size);
  }
}

}  // namespace lockstep
