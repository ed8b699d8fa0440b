#pragma once

#include "store/pack/source.h"

namespace lockstep {

/// Adds the entries whose names the finished store lacks, or else makes its damaged shards again if
/// this source once added them. It is collective.
///
/// The new shards are packed in the store's hidden folder `.append`, as a store's are. They are
/// then given their names in the store, and the manifest changes over in one rename. No old shard
/// is opened for writing, so a kill at any moment leaves a whole store.
void append_to_store(const PackOptions& options, const PackGroup& group, Source source);

}  // namespace lockstep
