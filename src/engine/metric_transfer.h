#pragma once

#include <vector>

#include "comm/communicator.h"
#include "loader/micro_batch.h"
#include "pipeline/metrics/metric.h"

namespace lockstep {

/// Collective. Moves every rank's items, bit for bit, behind those of rank 0, rank by rank. They
/// travel in small pieces, so that no rank holds two copies of them.
void gather_items(Communicator& comm, std::vector<SampleOrigin>& origins,
                  std::vector<ItemResult>& results);

}  // namespace lockstep
