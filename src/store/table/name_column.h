#pragma once

#include <set>

#include "store/table/table_layout.h"

namespace lockstep {

enum class TableUse : uint8_t { kList, kLabels };

struct NameColumn : TableLayout::Column {
  bool holds_numbers = false;  ///< Whether its names are numbers, and not words.
  std::set<size_t> rivals;     ///< Other columns that could have been taken for the names.
};

/// Applies the rule of docs/packing.md to a table that has rows. Where two columns fit and differ,
/// or none does, it throws an `InputError` that names the readings.
NameColumn choose_name_column(const TableLayout& table, const NameIndex& index,
                              const TableOptions& options, TableUse use);

}  // namespace lockstep
