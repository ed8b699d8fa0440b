#include "store/stored_item.h"

#include "store/numbers.h"

namespace lockstep {

StoredItem::StoredItem(const Store& store, int64_t item)
    : kind(store.kind()),
      sample_rate(store.settings().sample_rate),
      encoding(store.encoding(item)),
      shape(store.shape(item)) {
  std::vector<uint8_t> buffer;
  const std::span<const uint8_t> stored = store.read(item, buffer);
  bytes.assign(reinterpret_cast<const char*>(stored.data()), stored.size());
}

Audio StoredItem::audio() const {
  Audio audio{sample_rate, std::vector<float>(shape[0] * shape[1]), shape[0], shape[0]};
  convert_numbers(encoding, bytes.data(), std::ssize(audio.samples), audio.samples.data(),
                  static_cast<float>(1 / full_scale(kind, encoding)), 0);
  return audio;
}

Raster StoredItem::raster() const {
  return kind == StoreKind::kMask ? decode_mask(bytes, limits_for_stored(shape[0], shape[1]))
                                  : decode_deep_image(bytes, limits_for_stored(shape[1], shape[2]));
}

Image StoredItem::image() const {
  if (encoding == Encoding::kUint8) return {shape[2], shape[1], {bytes.begin(), bytes.end()}};
  return decode_image(bytes, limits_for_stored(shape[1], shape[2]));
}

}  // namespace lockstep
