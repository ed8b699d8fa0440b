#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "media/format.h"
#include "store/item.h"

namespace lockstep {

/// A shard ends once it reaches either limit.
struct ShardSize {
  int64_t bytes = 256'000'000;  ///< The most bytes of source.
  int64_t entries = 100'000;    ///< The most source files, or rows.
};

/// Labels come from the names of the source's first-level folders.
inline constexpr std::string_view kLabelsFromFolders = "folders";
/// The tables and transcripts that lie in the source are not read.
inline constexpr std::string_view kNoMetadata = "none";

struct PackOptions {
  StoreKind kind = StoreKind::kAudio;
  fs::path source;  ///< A folder or one file; for a spool, what messages call its items.
  fs::path store;
  fs::path files;        ///< A list of the only files to pack, or empty.
  std::string labels;    ///< A file of labels, `kLabelsFromFolders`, or empty.
  std::string metadata;  ///< A table of fields, `kNoMetadata`, or empty for the source's own.
  std::vector<std::string> columns;  ///< The titles for a `metadata` that has no header.
  std::string member;  ///< The ending of the members of tars to pack, or empty for their only one.
  std::string label_key;
  std::string name_key;  ///< The column of names in a table or list; empty leaves it to the rule.
  std::string encoding;  ///< The encoding of a table or list; empty for UTF-8.
  bool verbatim_labels = false;             ///< Whether labels are taken as written.
  std::vector<std::string> missing_labels;  ///< Texts that stand for no label.
  std::string empty_label;                  ///< What an empty cell stands for, if anything.
  std::string label_order;  ///< A label array's order: "names", "numbers", "list", or empty.
  ShardSize shard_size;
  DecodeLimits limits;

  int64_t sample_rate = 0;  ///< 0 keeps the files' rate, which must be one.
  int64_t channels = 1;     ///< The channels of every audio item.
  int64_t short_side = 0;   ///< 0 keeps every picture's bytes.
  int64_t quality = 95;
  bool rows = false;  ///< An item is a row of an array, not a file.
  std::string key;

  // These do not change the store.
  std::optional<int64_t> max_rejects;
  int64_t threads = 1;
  bool overwrite = false;
  bool append = false;  ///< Whether the items are added to a finished store.

  bool has_metadata_file() const { return !metadata.empty() && metadata != kNoMetadata; }
};

/// The processes that pack one store. Member `rank` makes the shards whose number, modulo `size`,
/// is `rank`. One process is a group of one.
struct PackGroup {
  int64_t rank = 0;
  int64_t size = 1;
  /// The members are tasks of a job array: they cannot talk, and may start hours apart.
  bool independent = false;
  /// Returns rank 0's bytes. It is collective unless `independent`.
  std::function<std::string(std::string)> broadcast = std::identity();
  std::function<void()> barrier = [] {};
  /// The packing thread calls this often. It throws if the user has asked this member to stop.
  std::function<void()> check_interrupt = [] {};

  /// Whether this member lists the source, prepares the folder and writes the manifest.
  bool leads() const { return independent || rank == 0; }
};

/// Makes this member's missing shards, and the manifest once all are there. It is collective.
void pack_store(const PackOptions& options, const PackGroup& group = {});

struct Source;
/// Packs a source that every member has listed already, such as a spool.
void pack_store(const PackOptions& options, const PackGroup& group, Source source);

}  // namespace lockstep
