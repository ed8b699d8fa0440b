#pragma once

#include <functional>
#include <set>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "loader/data_options.h"
#include "loader/micro_batch.h"
#include "store/store.h"

/// The columns beside a store's items, read as a table's `fields` say. All throw `InputError`.
namespace lockstep {

/// One column of a store, which may have another place in each of its parts.
struct StoreColumn {
  const Store* store;
  std::vector<size_t> places;

  std::string text(int64_t item) const { return store->field(item, places[store->part_of(item)]); }
  /// Calls `visit` with each item and the hash of its text.
  void for_each_hash(const std::function<void(int64_t, uint64_t)>& visit) const;
};

/// Finds the column of the field `name`, or else the column of that name. `option` is blamed.
StoreColumn find_column(const Store& store, const DataOptions& options, const std::string& name,
                        const std::string& option);

/// Turns one field of a store's items into a micro-batch's TABLE_FIELD. It is thread-safe.
class FieldReader {
 public:
  /// Checks the text of all `items`. `store` and `options` must outlive it.
  FieldReader(const Store& store, const ItemSet& items, const DataOptions& options,
              std::string name);

  const std::string& name() const { return name_; }
  const FieldOption& option() const { return *option_; }
  /// The classes that occur, each with an item that has it.
  const std::map<std::string, int64_t>& found() const { return found_; }
  /// Numbers the classes, which must be done before reading. One that `names` lacks is an error.
  void number_classes(const std::vector<std::string>& names);
  /// The number of an item's one class, or `kNoLabel` for an empty text.
  int64_t class_of(int64_t item) const;
  /// The two least and the two greatest numbers of a field of one class, each with an item.
  std::map<int64_t, int64_t> extreme_classes() const;

  void add_to(MicroBatch& batch, const std::string& key, std::span<const int64_t> items,
              bool pin) const;

 private:
  std::vector<std::string> classes_of(int64_t item) const;
  double number_of(int64_t item) const;
  [[noreturn]] void fail_at(int64_t item, std::string_view problem) const;

  std::string name_;
  const FieldOption* option_;
  StoreColumn column_;
  std::map<std::string, int64_t> found_;
  std::unordered_map<std::string, int64_t> numbers_;
  int64_t unclassed_ = -1;  ///< An item whose text names no class.
};

/// The classes of a field in order of name. Two spellings of one name are an error.
std::vector<std::string> list_classes(std::span<const FieldReader* const> readers);

}  // namespace lockstep
