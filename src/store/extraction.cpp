#include <algorithm>
#include <array>

#include "media/array.h"
#include "store/inspection.h"
#include "store/stored_item.h"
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

// A mask is [height, width], and a picture [height, width, 3].
Array array_of_raster(const Raster& raster, StoreKind kind) {
  Array array{ElementType::kUInt16, {raster.height, raster.width}};
  if (kind == StoreKind::kImage) array.shape.push_back(3);
  const int64_t copies = kind == StoreKind::kImage ? 3 / raster.channels : 1;
  for (const uint16_t& sample : raster.samples) {
    for (int64_t i = 0; i < copies; ++i)
      array.bytes.append(reinterpret_cast<const char*>(&sample), 2);
  }
  return array;
}

std::string encode_audio_item(const StoredItem& stored, bool as_npy) {
  const Audio audio = stored.audio();
  if (!as_npy) {
    return encode_wav(
        audio, stored.encoding == Encoding::kInt16 ? WavSamples::kInt16 : WavSamples::kFloat32);
  }
  return encode_npy({ElementType::kFloat32,
                     audio.channels == 1 ? std::vector{audio.frames()} : stored.shape,
                     {reinterpret_cast<const char*>(audio.samples.data()),
                      audio.samples.size() * sizeof(float)}});
}

}  // namespace

std::string encode_item(const Store& store, int64_t item, bool as_npy) {
  const StoredItem stored(store, item);
  if (stored.kind == StoreKind::kArray)
    return encode_npy(stored_array(stored.encoding, stored.shape, stored.bytes));
  if (stored.kind == StoreKind::kAudio) return encode_audio_item(stored, as_npy);
  if (stored.kind == StoreKind::kMask || stored.encoding == Encoding::kPng16) {
    const Raster raster = stored.raster();
    return as_npy ? encode_npy(array_of_raster(raster, stored.kind)) : encode_raster_png(raster);
  }
  const Image image = stored.image();
  if (!as_npy) return encode_png(image);
  return encode_npy({ElementType::kUInt8,
                     {image.height, image.width, 3},
                     {image.pixels.begin(), image.pixels.end()}});
}

std::string extract_item(const Store& store, std::string_view name, const fs::path& file) {
  std::string extension = file.extension().string();
  std::ranges::transform(extension, extension.begin(),
                         [](unsigned char c) { return static_cast<char>(std::tolower(c)); });
  const char* natural =
      std::array{".wav", ".png", ".npy", ".png"}[static_cast<size_t>(store.kind())];
  if (!extension.empty() && extension != natural && extension != ".npy") {
    fail_input("an item of kind \"{}\" is written as {}{}, but --out is {}", name_of(store.kind()),
               natural, store.kind() == StoreKind::kArray ? "" : " or .npy", file.string());
  }
  return encode_item(store, find_item(store, name), extension == ".npy");
}

}  // namespace lockstep
