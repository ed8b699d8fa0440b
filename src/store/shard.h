#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/error.h"
#include "store/manifest.h"

namespace lockstep {

/// Where things lie in a shard file. HDF5 is asked to put its first three datasets here, so that
/// they can be streamed out, checked and read without it:
///
///   HDF5's header | seal | bytes | block checksums | index, summary and the rest of HDF5's records
///
/// The bytes and their block checksums vouch for each other, and the seal for all else.
struct ShardLayout {
  struct Seal {
    uint64_t magic;
    uint64_t version;
    uint64_t bytes;
    uint64_t checksum;
  };
  static constexpr uint64_t kMagic = 0x706574736b636f6cULL;  // "lockstep"
  static constexpr uint64_t kBlock = 4096;
  static constexpr uint64_t kBytesStart = 4096;
  static constexpr uint64_t kSealStart = kBytesStart - sizeof(Seal);

  uint64_t bytes;

  uint64_t blocks() const { return (bytes + kBlock - 1) / kBlock; }
  uint64_t checksums_start() const { return kBytesStart + bytes; }
  uint64_t index_start() const { return checksums_start() + (blocks() * sizeof(uint64_t)); }
  /// What the seal's checksum should be.
  uint64_t checksum_of(const InputFile& file) const;
};

/// A shard's index, as HDF5 holds it.
struct ShardIndex {
  std::vector<std::string> names;
  std::vector<uint64_t> offsets;
  std::vector<uint64_t> sizes;
  std::vector<Encoding> encodings;
  std::vector<std::vector<int64_t>> shapes;
  std::vector<int64_t> labels;
  std::vector<float> peaks;
  // Only a writer has these.
  std::vector<uint64_t> contents;
  std::vector<std::vector<std::string>> fields;  ///< For each field, each item's text.
};

/// Throws an `InputError` unless these could be the items of a shard that has `bytes`.
void check_items(const ShardIndex& index, uint64_t bytes);

/// Throws the `InputError` for a damaged shard, which names the cure.
[[noreturn]] void fail_damaged(const fs::path& file, std::string_view reason);

/// Whether lockstep wrote this file as a shard, be it sound or not.
bool has_shard_seal(const fs::path& file);

// The next three are thread-safe. They check the seal first, and throw an `InputError` that names
// the shard if it is missing, damaged or of a newer version. A file system that keeps failing is a
// `FileSystemError`.

/// Reads a summary without the items' bytes, which is quick enough to rebuild a manifest with.
ShardSummary read_shard_summary(const fs::path& file);
/// Reads the index, and checks that this is the shard that the manifest lists.
ShardIndex read_shard_index(const fs::path& store, const Manifest::Shard& shard);
/// Checks the shard against the manifest, and every byte against its checksum.
void verify_shard(const fs::path& store, const Manifest::Shard& shard);

/// Opens a shard and compares its size and seal with the manifest's, which costs one small read.
std::unique_ptr<InputFile> open_shard(const fs::path& store, const Manifest::Shard& shard);

/// One block does not match its checksum. The rest of its shard may be sound.
class DamagedBlock : public InputError {
 public:
  DamagedBlock(const std::string& message, std::string place)
      : InputError(message), place_(std::move(place)) {}
  /// Gives "block 7 of FILE".
  const std::string& place() const { return place_; }

 private:
  std::string place_;
};

/// Checks consecutive blocks, of which only the shard's last may be short.
void verify_blocks(const fs::path& file, uint64_t first_block, std::span<const uint8_t> blocks,
                   const void* checksums);

}  // namespace lockstep
