#include "store/item_file.h"

#include <zlib.h>

#include <algorithm>
#include <array>

#include "core/file_system.h"
#include "media/bytes.h"

namespace lockstep {
namespace {

constexpr std::string_view kItemComment = "lockstep inspect";

std::string integer_bytes(uint64_t value, size_t size, bool big_endian = false) {
  std::string bytes;
  for (size_t i = 0; i < size; ++i) bytes += static_cast<char>(value >> (8 * i));
  if (big_endian) std::ranges::reverse(bytes);
  return bytes;
}

void comment_png(std::string& bytes) {
  constexpr size_t kHeaderEnd = 33;
  const std::string chunk = fmt::format("tEXtSoftware{}{}", '\0', kItemComment);
  const uint64_t sum = crc32_z(0, reinterpret_cast<const Bytef*>(chunk.data()), chunk.size());
  bytes.insert(kHeaderEnd,
               integer_bytes(chunk.size() - 4, 4, true) + chunk + integer_bytes(sum, 4, true));
}

// At the end, since simple readers expect the samples straight after the format.
void comment_wav(std::string& bytes) {
  const std::string text = std::string(kItemComment) + std::string(2, '\0');
  const std::string list = "INFOISFT" + integer_bytes(text.size(), 4) + text;
  bytes += "LIST" + integer_bytes(list.size(), 4) + list;
  bytes.replace(4, 4, integer_bytes(bytes.size() - 8, 4));
}

// The header is a line of Python, and its length stays a multiple of 64.
void comment_npy(std::string& bytes) {
  const uint64_t length = little_at(bytes, 8, 2);
  bytes.insert(10 + length - 1, fmt::format(" # {:<61}", kItemComment));
  bytes.replace(8, 2, integer_bytes(length + 64, 2));
}

bool has_item_comment(const fs::path& path) {
  const InputFile file(path);
  std::string ends(std::min<uint64_t>(file.size(), 1024), '\0');
  return std::ranges::any_of(std::array{uint64_t{0}, file.size() - ends.size()}, [&](uint64_t at) {
    file.read(at, ends.data(), ends.size());
    return ends.find(kItemComment) != std::string::npos;
  });
}

}  // namespace

void write_item_file(const fs::path& file, std::string bytes) {
  if (path_exists(file) && !has_item_comment(file)) {
    fail_input("{} exists, and `lockstep inspect` did not write it; remove it, or name a new file",
               file.string());
  }
  const bool is_png = bytes.starts_with("\x89PNG");
  (is_png ? comment_png : bytes.starts_with("RIFF") ? comment_wav : comment_npy)(bytes);
  write_file(file, bytes, /*durable=*/false);
}

}  // namespace lockstep
