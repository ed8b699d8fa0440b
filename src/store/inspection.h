#pragma once

#include <string>
#include <string_view>

#include "store/store.h"

/// What `lockstep inspect` does with a store. All throw `InputError`.
namespace lockstep {

/// Describes a store's counts, hours or sizes, statistics, labels and rejects for a person.
std::string store_report(const Store& store);
/// Describes a store as one JSON object, with every reject.
std::string store_report_json(const Store& store);

/// Checks every byte of every shard, and the manifest against them. The error names all that are
/// damaged.
void verify_store(const fs::path& folder);

/// Returns one decoded item as the bytes for `file`, whose extension chooses the format: audio as
/// WAV, an image or a mask as PNG, or any kind as NPY.
std::string extract_item(const Store& store, std::string_view name, const fs::path& file);
/// Does the same for an item by its number. A mask's PNG is grey, and its levels are the classes.
std::string encode_item(const Store& store, int64_t item, bool as_npy);

}  // namespace lockstep
