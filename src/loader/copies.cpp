#include "loader/copies.h"

#include <algorithm>
#include <array>
#include <bit>

#include "core/checksum.h"
#include "core/random.h"

namespace lockstep {
namespace {

using HashedItems = std::vector<std::pair<uint64_t, int64_t>>;

// Copies share this hash. In format 1 other items may too.
template <class Visit>
void for_each_likeness(const Store& store, const Visit& visit) {
  if (store.has_content_hashes()) {
    return store.for_each_hashes(std::array{kContentHash},
                                 [&](int64_t item, std::span<const uint64_t> hashes) {
                                   for (const uint64_t hash : hashes) visit(item++, hash);
                                 });
  }
  store.for_each_record(ItemSet::all(store.size()), [&](int64_t item, const ItemRecord& record) {
    const uint64_t shape = checksum(record.sides.data(), record.shape().size_bytes());
    visit(item, mix_bits(mix_bits(shape + record.size) + std::bit_cast<uint32_t>(record.peak)));
  });
}

void keep_repeated_hashes(HashedItems& items) {
  std::ranges::sort(items);
  HashedItems repeated;
  for (size_t i = 0; i < items.size(); ++i) {
    if ((i > 0 && items[i - 1].first == items[i].first) ||
        (i + 1 < items.size() && items[i + 1].first == items[i].first)) {
      repeated.push_back(items[i]);
    }
  }
  items = std::move(repeated);
}

// Returns, by hash, the chosen items that are like some other, and those others.
HashedItems find_alike(const Store& store, std::span<const int64_t> chosen) {
  const ItemSet is_chosen = ItemSet::of(store.size(), chosen);
  // This filter passes under one in sixteen of the other items, and sorting tells those apart.
  std::vector<bool> filter(std::bit_ceil(16 * chosen.size()));
  const uint64_t mask = filter.size() - 1;
  HashedItems alike;
  for_each_likeness(store, [&](int64_t item, uint64_t hash) {
    if (!is_chosen.contains(item)) return;
    filter[hash & mask] = true;
    alike.emplace_back(hash, item);
  });
  std::ranges::sort(alike);
  HashedItems others;
  for_each_likeness(store, [&](int64_t item, uint64_t hash) {
    if (filter[hash & mask] && !is_chosen.contains(item) &&
        std::ranges::binary_search(alike, hash, {}, &HashedItems::value_type::first)) {
      others.emplace_back(hash, item);
    }
  });
  alike.insert(alike.end(), others.begin(), others.end());
  keep_repeated_hashes(alike);
  if (store.has_content_hashes()) return alike;

  std::ranges::sort(alike, {}, &HashedItems::value_type::second);
  std::vector<uint8_t> buffer;
  for (auto& [hash, item] : alike) {
    const ItemRecord record = store.record(item);
    const std::span<const uint8_t> bytes = store.read(item, buffer);
    hash = content_hash(record.encoding, record.shape(),
                        {reinterpret_cast<const char*>(bytes.data()), bytes.size()});
  }
  keep_repeated_hashes(alike);
  return alike;
}

}  // namespace

Copies::Copies(const Store& store, std::span<const int64_t> chosen) {
  if (chosen.empty()) return;
  const HashedItems alike = find_alike(store, chosen);
  std::map<int64_t, uint64_t> hashes;
  for (const auto& [hash, item] : alike) hashes.emplace(item, hash);
  for (const int64_t item : chosen) {
    const auto own = hashes.find(item);
    if (own == hashes.end() || group_numbers_.contains(item)) continue;
    std::vector<int64_t>& group = groups_.emplace_back(1, item);
    for (const auto& [hash, copy] :
         std::ranges::equal_range(alike, own->second, {}, &HashedItems::value_type::first)) {
      group_numbers_[copy] = groups_.size() - 1;
      if (copy != item) group.push_back(copy);
    }
  }
}

std::span<const int64_t> Copies::group_of(int64_t item) const {
  const auto number = group_numbers_.find(item);
  if (number == group_numbers_.end()) return {};
  return groups_[number->second];
}

std::vector<int64_t> Copies::all() const {
  std::vector<int64_t> items;
  for (const auto& [item, group] : group_numbers_) items.push_back(item);
  return items;
}

}  // namespace lockstep
