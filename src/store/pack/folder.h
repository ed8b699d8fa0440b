#pragma once

#include <optional>
#include <string>

#include "store/pack/plan.h"

namespace lockstep {

/// The folder that a pack writes to. It removes or replaces only files that lockstep wrote.
///
/// Shards that are to replace others are staged under hidden names, and the manifest changes over
/// to them in one rename. So whenever a pack fails or is killed, a store that was whole is whole
/// still: the old one or the new.
class StoreFolder {
 public:
  /// This is collective: the leader readies the folder. A finished store that `plan` would change
  /// is an `InputError` without `overwrite`, and so is a foreign file in the way.
  StoreFolder(const PackOptions& options, const PackGroup& group, const Source& source,
              const PackPlan& plan);

  /// Where this shard is to be written.
  fs::path destination(int64_t shard) const;
  /// The file that was made for this shard from the present source, if there is one.
  std::optional<fs::path> find(int64_t shard) const;
  /// Whether the folder had a manifest when the pack began.
  bool was_finished() const { return was_finished_; }

  /// Whether `--append` has added to the store. Its shards are then only repaired, never replaced.
  bool has_additions() const { return has_additions_; }

  // The rest is for the leader, once every shard is durable.

  /// In an unfinished store, puts the staged shards that `manifest` lists in their places.
  void adopt_shards(Manifest& manifest) const;
  /// Makes the folder the store that `manifest` describes.
  void publish(Manifest& manifest) const;
  /// Removes what this pack wrote, for a source that gave no item.
  void discard() const;

 private:
  void prepare(const PackOptions& options, const PackGroup& group, const std::string& record);

  fs::path folder_;
  bool is_new_ = false;
  bool was_finished_ = false;
  bool has_additions_ = false;
  bool is_staging_ = false;
  /// While staging, it has a '1' for each shard in place that was made from the present source.
  std::string is_current_;
};

/// Gives a file a second name, which must be free.
void link_or_copy(const fs::path& from, const fs::path& to);

}  // namespace lockstep
