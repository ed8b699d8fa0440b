#include "run/own_files.h"

#include <algorithm>
#include <cstring>
#include <string_view>

#include "core/error.h"
#include "core/safetensors_header.h"
#include "media/bytes.h"

namespace lockstep {
namespace {

using std::string_view_literals::operator""sv;

// Each mark is its format's own field for the name of the software. PNG's ends with its CRC.
constexpr std::string_view kPngMark = "\0\0\0\x11tEXtSoftware\0lockstep\xd0\x7d\x4f\x27"sv;
constexpr std::string_view kWavMark = "LIST\x16\0\0\0INFOISFT\x0a\0\0\0lockstep\0\0"sv;
constexpr size_t kPngHeaderEnd = 33;
constexpr size_t kWavFormatStart = 20;

// NPY has no such field, and some readers refuse a comment. So its mark is that the header is
// padded with spaces to this size, where other writers stop at 64 or 128.
constexpr size_t kNpyMarkedHeader = 448;
constexpr size_t kNpyPreamble = 10;

template <class Number>
void set_number_at(std::string& bytes, size_t offset, size_t value) {
  const auto number = static_cast<Number>(value);
  std::memcpy(bytes.data() + offset, &number, sizeof number);
}

std::string start_of_file(const InputFile& file, uint64_t size) {
  std::string bytes(std::min(size, file.size()), '\0');
  file.read(0, bytes.data(), bytes.size());
  return bytes;
}

bool has_own_mark(const InputFile& file) {
  const std::string start = start_of_file(file, kNpyMarkedHeader);
  if (start.starts_with("\x89PNG")) return start.find(kPngMark) == kPngHeaderEnd;
  if (start.starts_with("RIFF")) return start.find(kWavMark) != std::string::npos;
  return start.starts_with("\x93NUMPY\x01") && start.size() == kNpyMarkedHeader &&
         little_at(start, kNpyPreamble - 2, 2) == kNpyMarkedHeader - kNpyPreamble;
}

bool has_metadata_key(const InputFile& file, const std::string& key) {
  constexpr size_t kStart = sizeof(uint64_t);
  if (file.size() < kStart) return false;
  const uint64_t length = little_at(start_of_file(file, kStart), 0, kStart);
  if (length > std::min(SafetensorsHeader::kMaxBytes, file.size() - kStart)) return false;
  const std::string json = start_of_file(file, kStart + length).substr(kStart);
  try {
    return SafetensorsHeader::parse(json, file.size() - kStart - length).metadata.contains(key);
  } catch (const InputError&) {
    return false;
  }
}

template <class IsOwn>
void refuse_foreign_file(const fs::path& path, const std::string& what, const IsOwn& is_own) {
  if (!fs::exists(path)) return;
  if (fs::is_regular_file(path)) {
    const InputFile file(path);
    if (file.size() == 0 || is_own(file)) return;
  }
  fail_input("{} exists and is not {}, so it is not replaced; remove it, or use another --out",
             path.string(), what);
}

}  // namespace

std::string mark_as_own(std::string bytes) {
  if (bytes.starts_with("\x89PNG")) {
    bytes.insert(kPngHeaderEnd, kPngMark);
  } else if (bytes.starts_with("RIFF") && bytes.size() + kWavMark.size() <= UINT32_MAX) {
    bytes.insert(kWavFormatStart + little_at(bytes, kWavFormatStart - 4, 4), kWavMark);
    set_number_at<uint32_t>(bytes, 4, bytes.size() - 8);
  } else if (bytes.starts_with("\x93NUMPY\x01")) {
    const size_t end = kNpyPreamble + little_at(bytes, kNpyPreamble - 2, 2);
    if (end > kNpyMarkedHeader) return bytes;
    bytes.insert(end - 1, kNpyMarkedHeader - end, ' ');
    set_number_at<uint16_t>(bytes, kNpyPreamble - 2, kNpyMarkedHeader - kNpyPreamble);
  }
  return bytes;
}

void check_may_replace(const fs::path& path) {
  refuse_foreign_file(path, "marked as lockstep's own", has_own_mark);
}

void check_may_replace_tensors(const fs::path& path, const std::string& key,
                               const std::string& what) {
  refuse_foreign_file(path, what,
                      [&](const InputFile& file) { return has_metadata_key(file, key); });
}

}  // namespace lockstep
