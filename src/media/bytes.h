#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <string_view>

#include "core/error.h"

/// These functions read the headers of media files, and check every bound.
namespace lockstep {

/// Deflate never shrinks its input by more than this, which exposes a header that lies.
inline constexpr int64_t kMaxDeflateRatio = 1032;

inline bool has_text_at(std::string_view bytes, size_t offset, std::string_view text) {
  return offset <= bytes.size() && bytes.substr(offset).starts_with(text);
}

/// Returns the unsigned integer of `size` bytes, at most 8, at `offset`.
inline uint64_t integer_at(std::string_view bytes, size_t offset, size_t size, bool big_endian) {
  if (offset > bytes.size() || size > bytes.size() - offset) {
    fail_input("truncated: the file ends inside a header");
  }
  uint64_t value = 0;
  for (size_t i = 0; i < size; ++i) {
    value = (value << 8U) | static_cast<uint8_t>(bytes[offset + (big_endian ? i : size - 1 - i)]);
  }
  return value;
}

inline uint64_t little_at(std::string_view bytes, size_t offset, size_t size) {
  return integer_at(bytes, offset, size, false);
}

inline uint64_t big_at(std::string_view bytes, size_t offset, size_t size) {
  return integer_at(bytes, offset, size, true);
}

inline const uint8_t* unsigned_data(std::string_view bytes) {
  return reinterpret_cast<const uint8_t*>(bytes.data());
}

/// Returns the size of the ID3v2 tag that `bytes` starts with, or 0.
inline size_t id3_tag_size(std::string_view bytes) {
  if (bytes.size() < 10 || !bytes.starts_with("ID3") || unsigned_data(bytes)[3] > 4) return 0;
  size_t size = 0;
  for (size_t i = 6; i < 10; ++i) size = (size << 7U) | (unsigned_data(bytes)[i] & 0x7fU);
  const bool has_footer = (unsigned_data(bytes)[5] & 0x10U) != 0;
  return size + (has_footer ? 20 : 10);
}

/// A file in memory, for libraries that read through callbacks.
struct MemoryFile {
  std::string_view bytes;
  int64_t position = 0;

  int64_t read(void* out, int64_t count) {
    count = std::min(count, std::ssize(bytes) - position);
    if (count <= 0) return 0;
    std::memcpy(out, bytes.data() + position, count);
    position += count;
    return count;
  }

  /// Moves the position as `lseek` does, and returns it or -1.
  int64_t seek(int64_t offset, int whence) {
    const int64_t base = whence == SEEK_SET ? 0 : whence == SEEK_CUR ? position : std::ssize(bytes);
    if (offset < -base || offset > INT64_MAX - base) return -1;
    return position = base + offset;
  }
};

}  // namespace lockstep
