#include <algorithm>
#include <array>

#include "media/array.h"
#include "media/audio.h"
#include "media/image.h"
#include "store/inspection.h"
#include "store/numbers.h"
#include "store/table/name_index.h"

namespace lockstep {
namespace {

int64_t find_item(const Store& store, std::string_view name) {
  for (const Reject& reject : store.manifest().rejected) {
    if (reject.name == name) fail_input("{} was rejected when packed: {}", name, reject.reason);
  }
  const std::optional<int64_t> item = NameIndex(store.names().views).find(name);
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
  const std::vector<int64_t> shape = store.shape(item);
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

}  // namespace

std::string extract_item(const Store& store, std::string_view name, const fs::path& file) {
  std::string extension = file.extension().string();
  std::ranges::transform(extension, extension.begin(),
                         [](unsigned char c) { return static_cast<char>(std::tolower(c)); });
  const char* natural = std::array{".wav", ".png", ".npy"}[static_cast<size_t>(store.kind())];
  if (!extension.empty() && extension != natural && extension != ".npy") {
    fail_input("an item of kind \"{}\" is written as {}{}, but --out is {}", name_of(store.kind()),
               natural, store.kind() == StoreKind::kArray ? "" : " or .npy", file.string());
  }
  return encode_item(store, find_item(store, name), extension == ".npy");
}

}  // namespace lockstep
