#pragma once

#include <vector>

#include "store/pack/source.h"
#include "store/store.h"

/// Fits a source to the store that it is to be added to. Whatever does not fit is an `InputError`.
/// Nothing here is collective.
namespace lockstep {

/// Whether the store's labels look like the names of its items' first folders.
bool is_labelled_by_folders(const Store& store);

/// Numbers the source's labels as `store` does, with new names at the end, and gives its fields the
/// store's order.
void adopt_labels_and_fields(const PackOptions& options, const StoreSettings& store,
                             Source& source);

/// Returns the store's item of each entry's name, or -1. Where the names are only positions, it
/// first gives them the prefix of the append that they repeat, or else one that counts the appends.
std::vector<int64_t> find_stored_items(const PackOptions& options, const Store& store,
                                       Source& source);

/// Checks that the entries equal the `stored` items of their names: the share of member `rank`.
void compare_stored_items(const PackOptions& options, const Store& store, const Source& source,
                          const std::vector<int64_t>& stored, const PackGroup& group);

}  // namespace lockstep
