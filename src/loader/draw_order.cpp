#include "loader/draw_order.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <unordered_map>

#include "store/order.h"

namespace lockstep {
namespace {

constexpr unsigned kShareBits = 32;

// How many of the first `positions` go to a pool. Rounding spreads its samples evenly.
int64_t taken_of(int64_t positions, uint64_t share) {
  __extension__ using Wide = unsigned __int128;
  return static_cast<int64_t>(
      ((static_cast<Wide>(positions) * share) + (Wide{1} << (kShareBits - 1))) >> kShareBits);
}

}  // namespace

DrawOrder::DrawOrder(const TableItems& table, const ItemSet& items)
    : items_(items), shuffle_(table.options->shuffle), pools_{{table.key, 0, items.size()}} {
  if (table.options->validates_all) return;
  if (table.options->weights.size() > 1) weigh(*table.store, table.options->weights);
  if (!table.options->balance.empty()) sort_into_classes(table);
}

void DrawOrder::weigh(const Store& store, const std::vector<double>& weights) {
  const std::string table = pools_.front().name;
  pools_.clear();
  for (size_t i = 0; i < weights.size(); ++i) {
    const Store::Part& part = store.parts()[i];
    const int64_t first = items_.count_below(part.first);
    const int64_t size = items_.count_below(part.first + part.manifest.items) - first;
    if (size == 0) fail_option("weights", "{} has no item left to train on", part.folder.string());
    pools_.push_back({fmt::format("{}/{}", table, i), first, size, weights[i]});
  }
  double rest = 0;
  for (auto pool = pools_.rbegin(); pool != pools_.rend(); ++pool) {
    rest += pool->weight;
    pool->share = static_cast<uint64_t>(std::llround(std::ldexp(pool->weight / rest, kShareBits)));
  }
  for (Pool& pool : pools_) pool.weight /= rest;
}

void DrawOrder::sort_into_classes(const TableItems& table) {
  if (items_.size() > UINT32_MAX) fail_option("balance", "takes at most four billion items");
  const Store& store = *table.store;
  const std::string& name = table.options->balance;
  // Classes are numbered as they first occur, since their order plays no part.
  std::unordered_map<int64_t, size_t> numbers;
  auto pool = pools_.begin();
  int64_t place = 0;
  const auto add = [&](int64_t label) {
    if (place == pool->first + pool->size) {
      ++pool;
      numbers.clear();
    }
    const auto [number, is_new] = numbers.try_emplace(label, pool->classes.size());
    if (is_new) pool->classes.emplace_back();
    pool->classes[number->second].push_back(static_cast<uint32_t>(place++ - pool->first));
  };
  const auto field = std::ranges::find(table.fields, name, &FieldReader::name);
  if (name == "label" && field == table.fields.end() && table.labelled)
    return store.for_each_record(items_,
                                 [&](int64_t, const ItemRecord& record) { add(record.label); });
  std::unordered_map<uint64_t, int64_t> labels;
  find_column(store, *table.options, name, "balance")
      .for_each_hash([&](int64_t item, uint64_t hash) {
        if (!items_.contains(item)) return;
        const auto [label, is_new] = labels.try_emplace(hash, std::ssize(labels));
        if (is_new && field != table.fields.end()) label->second = field->class_of(item);
        add(label->second);
      });
}

int64_t DrawOrder::item_at(int64_t seed, int64_t position) const {
  const Pool* pool = pools_.data();
  for (; pool != &pools_.back(); ++pool) {
    const int64_t taken = taken_of(position, pool->share);
    if (taken_of(position + 1, pool->share) > taken) {
      position = taken;
      break;
    }
    position -= taken;
  }
  if (pool->classes.empty()) {
    return items_[pool->first + (shuffle_
                                     ? lockstep::item_at(seed, pool->name, position, pool->size)
                                     : position % pool->size)];
  }
  // Each round has one sample of every class, in a fresh order.
  const auto count = std::ssize(pool->classes);
  const int64_t chosen = lockstep::item_at(seed, pool->name + "/classes", position, count);
  const std::vector<uint32_t>& places = pool->classes[chosen];
  const int64_t member = lockstep::item_at(seed, fmt::format("{}/class/{}", pool->name, chosen),
                                           position / count, std::ssize(places));
  return items_[pool->first + places[member]];
}

int64_t DrawOrder::shortest_epoch() const {
  auto shortest = static_cast<double>(items_.size());
  for (const Pool& pool : pools_)
    shortest = std::min(shortest, static_cast<double>(pool.size) / pool.weight);
  return static_cast<int64_t>(shortest);
}

LengthBuckets::LengthBuckets(std::string table, int64_t batch, int64_t epoch, Length length)
    : table_(std::move(table)),
      batch_(batch),
      epoch_(std::max<int64_t>(epoch, 1)),
      length_(std::move(length)) {}

std::shared_ptr<const LengthBuckets::Window> LengthBuckets::sorted(int64_t seed, int64_t start,
                                                                   int64_t end) const {
  std::shared_ptr<Window> window;
  {
    // The loader's threads are never more than a few steps apart.
    constexpr size_t kWindowsKept = 4;
    const std::scoped_lock lock(mutex_);
    const auto found = std::ranges::find_if(
        recent_, [&](const auto& one) { return one->seed == seed && one->start == start; });
    window = found != recent_.end() ? *found
                                    : recent_.emplace_back(std::make_shared<Window>(seed, start));
    if (recent_.size() > kWindowsKept) recent_.pop_front();
  }
  std::call_once(window->sorted, [&] {
    std::vector<std::pair<int64_t, int64_t>> lengths;
    for (int64_t at = start; at < end; ++at) lengths.emplace_back(length_(seed, at), at);
    std::ranges::sort(lengths);
    for (const auto& [length, at] : lengths) window->positions.push_back(at);
  });
  return window;
}

int64_t LengthBuckets::source_of(int64_t seed, int64_t position) const {
  constexpr int64_t kMostSteps = 128;
  const auto rounded_up = [](int64_t a, int64_t b) { return (a + b - 1) / b; };
  // The epoch's whole steps are shared evenly among its windows.
  const int64_t epoch_start = position - (position % epoch_);
  const int64_t first_step = rounded_up(epoch_start, batch_);
  const int64_t steps = ((epoch_start + epoch_) / batch_) - first_step;
  if (steps <= 0) return position;
  const int64_t windows = rounded_up(steps, kMostSteps);
  const int64_t number =
      std::clamp<int64_t>((position / batch_) - first_step, 0, steps - 1) * windows / steps;
  const int64_t from = (first_step + rounded_up(number * steps, windows)) * batch_;
  const int64_t to = (first_step + rounded_up((number + 1) * steps, windows)) * batch_;
  const int64_t start = number == 0 ? epoch_start : from;
  const int64_t end = number == windows - 1 ? epoch_start + epoch_ : to;

  // A step that spans two epochs takes the shortest samples of both.
  const auto window = sorted(seed, start, end);
  if (position < from) return window->positions[position - start];
  if (position >= to) return window->positions[(from - start) + (position - to)];
  const Key key = Key(seed).fold("buckets").fold(table_).fold(start);
  const int64_t stretch = permuted(key, (position - from) / batch_, (to - from) / batch_);
  return window->positions[(from - start) + (end - to) + (stretch * batch_) + (position % batch_)];
}

}  // namespace lockstep
