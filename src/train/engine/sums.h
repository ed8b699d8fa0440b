#pragma once

#include <map>
#include <string>
#include <vector>

#include "comm/communicator.h"
#include "train/run/checkpoints.h"

// Sums over the micro-batches of all ranks. Ranks hold contiguous runs of them, so adding rank by
// rank adds in micro-batch order, and the bits do not depend on the number of ranks.
namespace lockstep {

/// Collective. Adds one float64 CPU tensor a local micro-batch, all of one shape. A rank may have
/// none, as long as rank 0 has one.
at::Tensor sum_over_micro_batches(Communicator& ranks, const std::vector<at::Tensor>& local);

/// Named scalars, which stay on their device until they are gathered.
class Meter {
 public:
  /// Adds `value * weight` to the name's sum, and `count` to its count. `value` may be undefined.
  void add(const std::string& name, const at::Tensor& value, double weight, double count);
  /// Collective. Adds every rank's entries to `means`, and forgets them.
  void gather_into(Communicator& ranks, std::map<std::string, Mean>& means);

 private:
  struct Entry {
    std::string name;
    at::Tensor value;
    double weight;
    double count;
  };
  std::vector<Entry> entries_;
};

}  // namespace lockstep
