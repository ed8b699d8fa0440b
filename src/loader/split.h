#pragma once

#include "loader/data_options.h"
#include "store/store.h"

namespace lockstep {

/// What a table makes of each item of its stores.
struct Split {
  ItemSet training;
  ItemSet validation;  ///< The held-out items; none if another store validates.
  ItemSet used;        ///< Those of both sides.
  int64_t excluded = 0;
  int64_t copies = 0;  ///< The copies of held-out items that are on neither side.
};

/// It reads 16 bytes an item for a share, and the names for a list. Throws `InputError`.
Split split_store(const Store& store, const DataOptions& options);

/// Whether `validation` names a store, and not a share or a list.
bool validates_on_store(const DataOptions& options);

}  // namespace lockstep
