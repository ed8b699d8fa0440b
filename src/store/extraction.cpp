#include <zlib.h>

#include <algorithm>
#include <array>

#include "core/file_system.h"
#include "media/array.h"
#include "media/audio.h"
#include "media/bytes.h"
#include "media/image.h"
#include "store/inspection.h"
#include "store/numbers.h"
#include "store/table/name_index.h"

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

// The comment goes at the end, since simple readers expect the samples straight after the format.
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

int64_t find_item(const Store& store, std::string_view name) {
  for (const Reject& reject : store.manifest().rejected) {
    if (reject.name == name) fail_input("{} was rejected when packed: {}", name, reject.reason);
  }
  const std::optional<int64_t> item = NameIndex(store.names()).find(name);
  if (item == NameIndex::kAmbiguous) {
    fail_input("'{}' fits several items of {}; give the whole name", name, store.folder().string());
  }
  if (item) return *item;
  fail_input("{} has no item '{}'{}", store.folder().string(), name,
             store.size() > 0 ? fmt::format("; its names are like '{}'", store.name(0)) : "");
}

Array stored_array(Encoding encoding, std::span<const int64_t> shape, std::string_view bytes) {
  auto type = ElementType::kBool;
  while (element_name(type) != name_of(encoding)) {
    type = static_cast<ElementType>(static_cast<int>(type) + 1);
  }
  return {type, {shape.begin(), shape.end()}, std::string(bytes)};
}

std::string encode_item(const Store& store, int64_t item, bool as_npy) {
  std::vector<uint8_t> buffer;
  const std::span<const uint8_t> stored = store.read(item, buffer);
  const std::string_view bytes(reinterpret_cast<const char*>(stored.data()), stored.size());
  const std::span<const int64_t> shape = store.shape(item);
  const Encoding encoding = store.encoding(item);
  if (store.kind() == StoreKind::kArray) return encode_npy(stored_array(encoding, shape, bytes));
  if (store.kind() == StoreKind::kImage) {
    const Image image =
        encoding == Encoding::kUint8
            ? Image{shape[2], shape[1], {stored.begin(), stored.end()}}
            : decode_image(bytes, {shape[1] * shape[2], std::numeric_limits<int64_t>::max()});
    if (!as_npy) return encode_png(image);
    return encode_npy({ElementType::kUInt8,
                       {image.height, image.width, 3},
                       {image.pixels.begin(), image.pixels.end()}});
  }
  Audio audio{store.manifest().settings.sample_rate, std::vector<float>(shape[1])};
  convert_numbers(encoding, stored.data(), shape[1], audio.samples.data(),
                  static_cast<float>(1 / full_scale(StoreKind::kAudio, encoding)), 0);
  if (!as_npy) {
    return encode_wav(audio,
                      encoding == Encoding::kInt16 ? WavSamples::kInt16 : WavSamples::kFloat32);
  }
  return encode_npy(
      {ElementType::kFloat32,
       {shape[1]},
       {reinterpret_cast<const char*>(audio.samples.data()), shape[1] * sizeof(float)}});
}

// An existing file without lockstep's comment may be the item's original, so it is never replaced.
void write_item_file(const fs::path& file, std::string bytes) {
  if (path_exists(file) && !has_item_comment(file)) {
    fail_input("{} exists, and `lockstep inspect` did not write it; remove it, or name a new file",
               file.string());
  }
  const bool is_png = bytes.starts_with("\x89PNG");
  const auto add_comment = is_png                      ? comment_png
                           : bytes.starts_with("RIFF") ? comment_wav
                                                       : comment_npy;
  add_comment(bytes);
  write_file(file, bytes, /*durable=*/false);
}

}  // namespace

void extract_item(const Store& store, std::string_view name, const fs::path& file) {
  std::string extension = file.extension().string();
  std::ranges::transform(extension, extension.begin(),
                         [](unsigned char c) { return static_cast<char>(std::tolower(c)); });
  const char* natural = std::array{".wav", ".png", ".npy"}[static_cast<size_t>(store.kind())];
  if (!extension.empty() && extension != natural && extension != ".npy") {
    fail_input("an item of kind \"{}\" is written as {}{}, but --out is {}", name_of(store.kind()),
               natural, store.kind() == StoreKind::kArray ? "" : " or .npy", file.string());
  }
  write_item_file(file, encode_item(store, find_item(store, name), extension == ".npy"));
}

}  // namespace lockstep
