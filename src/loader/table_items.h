#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "loader/fields.h"
#include "loader/partners.h"

namespace lockstep {

/// What one table draws on for training, or for validation: its store, the item that it gives for
/// each of its leader's, and what stands beside those items. It is thread-safe.
struct TableItems {
  std::string key;
  const DataOptions* options;  ///< The options must outlive it.
  std::shared_ptr<const Store> store;
  std::shared_ptr<const Partners> partners = std::make_shared<Partners>();
  ItemSet used;                    ///< The items that the table uses, on both sides of a split.
  std::vector<ItemForm> extremes;  ///< Those of `used`.
  bool labelled = false;
  std::vector<int64_t> label_map;  ///< The run's label for each of the store's, or empty.
  std::vector<FieldReader> fields;

  /// Finds the extremes of `items`, and checks their fields. Throws `InputError`.
  void use(ItemSet items);
  int64_t run_label(int64_t own) const {
    return own < 0 || label_map.empty() ? own : label_map.at(own);
  }
  /// For KEY_label or a field of one class, its two least and two greatest numbers, each with an
  /// item that has it.
  std::map<int64_t, std::string> extreme_labels(const std::string& state_key) const;

  /// Adds the names, labels and fields of `items` to `batch`.
  void add_to(MicroBatch& batch, std::span<const int64_t> items, bool pin) const;
};

/// Gives `training` the run's numbers for its labels: `class_names`, or else the store's own.
void number_labels(TableItems& training);
/// Gives the items of a validation store the labels that `training` has.
void number_labels_like(TableItems& validation, const TableItems& training);

}  // namespace lockstep
