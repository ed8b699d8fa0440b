#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "store/item_set.h"
#include "store/manifest.h"
#include "store/records.h"

namespace lockstep {

struct StoreOptions {
  bool mapped = false;  ///< Whether shards are read through shared mappings, not by system calls.
  /// A folder that once had one of these identities is opened as it was then. An empty list means
  /// its first edition, and no list its present one.
  std::optional<std::vector<std::string>> editions;
};

/// All the names of a store. `views` point into `text`.
struct NameList {
  std::vector<char> text;
  std::vector<std::string_view> views;
};

/// One open store, or several as one. Items are numbered through the folders and their shards in
/// order. Opening reads the manifests; an item's record, name and bytes are read on demand, past
/// HDF5, and damage is then an `InputError` that names the shard. It is thread-safe.
class Store {
 public:
  /// One folder's share of the items.
  struct Part {
    fs::path folder;
    Manifest manifest;  ///< Its identity, shards and label names are those of the open edition.
    int64_t first = 0;
    int64_t appended = 0;  ///< The items that came after that edition.
  };

  /// Throws `InputError` for a store that is missing, unfinished, damaged or too new, and for
  /// folders of unlike kinds or rates.
  explicit Store(const std::vector<fs::path>& folders, const StoreOptions& options);
  explicit Store(const fs::path& folder, bool mapped = false)
      : Store(std::vector{folder}, StoreOptions{.mapped = mapped}) {}
  Store(const Store&) = delete;
  Store& operator=(const Store&) = delete;
  ~Store();

  const std::vector<Part>& parts() const { return parts_; }
  size_t part_of(int64_t item) const { return shard_of(item).part; }
  const fs::path& folder_of(int64_t item) const { return parts_[part_of(item)].folder; }
  // These two are the first part's.
  const fs::path& folder() const { return parts_.front().folder; }
  const Manifest& manifest() const { return parts_.front().manifest; }
  /// The first part's settings, with the label names of all.
  const StoreSettings& settings() const { return settings_; }
  /// The parts' identities, end to end.
  std::string identity() const;
  StoreKind kind() const { return settings_.kind; }
  int64_t size() const { return size_; }
  /// Whether each part has some item with a label.
  bool has_labels() const { return has_labels_; }

  /// Its label is a place in `settings().label_names`, if there are any.
  ItemRecord record(int64_t item) const;
  /// Is quicker than a call for each, where items follow one another.
  std::vector<ItemRecord> records(std::span<const int64_t> items) const;
  std::vector<int64_t> shape(int64_t item) const;
  Encoding encoding(int64_t item) const { return record(item).encoding; }
  int64_t label(int64_t item) const { return record(item).label; }
  float peak(int64_t item) const { return record(item).peak; }
  /// Returns the item's name, and then its text in each of its part's fields.
  std::vector<std::string> texts(int64_t item, const ItemRecord& record) const;
  std::vector<std::string> texts(int64_t item) const { return texts(item, record(item)); }
  std::string name(int64_t item) const { return std::move(texts(item).front()); }
  std::string field(int64_t item, size_t column) const { return texts(item).at(column + 1); }
  std::vector<std::string> fields(int64_t item) const;
  /// Gives "NAME in FOLDER", for a message.
  std::string describe(int64_t item) const;

  /// Reads and verifies an item. The result lies in `buffer`, which only grows, or in a mapping.
  std::span<const uint8_t> read(int64_t item, std::vector<uint8_t>& buffer) const;
  /// Reads only `size` bytes from `offset`, of the item that has this record.
  std::span<const uint8_t> read(int64_t item, const ItemRecord& record, uint64_t offset,
                                uint64_t size, std::vector<uint8_t>& buffer) const;

  /// Counts the items from `first` to the end of its shard.
  int64_t neighbours(int64_t first) const;
  /// Reads and verifies at once the consecutive items of one shard that have these records.
  std::span<const uint8_t> read_neighbours(int64_t first, std::span<const ItemRecord> records,
                                           std::vector<uint8_t>& buffer) const;

  /// Brings a mapped store into memory and locks it there. The pages are the kernel's own cache of
  /// the files, so a node's processes share one copy, and nothing outlives them.
  void load_into_memory() const;

  /// The `Extremes` of these items. It reads the records of only those shards whose own extremes
  /// are not all among them.
  std::vector<ItemForm> extremes(const ItemSet& items) const;
  /// Whether every text of a part's field is a plain number. It reads nothing.
  bool has_only_numbers(size_t part, size_t column) const;

  // The rest take time in proportion to the number of items.

  NameList names() const;
  void for_each_record(const ItemSet& items,
                       const std::function<void(int64_t, const ItemRecord&)>& visit) const;
  /// Calls `visit` with each shard's first item and its hashes. `columns` has one hash column for
  /// all parts, or one for each. `kContentHash` needs `has_content_hashes`.
  void for_each_hashes(std::span<const size_t> columns,
                       const std::function<void(int64_t, std::span<const uint64_t>)>& visit) const;
  /// Returns false if some shard is of format 1.
  bool has_content_hashes() const;

 private:
  struct Reader;
  struct Shard {
    int64_t first;
    int64_t items;
    size_t part;
    size_t number;  ///< Its place in its part.
  };

  const Shard& shard_of(int64_t item) const;
  void join_labels();
  int64_t joint_label(size_t part, int64_t label) const;

  std::vector<Part> parts_;
  std::vector<std::unique_ptr<Reader>> readers_;  ///< Each part has one.
  std::vector<Shard> shards_;                     ///< Those that have items.
  StoreSettings settings_;
  int64_t size_ = 0;
  bool has_labels_ = true;
};

/// Reads a store's manifest as `StoreOptions::editions` says.
Store::Part read_edition(const fs::path& folder,
                         const std::optional<std::vector<std::string>>& editions);

/// The settings of several stores as one. Throws an `InputError` if they cannot be mixed.
StoreSettings joint_settings(std::span<const Store::Part> parts);

}  // namespace lockstep
