#pragma once

#include <span>
#include <vector>

#include "loader/data_options.h"
#include "store/store.h"

/// Which items of a store a table uses. These throw `InputError`.
namespace lockstep {

/// One store's items for training and for validation, each sorted.
struct Split {
  std::vector<int64_t> training;
  std::vector<int64_t> validation;  ///< The held-out items; none if another store validates.
  int64_t excluded = 0;
};

Split split_store(const Store& store, const DataOptions& options);

/// Whether `validation` names a store, and not a share or a list.
bool validates_on_store(const DataOptions& options);

/// For each of `items` of `leader`, the item of `partner` with the same name less its extension.
std::vector<int64_t> find_partners(const Store& leader, std::span<const int64_t> items,
                                   const Store& partner);

/// For each named label of `store`, its position in `classes`. A name that is not there is blamed
/// on `option`; `owner` says in words whose classes they are.
std::vector<int64_t> match_labels(const Store& store, const std::vector<std::string>& classes,
                                  const char* option, const std::string& owner);

}  // namespace lockstep
