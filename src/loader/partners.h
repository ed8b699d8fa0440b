#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "store/store.h"

namespace lockstep {

/// The item that goes with each item of a table's leader.
class Partners {
 public:
  /// Every item is its own partner, as in the leader's table.
  Partners() = default;
  /// Pairs `items` of `leader` by name less extension, after `patterns` (the option `partner`).
  /// Stores whose names are in step cost nothing to keep; others eight bytes an item. Throws
  /// `InputError`.
  Partners(const Store& leader, const ItemSet& items, const Store& partner,
           const std::vector<std::string>& patterns);

  int64_t operator()(int64_t item) const { return items_.empty() ? item : items_[item]; }
  /// Returns the partners of `items`, in a store of `total`.
  ItemSet of(const ItemSet& items, int64_t total) const;

 private:
  std::vector<int64_t> items_;
};

}  // namespace lockstep
