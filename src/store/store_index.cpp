#include "store/store_index.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "core/error.h"

namespace lockstep {
namespace {

constexpr uint64_t kIndexBlock = ShardLayout::kBlock;
// These 32 MiB hold the records and names of some 400,000 items.
constexpr uint64_t kMostCachedBlocks = 8192;

}  // namespace

StoreIndex::StoreIndex(const fs::path& folder, const Manifest& manifest, ShardFiles& files)
    : kind_(manifest.settings.kind), files_(files) {
  uint64_t blocks = 0;
  for (const Manifest::Shard& listed : manifest.shards) {
    const fs::path& file = files.path(shards_.size());
    Shard& shard = shards_.emplace_back();
    if (listed.index) {
      shard.facts = *listed.index;
    } else {
      shard.made = encode_records(read_shard_index(folder, listed), shard.facts);
    }
    const IndexFacts& facts = shard.facts;
    shard.layout = {static_cast<uint64_t>(listed.items), static_cast<uint64_t>(facts.axes),
                    manifest.settings.fields.size(), facts.item_bytes,
                    listed.index ? listed.bytes - facts.item_bytes : shard.made.size()};
    const uint64_t item_size =
        shard.layout.record_size() + (8 * (kFirstFieldHash + shard.layout.fields));
    if (shard.layout.items > shard.layout.size / item_size ||
        shard.layout.texts_start() > shard.layout.size) {
      fail_damaged(file, "its index is too short for its items");
    }
    for (const ItemForm& form : facts.extremes) {
      if (fits_kind(kind_, form.encoding, form.shape)) continue;
      fail_input("{}: its item {} is no item of a store of kind \"{}\"; pack the store again",
                 file.string(), form.item, name_of(kind_));
    }
    shard.first_block = blocks;
    if (listed.index)
      blocks += ShardLayout{listed.bytes}.blocks() - (facts.item_bytes / kIndexBlock);
  }
  slots_ = std::vector<Slot>(std::min(blocks, kMostCachedBlocks));
}

void StoreIndex::copy_cached(size_t shard, uint64_t start, uint64_t size, void* to) const {
  const Shard& own = shards_[shard];
  if (!own.made.empty()) {
    std::memcpy(to, own.made.data() + start, size);
    return;
  }
  auto* out = static_cast<uint8_t*>(to);
  const uint64_t first = own.layout.item_bytes;
  for (uint64_t at = first + start, end = at + size; at < end;) {
    const uint64_t from = at - (at % kIndexBlock);
    const uint64_t block = own.first_block + (at / kIndexBlock) - (first / kIndexBlock);
    Slot& slot = slots_[block % slots_.size()];
    const std::scoped_lock lock(slot.mutex);
    if (slot.block != block) {
      thread_local std::vector<uint8_t> buffer;
      const auto bytes =
          files_.read(shard, from, std::min(kIndexBlock, first + own.layout.size - from), buffer);
      slot.bytes.reserve(kIndexBlock);
      slot.bytes.assign(bytes.begin(), bytes.end());
      slot.block = block;
    }
    const uint64_t count = std::min(end, from + kIndexBlock) - at;
    std::memcpy(out, slot.bytes.data() + (at - from), count);
    out += count;
    at += count;
  }
}

const uint8_t* StoreIndex::read_directly(size_t shard, uint64_t start, uint64_t size,
                                         std::vector<uint8_t>& buffer) const {
  const Shard& own = shards_[shard];
  if (!own.made.empty()) return reinterpret_cast<const uint8_t*>(own.made.data()) + start;
  return files_.read(shard, own.layout.item_bytes + start, size, buffer).data();
}

void StoreIndex::parse(size_t shard, int64_t item, const uint8_t* bytes, ItemRecord& record) const {
  if (shards_[shard].layout.parse_record(bytes, kind_, record)) return;
  fail_damaged(files_.path(shard), fmt::format("its record {} describes no item", item));
}

void StoreIndex::read_records(size_t shard, int64_t first, std::span<ItemRecord> records) const {
  constexpr size_t kRun = 32;  // The cache is locked once or twice for this many.
  const IndexLayout& layout = shards_[shard].layout;
  std::array<uint8_t, kRun * IndexLayout::kMostRecordBytes> bytes;  // NOLINT(*-member-init)
  for (size_t i = 0; i < records.size(); ++i) {
    const int64_t item = first + static_cast<int64_t>(i);
    if (i % kRun == 0) {
      const size_t further = std::min(kRun, records.size() - i) - 1;
      copy_cached(shard, item * layout.record_size(),
                  (further * layout.record_size()) + layout.read_size(), bytes.data());
    }
    parse(shard, item, &bytes[i % kRun * layout.record_size()], records[i]);
  }
}

std::vector<std::string> StoreIndex::texts(size_t shard, int64_t item,
                                           const ItemRecord& record) const {
  std::string text(record.text_size, '\0');
  copy_cached(shard, record.text_offset, record.text_size, text.data());
  auto texts = split_texts(text, shards_[shard].layout.fields);
  if (!texts) fail_damaged(files_.path(shard), fmt::format("its item {} lacks a text", item));
  return std::move(*texts);
}

void StoreIndex::for_each_record(
    size_t shard, const std::function<void(int64_t, const ItemRecord&)>& visit) const {
  constexpr uint64_t kRun = 4096;  // This many records stay in the processor's cache.
  const IndexLayout& layout = shards_[shard].layout;
  std::vector<uint8_t> buffer;
  ItemRecord record;
  for (uint64_t first = 0; first < layout.items; first += kRun) {
    const uint64_t count = std::min(kRun, layout.items - first);
    const uint8_t* bytes = read_directly(shard, first * layout.record_size(),
                                         (count + 1) * layout.record_size(), buffer);
    for (uint64_t i = 0; i < count; ++i) {
      const auto item = static_cast<int64_t>(first + i);
      parse(shard, item, bytes + (i * layout.record_size()), record);
      visit(item, record);
    }
  }
}

void StoreIndex::read_hashes(size_t shard, size_t column, std::vector<uint64_t>& hashes) const {
  const IndexLayout& layout = shards_[shard].layout;
  hashes.resize(layout.items);
  if (hashes.empty()) return;
  thread_local std::vector<uint8_t> buffer;
  const uint64_t size = layout.items * sizeof(uint64_t);
  std::memcpy(hashes.data(), read_directly(shard, layout.hashes_start(column), size, buffer), size);
}

}  // namespace lockstep
