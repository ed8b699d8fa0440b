#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "core/random.h"
#include "media/resize.h"

/// Which sample stands where in a run. These are pure functions, versioned by `kRandomVersion` and
/// pinned by test vectors: a change to any result would change every resumed run.
namespace lockstep {

/// Which of a table's `items` stands at `position` of the run. Each epoch is a fresh shuffle.
int64_t item_at(int64_t seed, std::string_view table, int64_t position, int64_t items);

/// The randomness of the sample at `position`: its size, crop and flip.
Key sample_key(int64_t seed, std::string_view table, int64_t position);

/// A name less its extension, by which items are paired and split.
std::string_view stem_of(std::string_view name);

/// Items, or groups of them, are held out in the order of this rank. An item's `hash` is the
/// `text_hash` of its stem, so its fate does not depend on its extension or its place.
class SplitRank {
 public:
  explicit SplitRank(int64_t split_seed) : key_(Key(split_seed).fold("split")) {}
  uint64_t operator()(uint64_t hash) const { return key_.fold(static_cast<int64_t>(hash)).bits(); }

 private:
  Key key_;
};

/// How many of `items` a share holds out: it is rounded, and at least one.
int64_t held_out_count(double share, int64_t items);

/// How a table takes samples from its items. A sequence counts as a picture one row high.
struct CropRule {
  std::vector<int64_t> short_side;  ///< The least and the most short side, or empty.
  std::optional<PixelSize> size;    ///< What every item is resized to.
  std::optional<PixelSize> crop;
  int64_t align = 1;     ///< Crops start at its multiples.
  int64_t multiple = 1;  ///< Resized sides are rounded down to its multiples, as partners need.
  bool flip = false;

  /// An item's size once resized, with `side` as its short side if the rule has a range.
  PixelSize resized(PixelSize item, int64_t side) const;
  /// An item's least size once resized, which validation uses.
  PixelSize smallest(PixelSize item) const;
};

/// One sample of an item: resized, cropped, then mirrored.
struct Crop {
  PixelSize size;
  PixelWindow window;  ///< The window lies inside `size`, so a small item clips it.
  bool flip = false;

  bool operator==(const Crop&) const = default;
};

/// Draws a crop. Every aligned start inside the item is as likely as any other.
Crop random_crop(const CropRule& rule, PixelSize item, Key key);
/// Takes the middle of a picture.
Crop centre_crop(const CropRule& rule, PixelSize item);
/// How many whole crops a sequence holds end to end, and at least one.
int64_t consecutive_crops(const CropRule& rule, PixelSize item);
Crop consecutive_crop(const CropRule& rule, PixelSize item, int64_t index);

}  // namespace lockstep
