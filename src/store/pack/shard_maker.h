#pragma once

#include <optional>
#include <span>
#include <vector>

#include "store/pack/converter.h"
#include "store/pack/folder.h"
#include "store/pack/report.h"

namespace lockstep {

/// Makes the shards of a plan in the folder `options.store`. The arguments must outlive it.
class ShardMaker {
 public:
  /// This is collective: it readies the folder.
  ShardMaker(const PackOptions& options, const PackGroup& group, const Source& source,
             const PackPlan& plan);

  const StoreFolder& folder() const { return folder_; }

  /// Makes this member's share of those that are missing, among all shards or among `wanted`. It is
  /// collective.
  void make();
  void make(std::span<const int64_t> wanted);

  ShardSummary summary_of(int64_t shard) const;
  /// Returns nothing while other tasks of a job array have shards to make. Whichever task finds
  /// them all there finishes the store. Two may: both write the same.
  std::optional<std::vector<ShardSummary>> summaries();

 private:
  fs::path path_of(int64_t shard) const;
  bool deserves_retry(const ShardSummary& summary) const;
  bool is_made(int64_t shard) const;
  void make_shards(std::vector<int64_t>& shards);
  void make_shard(int64_t shard, ConvertedBatches& prefetcher, PackProgress& progress);
  void note_rate(int64_t sample_rate, EntryRange where);

  const PackOptions& options_;
  const PackGroup& group_;
  const Source& source_;
  const PackPlan& plan_;
  StoreFolder folder_;
  std::optional<std::pair<int64_t, EntryRange>> first_rate_;
};

}  // namespace lockstep
