#include "store/order.h"

#include <algorithm>
#include <cmath>

namespace lockstep {
namespace {

/// The crop at the item's origin, clipped to it.
Crop first_crop(const CropRule& rule, PixelSize size) {
  const PixelSize full = rule.crop.value_or(size);
  return {size, {0, 0, std::min(full.height, size.height), std::min(full.width, size.width)}};
}

}  // namespace

int64_t item_at(int64_t seed, std::string_view table, int64_t position, int64_t items) {
  const Key epoch = Key(seed).fold("order").fold(table).fold(position / items);
  return permuted(epoch, position % items, items);
}

Key sample_key(int64_t seed, std::string_view table, int64_t position) {
  return Key(seed).fold("sample").fold(table).fold(position);
}

std::string_view stem_of(std::string_view name) {
  const size_t dot = name.find_last_of("./");
  const bool has_extension =
      dot != std::string_view::npos && dot > 0 && name[dot] == '.' && name[dot - 1] != '/';
  return has_extension ? name.substr(0, dot) : name;
}

int64_t held_out_count(double share, int64_t items) {
  return std::clamp<int64_t>(std::llround(share * static_cast<double>(items)), 1, items);
}

PixelSize CropRule::resized(PixelSize item, int64_t side) const {
  if (size) return *size;
  if (short_side.empty()) return item;
  const PixelSize scaled = with_short_side(item, side);
  const auto rounded = [&](int64_t length) { return std::max(length / multiple, int64_t{1}); };
  return {rounded(scaled.height) * multiple, rounded(scaled.width) * multiple};
}

PixelSize CropRule::smallest(PixelSize item) const {
  return resized(item, short_side.empty() ? 0 : short_side.front());
}

Crop random_crop(const CropRule& rule, PixelSize item, Key key) {
  // There are always four draws, so that turning one option on moves nothing else.
  Random random(key);
  const bool ranged = !rule.short_side.empty();
  const int64_t side =
      random.integer(ranged ? rule.short_side.front() : 0, ranged ? rule.short_side.back() : 0);
  Crop crop = first_crop(rule, rule.resized(item, side));
  const auto start = [&](int64_t slack) {
    return random.integer(0, slack / rule.align) * rule.align;
  };
  crop.window.top = start(crop.size.height - crop.window.height);
  crop.window.left = start(crop.size.width - crop.window.width);
  crop.flip = random.integer(0, 1) == 1 && rule.flip;
  return crop;
}

Crop centre_crop(const CropRule& rule, PixelSize item) {
  Crop crop = first_crop(rule, rule.smallest(item));
  crop.window.top = (crop.size.height - crop.window.height) / 2 / rule.align * rule.align;
  crop.window.left = (crop.size.width - crop.window.width) / 2 / rule.align * rule.align;
  return crop;
}

int64_t consecutive_crops(const CropRule& rule, PixelSize item) {
  return rule.crop ? std::max<int64_t>(item.width / rule.crop->width, 1) : 1;
}

Crop consecutive_crop(const CropRule& rule, PixelSize item, int64_t index) {
  Crop crop = first_crop(rule, item);
  crop.window.left = index * crop.window.width;
  return crop;
}

}  // namespace lockstep
