#pragma once

#include <memory>

#include "store/manifest.h"

namespace lockstep {

/// Streams items into one shard, keeping only their index in memory. It writes beside `file`, under
/// a name that starts with ".writing-", and renames on `commit`; without one, the destructor
/// removes what was written. The same items and origin always give the same bytes.
///
/// After a `TransientError` the shard must be begun again, since the kernel may have lost bytes.
/// A writer belongs to one thread at a time; any number of writers may work at once.
class ShardWriter {
 public:
  explicit ShardWriter(fs::path file);
  ShardWriter(const ShardWriter&) = delete;
  ShardWriter& operator=(const ShardWriter&) = delete;
  ~ShardWriter();

  /// Appends an item, whose peak and moments must have been measured.
  void add(const PackedItem& item);
  /// Returns once the shard is durable. A shard may have no items.
  ShardSummary commit(ShardOrigin origin);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace lockstep
