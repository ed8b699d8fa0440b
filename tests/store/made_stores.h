#pragma once

#include <string>
#include <vector>

#include "store/manifest.h"

namespace lockstep::testing {

template <class T>
PackedItem numbers_item(std::string name, Encoding encoding, std::vector<int64_t> shape,
                        const std::vector<T>& values, int64_t label = kNoLabel) {
  PackedItem item{std::move(name), encoding, std::move(shape), label};
  item.bytes.assign(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T));
  return item;
}

/// 16-bit audio whose sample t is `first + t`, so that a crop tells where it came from.
PackedItem ramp_clip(std::string name, int64_t length, int64_t first = 0);

/// Measures the items and writes them as a store, `per_shard` to a shard. Audio is at 8000 Hz.
Manifest write_store(const fs::path& folder, StoreKind kind, std::vector<PackedItem> items,
                     size_t per_shard = 1000, const std::vector<std::string>& label_names = {},
                     const std::vector<std::string>& fields = {});
/// Adds the items as one shard. `label_names` replaces the store's, unless it is empty.
Manifest append_to_store(const fs::path& folder, std::vector<PackedItem> items,
                         const std::vector<std::string>& label_names = {});

void flip_byte(const fs::path& file, uint64_t offset);

}  // namespace lockstep::testing
