#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "store/store.h"

namespace lockstep {

/// Finds the items of a store that have the same shape and bytes as some chosen ones.
class Copies {
 public:
  /// It reads eight bytes an item. Format 1 has no hashes of contents, so there it reads the items
  /// that agree with a chosen one in size, shape and peak.
  Copies(const Store& store, std::span<const int64_t> chosen);

  /// Returns a chosen item and its copies, led by the first of them in `chosen`. It is empty for
  /// an item that has no copy.
  std::span<const int64_t> group_of(int64_t item) const;
  /// Returns the items of all the groups.
  std::vector<int64_t> all() const;

 private:
  std::vector<std::vector<int64_t>> groups_;
  std::map<int64_t, size_t> group_numbers_;
};

}  // namespace lockstep
