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

/// Cuts `range` into consecutive runs, each ending once it has reached `size`.
std::vector<EntryRange> cut_entries(const Source& source, EntryRange range, ShardSize size);

/// What the store will be, known before anything is decoded.
struct PackPlan {
  StoreSettings settings;
  std::vector<EntryRange> shards;
  /// By shard: a hash of the settings and of its files' names, sizes and labels. Their times are
  /// left out, so that a copy of the source gives the same bytes.
  std::vector<std::string> fingerprints;
};

PackPlan plan_store(const PackOptions& options, const Source& source);

/// The file in a store that records what its shards were made from, times included.
inline constexpr std::string_view kSourceRecordName = ".sources";

/// Readies the store's folder, so that every shard left in it is one that `plan` would make.
/// Shards of a source or settings that have changed are removed if the store is unfinished, and
/// are otherwise an `InputError` without `overwrite`.
void prepare_store_folder(const PackOptions& options, const PackTeam& team, const Source& source,
                          const PackPlan& plan);

/// Removes what `pack` wrote, and the folder if that leaves it empty.
void remove_store(const fs::path& store);

}  // namespace lockstep
