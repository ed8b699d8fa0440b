#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "store/manifest.h"

namespace lockstep {

/// An open store: its index in memory (40 bytes an item, its name and its shape), and its items'
/// bytes on demand. Items are numbered through the shards in order. Reading goes past HDF5, and
/// every method may be called from any thread.
class Store {
 public:
  /// With `mapped`, shards are read through shared mappings and not by system calls.
  /// Throws `InputError` for a store that is missing, unfinished, damaged or too new.
  explicit Store(fs::path folder, bool mapped = false);
  Store(const Store&) = delete;
  Store& operator=(const Store&) = delete;
  ~Store();

  const fs::path& folder() const { return folder_; }
  const Manifest& manifest() const { return manifest_; }
  StoreKind kind() const { return manifest_.settings.kind; }
  int64_t size() const { return std::ssize(items_); }
  bool has_labels() const { return has_labels_; }

  std::string_view name(int64_t item) const;
  std::vector<std::string_view> names() const;
  std::span<const int64_t> shape(int64_t item) const;
  Encoding encoding(int64_t item) const { return items_[item].encoding; }
  int64_t label(int64_t item) const { return items_[item].label; }
  float peak(int64_t item) const { return items_[item].peak; }
  uint64_t byte_size(int64_t item) const;

  /// Reads and verifies `size` bytes of an item from `offset`; damage is an `InputError` that names
  /// the shard. The result lies in `buffer`, which only grows, or in a mapping.
  std::span<const uint8_t> read(int64_t item, uint64_t offset, uint64_t size,
                                std::vector<uint8_t>& buffer) const;
  std::span<const uint8_t> read(int64_t item, std::vector<uint8_t>& buffer) const {
    return read(item, 0, byte_size(item), buffer);
  }

  /// How many of the `count` items from `first` lie in its shard, within `bytes` of its start.
  int64_t neighbours(int64_t first, int64_t count, uint64_t bytes) const;
  /// Reads and verifies `count` consecutive whole items of one shard at once.
  std::span<const uint8_t> read_neighbours(int64_t first, int64_t count,
                                           std::vector<uint8_t>& buffer) const;

  /// Brings a mapped store into memory and locks it there. The pages are the kernel's own cache of
  /// the files, so a node's processes share one copy, and nothing outlives them.
  void load_into_memory() const;

 private:
  struct Item {
    uint64_t offset;    ///< Its start in its shard. It ends where the next item starts.
    uint64_t name_end;  ///< The end of its name in `names_`.
    int64_t label;
    uint32_t shard;
    uint32_t shape_start;  ///< Its place in `shapes_`, which like neighbours have in common.
    float peak;
    uint8_t axes;
    Encoding encoding;
  };
  class Files;

  void add_shard(uint32_t shard);
  std::span<const uint8_t> read_from(const Item& entry, uint64_t offset, uint64_t size,
                                     std::vector<uint8_t>& buffer) const;

  fs::path folder_;
  Manifest manifest_;
  std::vector<Item> items_;
  std::string names_;
  std::vector<int64_t> shapes_;
  bool has_labels_ = false;
  std::unique_ptr<Files> files_;
};

}  // namespace lockstep
