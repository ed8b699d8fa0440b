#pragma once

#include <span>
#include <vector>

#include "loader/collate.h"
#include "loader/table_items.h"

namespace lockstep {

/// Gives each table of a group its `size`, and returns those of the leader's `items` that are large
/// enough. It reads every record only where the extremes leave a doubt. A table for validation has
/// its counterpart in `training`, which is otherwise empty. Throws `InputError`.
ItemSet fit_sample_sizes(std::vector<SampledTable>& tables, std::span<const TableItems> sources,
                         const ItemSet& items, std::span<const SampledTable> training);

}  // namespace lockstep
