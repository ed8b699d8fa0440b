#pragma once

#include <map>
#include <string>
#include <vector>

#include "store/manifest.h"

/// Each append leaves a note in the store, `.added-N`, where N is its first shard. From the notes a
/// lost manifest is made again with all its editions, and a lost shard without reading the others.
namespace lockstep {

struct Addition {
  int64_t shards = 0;
  std::vector<bool> left_out;  ///< The entries of its source that it passed over.
  std::string number_prefix;
};

void note_addition(const fs::path& store, int64_t first_shard, const Addition& addition);
/// Returns the notes by first shard. The last may be of an append that was killed before its end.
std::map<int64_t, Addition> noted_additions(const fs::path& store);
void forget_additions(const fs::path& store);

/// Returns the numbers of the shards that are missing, or whose seal or index is damaged.
std::vector<int64_t> damaged_shards(const fs::path& store, const Manifest& manifest);
/// Throws the `InputError` that says which pack makes this shard again.
[[noreturn]] void refuse_damaged_shard(const fs::path& store, const Manifest& manifest,
                                       int64_t shard);

/// Writes and returns the manifest of a store whose first edition has been packed again as `first`,
/// with all that was appended. An appended shard that is damaged is an `InputError`.
Manifest restore_additions(const fs::path& store, const Manifest& first);

/// Joins an append's shards to the manifest. A reject that it lists already is listed once.
Manifest with_addition(const Manifest& before, const std::vector<ShardSummary>& added);

}  // namespace lockstep
