#pragma once

#include <map>
#include <set>
#include <utility>
#include <vector>

#include "comm/communicator.h"
#include "pipeline/count.h"

// Note [counts]. The reducer gives the mean gradient of a step's M micro-batches. For that to be
// the gradient of a total sum over a total count C, a micro-batch's mean of c values is multiplied
// by c M / C, and so C must be known before the first backward pass.
//
// Mostly every micro-batch counts the same, and the factor is 1. So a phase assumes that of each
// loss, and the ranks compare their counts afterwards, on the host. If a loss turns out uneven, the
// gradients are dropped and the phase runs again. From then on that loss is counted first, in a
// pass without gradients. Equal counts give a factor of exactly 1 that way too, so no result
// depends on what the engine has noticed so far.
namespace lockstep {

/// By the loss's number in its phase, for one micro-batch.
using LossTerms = std::map<size_t, Terms>;
using LossCounts = std::map<size_t, std::vector<Count>>;

/// Collective. The losses whose counts are not known to be the same in every micro-batch of every
/// rank. `local` has this rank's part of the step's `micro_batches`.
std::set<size_t> uneven_losses(Communicator& comm, const std::vector<LossCounts>& local,
                               int64_t micro_batches);

/// The totals of a step's counts. They have the same bits on any number of ranks.
class StepCounts {
 public:
  /// Collective, and does not wait for the device. `local` has this rank's micro-batches, from
  /// number `first` of the step's `micro_batches`.
  StepCounts(Communicator& comm, const std::vector<LossCounts>& local, int64_t first,
             int64_t micro_batches);

  /// Applies the factor of Note [counts] to the terms of the losses that were counted.
  void weigh(LossTerms& losses) const;

 private:
  using Place = std::pair<size_t, size_t>;  // A loss, and one of its terms.
  struct Total {
    Count count;
    bool even = true;
  };

  void add_on_device(Communicator& comm, const std::vector<LossCounts>& local, int64_t first,
                     const std::set<Place>& places);

  int64_t micro_batches_;
  std::map<Place, Total> totals_;
};

}  // namespace lockstep
