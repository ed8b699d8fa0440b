#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "store/manifest.h"

namespace lockstep {

class ShardMapping;

/// Reads the `bytes` of one store's shards, past HDF5: all of them mapped, or a bounded number
/// open. It is thread-safe.
class ShardFiles {
 public:
  /// Opens each shard, and throws an `InputError` unless it is the one that is listed. `shards`
  /// must outlive this.
  ShardFiles(fs::path folder, std::span<const Manifest::Shard> shards, bool mapped);
  ShardFiles(const ShardFiles&) = delete;
  ShardFiles& operator=(const ShardFiles&) = delete;
  ~ShardFiles();

  const fs::path& path(size_t shard) const { return paths_[shard]; }
  /// Reads and verifies `size` bytes from `start`. They lie in `buffer`, which only grows, or in a
  /// mapping.
  std::span<const uint8_t> read(size_t shard, uint64_t start, uint64_t size,
                                std::vector<uint8_t>& buffer);
  /// Brings mapped shards into memory, and locks them there.
  void load_into_memory() const;

 private:
  std::shared_ptr<const InputFile> opened(size_t shard);

  fs::path folder_;
  std::span<const Manifest::Shard> shards_;
  std::vector<fs::path> paths_;
  std::vector<std::unique_ptr<ShardMapping>> mappings_;

  size_t most_open_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<const InputFile>> open_;
  std::deque<size_t> by_age_;
};

}  // namespace lockstep
