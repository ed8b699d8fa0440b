#pragma once

#include <string>
#include <vector>

#include "media/audio.h"
#include "media/image.h"
#include "media/raster.h"
#include "store/store.h"

namespace lockstep {

/// One whole item of a store, read and verified. Damage is an `InputError`.
struct StoredItem {
  StoredItem(const Store& store, int64_t item);

  // Each of these decodes only the items that it names.

  Audio audio() const;    ///< Audio.
  Raster raster() const;  ///< A mask, or a picture in `Encoding::kPng16`.
  Image image() const;    ///< Any picture, at 8 bits.

  StoreKind kind;
  int64_t sample_rate;
  Encoding encoding;
  std::vector<int64_t> shape;
  std::string bytes;
};

}  // namespace lockstep
