#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/shape_limits.h"
#include "store/shard.h"

/// The index that follows the items in a shard's `bytes`, so that any item can be found by two
/// small checked reads, and nothing need be read at start-up:
///
///   a record for each item, and one more that says where the last ends | hash columns | texts
///
/// docs/store-format.md gives each byte.
namespace lockstep {

/// A hash column has eight bytes for each item. Field i's text is hashed in `kFirstFieldHash + i`.
inline constexpr size_t kStemHash = 0;     ///< The `text_hash` of its name less the extension.
inline constexpr size_t kContentHash = 1;  ///< `content_hash`, which copies of an item share.
inline constexpr size_t kFirstFieldHash = 2;

uint64_t content_hash(Encoding encoding, std::span<const int64_t> shape, std::string_view bytes);

/// One item, as its record and the next describe it.
struct ItemRecord {
  uint64_t offset = 0;  ///< The start of its bytes in the shard's.
  uint64_t size = 0;
  uint64_t text_offset = 0;  ///< The start of its name and fields in the index.
  uint64_t text_size = 0;
  int64_t label = kNoLabel;
  float peak = 0;
  Encoding encoding = Encoding::kUint8;
  uint8_t axes = 0;
  std::array<int64_t, kMaxAxes> sides{};

  std::span<const int64_t> shape() const { return std::span(sides).first(axes); }
};

/// Where things lie in a shard's index, counted from its start.
struct IndexLayout {
  static constexpr uint64_t kRecordHead = 32;
  /// An item's record and as much of the next as `parse_record` reads.
  static constexpr uint64_t kMostRecordBytes = kRecordHead + (8 * kMaxAxes) + 16;

  uint64_t items = 0;
  uint64_t axes = 0;  ///< The most that any item has.
  uint64_t fields = 0;
  uint64_t item_bytes = 0;  ///< The bytes of all the items, after which the index starts.
  uint64_t size = 0;

  uint64_t record_size() const { return kRecordHead + (8 * axes); }
  uint64_t read_size() const { return record_size() + 16; }
  uint64_t hashes_start(size_t column) const {
    return ((items + 1) * record_size()) + (column * items * sizeof(uint64_t));
  }
  uint64_t texts_start() const { return hashes_start(kFirstFieldHash + fields); }

  /// Reads `read_size()` bytes. Returns false if they describe no item of this shard and `kind`.
  bool parse_record(const uint8_t* bytes, StoreKind kind, ItemRecord& record) const;
};

/// Makes the index of a shard's items. Where `index` has no content hashes, they are left zero.
std::string encode_records(const ShardIndex& index, IndexFacts& facts);

/// Splits an item's text into its name and its `fields`. Returns nothing if it is malformed.
std::optional<std::vector<std::string>> split_texts(std::string_view text, size_t fields);

/// Parses a finite number as a program writes it.
std::optional<double> plain_number(std::string_view text);

}  // namespace lockstep
