#pragma once

#include <string>
#include <vector>

#include "store/manifest.h"
#include "store/pack/source.h"

namespace lockstep {

/// Entries `first` to `first + count` of a source.
struct EntryRange {
  int64_t first = 0;
  int64_t count = 0;

  int64_t end() const { return first + count; }
};

/// A batch is large enough to hide the hand-over between threads, yet keeps them all busy.
inline constexpr ShardSize kBatchSize = {.bytes = 1'000'000, .entries = 64};

/// Cuts `range` into consecutive runs, each ending once it has reached `size`. A recording's
/// segments stay together, so that it is decoded once. Entries that are left out count for nothing,
/// and no run starts with one.
std::vector<EntryRange> cut_entries(const Source& source, EntryRange range, ShardSize size);

/// What the store will be, known before anything is decoded.
struct PackPlan {
  StoreSettings settings;
  std::vector<EntryRange> shards;
  /// Each shard's hash of the settings and of its files' names, sizes and labels. Their times are
  /// left out, so that a copy of the source gives the same bytes. A spool's items count with
  /// their checksums.
  std::vector<std::string> fingerprints;
  std::string heading;  ///< The settings, as the source record has them.
};

/// `added_to` is the identity of the store that the shards are for, if they are to be appended.
PackPlan plan_store(const PackOptions& options, const Source& source,
                    std::string_view added_to = {});

/// The text that a store keeps of what its shards were made from, the files' times included.
std::string source_record(const Source& source, const PackPlan& plan);
bool is_source_record(std::string_view text);

// An empty text counts as a record of no shards.

int64_t shards_in_record(std::string_view record);
/// Has a '1' for each shard of `now` whose settings and source `before` matches, else a '0'.
std::string matching_shards(std::string_view before, std::string_view now);
/// The first difference between two records, in words.
std::string describe_change(std::string_view before, std::string_view now);

}  // namespace lockstep
