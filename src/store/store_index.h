#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "store/records.h"
#include "store/shard_files.h"

namespace lockstep {

/// The indexes of one store's shards, read a block at a time into a cache of bounded size. That of
/// a shard of format 1 is made from its HDF5 datasets, and stays in memory. Items are numbered
/// within their shard. It is thread-safe, and damage is an `InputError` that names the shard.
class StoreIndex {
 public:
  /// `manifest` and `files` must outlive it.
  StoreIndex(const fs::path& folder, const Manifest& manifest, ShardFiles& files);

  const IndexFacts& facts(size_t shard) const { return shards_[shard].facts; }
  bool has_content_hashes(size_t shard) const { return shards_[shard].made.empty(); }

  /// Fills in the records of consecutive items.
  void read_records(size_t shard, int64_t first, std::span<ItemRecord> records) const;
  /// Returns the item's name, and then its fields.
  std::vector<std::string> texts(size_t shard, int64_t item, const ItemRecord& record) const;

  // These read in long runs, and past the cache.
  void for_each_record(size_t shard,
                       const std::function<void(int64_t, const ItemRecord&)>& visit) const;
  void read_hashes(size_t shard, size_t column, std::vector<uint64_t>& hashes) const;

 private:
  struct Shard {
    IndexFacts facts;
    IndexLayout layout;
    uint64_t first_block = 0;  ///< The blocks of all the indexes are numbered through.
    std::string made;          ///< The whole index, for format 1.
  };
  struct Slot {
    std::mutex mutex;
    uint64_t block = UINT64_MAX;
    std::vector<uint8_t> bytes;
  };

  void copy_cached(size_t shard, uint64_t start, uint64_t size, void* to) const;
  const uint8_t* read_directly(size_t shard, uint64_t start, uint64_t size,
                               std::vector<uint8_t>& buffer) const;
  void parse(size_t shard, int64_t item, const uint8_t* bytes, ItemRecord& record) const;

  StoreKind kind_;
  ShardFiles& files_;
  std::vector<Shard> shards_;
  mutable std::vector<Slot> slots_;
};

}  // namespace lockstep
