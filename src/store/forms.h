#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "store/item.h"

namespace lockstep {

/// What a recipe's options are checked against in one item.
struct ItemForm {
  int64_t item = 0;
  Encoding encoding = Encoding::kUint8;
  int64_t label = kNoLabel;
  std::vector<int64_t> shape;
};

/// Keeps the few items that can stand for all: the first of each encoding and each number of axes,
/// the shortest and the longest along each axis, and those with the two least and the two greatest
/// labels. The extremes of several runs of items are among the extremes of each.
class Extremes {
 public:
  /// Forms must come in the order of their items.
  void add(const ItemForm& form);
  /// They are in the order of their items, each once.
  std::vector<ItemForm> forms() const;

 private:
  std::map<Encoding, ItemForm> by_encoding_;
  std::map<size_t, ItemForm> by_axes_;
  std::map<int64_t, ItemForm> by_label_;
  std::vector<ItemForm> shortest_;
  std::vector<ItemForm> longest_;
};

/// Whether all the items that these extremes stand for have one shape.
bool have_one_shape(std::span<const ItemForm> extremes);

}  // namespace lockstep
