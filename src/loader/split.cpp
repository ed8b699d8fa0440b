#include "loader/split.h"

#include <algorithm>
#include <array>
#include <unordered_map>
#include <unordered_set>

#include "core/file_system.h"
#include "loader/copies.h"
#include "loader/fields.h"
#include "store/order.h"
#include "store/table/table.h"

namespace lockstep {
namespace {

std::vector<int64_t> listed_items(const fs::path& file, const Store& store, const char* option) {
  try {
    return read_name_list(file, NameIndex(store.names().views));
  } catch (const InputError& error) {
    fail_option(option, "{}", error.what());
  }
}

/// Returns the `count` items whose stems rank first, in that order, with memory for few more.
std::vector<int64_t> first_by_name(const Store& store, SplitRank rank_of, int64_t count) {
  using Ranked = std::pair<uint64_t, int64_t>;
  const auto precedes = [&](const Ranked& a, const Ranked& b) {
    if (a.first != b.first) return a.first < b.first;
    return std::pair(store.name(a.second), a.second) < std::pair(store.name(b.second), b.second);
  };
  std::vector<Ranked> first;
  first.reserve(count + (count / 2) + 1024);
  uint64_t worst = UINT64_MAX;
  const auto prune = [&] {
    std::ranges::nth_element(first, first.begin() + (count - 1), precedes);
    first.resize(count);
    worst = first.back().first;
  };
  store.for_each_hashes(std::array{kStemHash}, [&](int64_t item, std::span<const uint64_t> stems) {
    for (const uint64_t stem : stems) {
      if (const uint64_t rank = rank_of(stem); rank <= worst) first.emplace_back(rank, item);
      if (first.size() == first.capacity()) prune();
      ++item;
    }
  });
  prune();
  std::ranges::sort(first, precedes);
  std::vector<int64_t> items(count);
  std::ranges::transform(first, items.begin(), &Ranked::second);
  return items;
}

// Given the groups' sizes in the order of their ranks, takes each that brings the number of items
// nearer to `wanted`. If none does, it takes the first that is no larger than most.
std::vector<size_t> take_groups(const std::vector<int64_t>& sizes, int64_t wanted) {
  std::vector<size_t> taken;
  for (size_t group = 0; group < sizes.size() && wanted > 0; ++group) {
    if (sizes[group] > 2 * wanted) continue;
    taken.push_back(group);
    wanted -= sizes[group];
  }
  if (!taken.empty() || sizes.empty()) return taken;
  std::vector<int64_t> sorted = sizes;
  std::ranges::sort(sorted);
  const int64_t median = sorted[(sorted.size() - 1) / 2];
  const auto first = std::ranges::find_if(sizes, [&](int64_t size) { return size <= median; });
  return {static_cast<size_t>(first - sizes.begin())};
}

// Copies rank by the first of their names. By their best, a large group would nearly always win.
std::vector<int64_t> first_with_copies(const Store& store, SplitRank rank_of, int64_t wanted) {
  const auto name_of_item = [&](int64_t item) { return std::pair(store.name(item), item); };
  for (int64_t count = wanted;; count = std::min(2 * count, store.size())) {
    const std::vector<int64_t> ranked = first_by_name(store, rank_of, count);
    const Copies copies(store, ranked);
    std::unordered_map<int64_t, int64_t> leaders;  // By the group's front.
    std::vector<int64_t> candidates;
    std::vector<int64_t> sizes;
    for (const int64_t item : ranked) {
      const std::span<const int64_t> group = copies.group_of(item);
      if (!group.empty() && group.front() == item)
        leaders[item] = std::ranges::min(group, {}, name_of_item);
      if (!group.empty() && leaders.at(group.front()) != item) continue;
      candidates.push_back(item);
      sizes.push_back(std::max<int64_t>(std::ssize(group), 1));
    }
    std::vector<int64_t> held;
    for (const size_t taken : take_groups(sizes, wanted)) {
      const std::span<const int64_t> group = copies.group_of(candidates[taken]);
      if (group.empty()) held.push_back(candidates[taken]);
      held.insert(held.end(), group.begin(), group.end());
    }
    const int64_t size = std::ssize(held);
    const bool is_near = 100 * size >= 99 * wanted && size <= 2 * wanted;
    if (is_near || count == store.size()) return held;
  }
}

std::vector<int64_t> first_by_column(const Store& store, const DataOptions& options,
                                     int64_t wanted) {
  const StoreColumn column = find_column(store, options, options.split_by, "split_by");
  const SplitRank rank_of(options.split_seed);
  std::vector<std::pair<uint64_t, int64_t>> groups;  // Each has a rank and a size.
  {
    std::unordered_map<uint64_t, int64_t> sizes;
    column.for_each_hash([&](int64_t item, uint64_t hash) {
      if (sizes[rank_of(hash)]++ > 0 || !column.text(item).empty()) return;
      fail_option("split_by", "{} has no '{}', so it could belong with either side",
                  store.describe(item), options.split_by);
    });
    groups.assign(sizes.begin(), sizes.end());
  }
  if (groups.size() < 2)
    fail_option("split_by", "every item has the same '{}', so none can be held out",
                options.split_by);
  std::ranges::sort(groups);
  std::vector<int64_t> sizes(groups.size());
  std::ranges::transform(groups, sizes.begin(), [](const auto& group) { return group.second; });
  std::vector<size_t> taken = take_groups(sizes, wanted);
  if (taken.size() == groups.size()) taken.pop_back();  // One at least must train.
  std::unordered_set<uint64_t> ranks;
  for (const size_t group : taken) ranks.insert(groups[group].first);
  std::vector<int64_t> held;
  column.for_each_hash([&](int64_t item, uint64_t hash) {
    if (ranks.contains(rank_of(hash))) held.push_back(item);
  });
  return held;
}

std::vector<int64_t> held_out_items(const Store& store, const DataOptions& options) {
  if (!options.validation.is_set() || validates_on_store(options)) return {};
  if (options.validation.share == 0)
    return listed_items(options.validation.path, store, "validation");
  const int64_t wanted = held_out_count(options.validation.share, store.size());
  if (!options.split_by.empty()) return first_by_column(store, options, wanted);
  const SplitRank rank_of(options.split_seed);
  return options.joins_copies() ? first_with_copies(store, rank_of, wanted)
                                : first_by_name(store, rank_of, wanted);
}

}  // namespace

bool validates_on_store(const DataOptions& options) {
  return !options.validates_all &&
         type_of_path(options.validation.path) == fs::file_type::directory;
}

Split split_store(const Store& store, const DataOptions& options) {
  const int64_t total = store.size();
  const ItemSet all = ItemSet::all(total);
  if (options.validates_all) return {all, all, all};
  // The share is drawn from all the items, so that excluding one moves no other.
  const std::vector<int64_t> held = held_out_items(store, options);
  Split split{.used = all};
  if (!options.exclude.empty()) {
    const ItemSet excluded = ItemSet::of(total, listed_items(options.exclude, store, "exclude"));
    split.excluded = excluded.size();
    split.used = all.without(excluded);
  }
  // A list or a column has the last word on what is held out, so copies can only be left out.
  if (options.joins_copies() && (options.validation.share == 0 || !options.split_by.empty())) {
    const ItemSet copies =
        ItemSet::of(total, Copies(store, held).all()).without(ItemSet::of(total, held));
    split.copies = split.used.size();
    split.used = split.used.without(copies);
    split.copies -= split.used.size();
  }
  split.training = split.used.without(ItemSet::of(total, held));
  split.validation = split.used.without(split.training);
  if (split.training.size() == 0) {
    const bool has_copies =
        split.copies > 0 || (options.validation.share > 0 &&
                             std::ssize(held) > held_out_count(options.validation.share, total));
    fail_input(
        "nothing is left to train on: of the {} items of {}, {} are held out and {} excluded{}",
        total, store.folder().string(), split.validation.size(), split.excluded,
        has_copies ? "; copies of a held-out item never train, unless join_copies = false" : "");
  }
  if (split.validation.size() == 0 && options.validation.is_set() && !validates_on_store(options)) {
    fail_option("validation", "holds out no item{}",
                split.excluded > 0 ? " that is not excluded" : "");
  }
  return split;
}

}  // namespace lockstep
