#include "loader/split.h"

#include <algorithm>
#include <array>
#include <unordered_map>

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

// A group is taken while that brings the number of items nearer to `wanted`. The first always is.
bool takes_group(int64_t taken, int64_t group, int64_t wanted) {
  return taken == 0 || (2 * taken) + group <= 2 * wanted;
}

// An item takes its copies along, and those that rank last give way to them.
std::vector<int64_t> with_copies(const Store& store, std::span<const int64_t> ranked) {
  const Copies copies(store, ranked);
  std::vector<int64_t> held;
  for (const int64_t item : ranked) {
    const std::span<const int64_t> group = copies.group_of(item);
    if (!group.empty() && group.front() != item) continue;
    const int64_t size = std::max<int64_t>(std::ssize(group), 1);
    if (!takes_group(std::ssize(held), size, std::ssize(ranked))) break;
    held.push_back(item);
    if (!group.empty()) held.insert(held.end(), group.begin() + 1, group.end());
  }
  return held;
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
  groups.pop_back();  // One at least must train.
  int64_t taken = 0;
  uint64_t last = 0;
  for (const auto& [rank, size] : groups) {
    if (!takes_group(taken, size, wanted)) break;
    taken += size;
    last = rank;
  }
  std::vector<int64_t> held;
  column.for_each_hash([&](int64_t item, uint64_t hash) {
    if (rank_of(hash) <= last) held.push_back(item);
  });
  return held;
}

std::vector<int64_t> held_out_items(const Store& store, const DataOptions& options) {
  if (!options.validation.is_set() || validates_on_store(options)) return {};
  if (options.validation.share == 0)
    return listed_items(options.validation.path, store, "validation");
  const int64_t wanted = held_out_count(options.validation.share, store.size());
  if (!options.split_by.empty()) return first_by_column(store, options, wanted);
  const std::vector<int64_t> ranked = first_by_name(store, SplitRank(options.split_seed), wanted);
  return options.joins_copies() ? with_copies(store, ranked) : ranked;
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
