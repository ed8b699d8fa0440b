#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "loader/table_items.h"

/// Which item stands at each position of a run. These are functions of the seed and the position,
/// pinned by test vectors (see `kRandomVersion`), and thread-safe.
namespace lockstep {

/// The shuffle of a table's training items, under its `weights` and `balance`. Each store of a
/// weighted mixture, and each balanced class, goes through epochs of its own.
class DrawOrder {
 public:
  /// `items` must outlive it. Balance reads each item's class, and keeps four bytes an item.
  DrawOrder(const TableItems& table, const ItemSet& items);

  int64_t item_at(int64_t seed, int64_t position) const;
  /// Over this many positions or fewer, a store's items come again only across its epoch's end.
  int64_t shortest_epoch() const;

 private:
  /// The items that are shuffled together: all of them, or one store's.
  struct Pool {
    std::string name;
    int64_t first = 0;  ///< Its first place in the set.
    int64_t size = 0;
    double weight = 1;
    uint64_t share = 0;  ///< Its share of what earlier pools leave, in units of 2^-32.
    std::vector<std::vector<uint32_t>> classes;  ///< Each class's places, from `first`.
  };

  void weigh(const Store& store, const std::vector<double>& weights);
  void sort_into_classes(const TableItems& table);

  const ItemSet& items_;
  bool shuffle_;
  std::vector<Pool> pools_;
};

/// Sorts the positions of a window of steps by length, and deals each step one stretch of them. No
/// window crosses an epoch's end, so an epoch still has each item once.
class LengthBuckets {
 public:
  using Length = std::function<int64_t(int64_t seed, int64_t position)>;

  /// A step has `batch` samples, and an epoch `epoch`. A window has up to 128 steps.
  LengthBuckets(std::string table, int64_t batch, int64_t epoch, Length length);

  /// The position whose sample is taken at `position`. Both lie in one window.
  int64_t source_of(int64_t seed, int64_t position) const;

 private:
  struct Window {
    int64_t seed = 0;
    int64_t start = 0;
    std::once_flag sorted;
    std::vector<int64_t> positions;
  };

  std::shared_ptr<const Window> sorted(int64_t seed, int64_t start, int64_t end) const;

  std::string table_;
  int64_t batch_;
  int64_t epoch_;
  Length length_;
  mutable std::mutex mutex_;
  mutable std::deque<std::shared_ptr<Window>> recent_;
};

}  // namespace lockstep
