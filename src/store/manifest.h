#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include <optional>
#include "core/files.h"
#include "store/forms.h"
#include "store/item.h"

namespace lockstep {

inline constexpr std::string_view kManifestName = "manifest.json";

/// A shard's file name, such as "shard-00012.h5".
std::string shard_name(int64_t number);

/// What all the shards of a store have in common.
struct StoreSettings {
  StoreKind kind = StoreKind::kAudio;
  int64_t sample_rate = 0;  ///< The rate of audio; otherwise 0, as in a shard of no items.
  std::vector<std::string> label_names;        ///< The names by label; empty for bare numbers.
  std::map<std::string, std::string> options;  ///< The options of `pack` that shape the contents.
  std::vector<std::string> fields;             ///< The names of the columns beside each item.

  bool operator==(const StoreSettings&) const = default;
};

/// Says what stores must share to be mixed, or to validate each other: 'of kind "audio" at 8000
/// Hz'.
std::string describe_kind(const StoreSettings& settings);
/// The channels of a store of audio; otherwise 0.
int64_t channels_of(const StoreSettings& settings);

/// What the packer knows of a shard beside its items. It must follow from the source and the
/// settings alone, so that the shard's bytes do.
struct ShardOrigin {
  StoreSettings settings;
  std::string fingerprint;  ///< A hash of the shard's sources; only `pack` reads it.
  std::vector<Reject> rejected;
  /// Counts for `inspect`, summed over the shards: {"source rate 44100 Hz", 12}, {"downmixed", 3}.
  std::map<std::string, int64_t> tallies;
};

/// What a reader must know of a shard's own index (store/records.h). Format 1 has none.
struct IndexFacts {
  uint64_t item_bytes = 0;  ///< The index starts after these.
  int64_t axes = 0;
  std::vector<ItemForm> extremes;  ///< Their items are numbered within the shard.
  std::vector<bool> are_numbers;   ///< For each field, whether every text is a plain number.
};

/// Everything that a manifest needs from one shard. The shard holds a copy.
struct ShardSummary {
  ShardOrigin origin;
  int64_t items = 0;
  uint64_t bytes = 0;    ///< The size of its `bytes` dataset.
  uint64_t content = 0;  ///< A hash of its items, in order.
  std::vector<Moments> moments;
  std::optional<IndexFacts> index;

  // These are not in the shard's copy, but are found on reading it.
  std::string file;  ///< Its name in the store's folder.
  uint64_t file_size = 0;
  uint64_t checksum = 0;  ///< The checksum of all that the block checksums do not cover.
};

struct Manifest {
  struct Shard {
    std::string file;
    std::string fingerprint;
    int64_t items = 0;
    uint64_t bytes = 0;
    uint64_t file_size = 0;
    uint64_t checksum = 0;
    std::optional<IndexFacts> index;
  };
  /// The store as it was before an append: its first shards, and its first label names.
  struct Edition {
    std::string identity;
    int64_t shards = 0;
    int64_t classes = 0;
  };

  StoreSettings settings;
  /// A hash of the items in order, the kind, the rate, and the names of labels and fields; not of
  /// the shard size.
  std::string identity;
  int64_t items = 0;
  std::vector<Shard> shards;
  std::vector<Moments> moments;
  std::vector<Reject> rejected;
  std::map<std::string, int64_t> tallies;
  std::vector<Edition> editions;  ///< The oldest is first.
};

/// The content hash of two runs of items, one after the other. It is a polynomial in the items'
/// own hashes, so it does not depend on where shards end.
uint64_t join_contents(uint64_t before, uint64_t after, int64_t items_after);

/// Joins shards, in the order given. They must agree on their settings (else `InputError`). The
/// caller may add rejects and tallies that belong to no shard, such as stray files.
Manifest make_manifest(const std::vector<ShardSummary>& shards);

/// Adds shards to a finished store, whose present state becomes its last edition. They must agree
/// with its settings (else `InputError`), but may have more label names at the end.
Manifest append_to_manifest(const Manifest& before, const std::vector<ShardSummary>& added);
/// Joins all the shards of a store that was appended to where `editions` say, as it was then done.
Manifest remake_manifest(const std::vector<ShardSummary>& shards,
                         const std::vector<Manifest::Edition>& editions);

/// Writes the manifest atomically and durably. It makes the folder a store, so it is written last.
void write_manifest(const fs::path& store, const Manifest& manifest);
/// A missing folder, an unfinished store, damage or a newer version is an `InputError`.
Manifest read_manifest(const fs::path& store);

/// The JSON text in a shard's `summary` dataset, and back.
std::string to_json(const ShardSummary& summary);
ShardSummary parse_shard_summary(std::string_view text);

}  // namespace lockstep
