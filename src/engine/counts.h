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

/// These hold one micro-batch's terms or counts, by the loss's number in its phase.
using LossTerms = std::map<size_t, Terms>;
using LossCounts = std::map<size_t, std::vector<Count>>;

/// Weighs one phase's losses by their counts, with the same bits on any number of ranks.
class LossWeighting {
 public:
  /// This rank's micro-batches start at number `first` of a step's `micro_batches`.
  LossWeighting(Communicator& comm, int64_t first, int64_t micro_batches)
      : comm_(comm), first_(first), micro_batches_(micro_batches) {}

  /// The losses whose counts have been seen to differ between micro-batches.
  const std::set<size_t>& uneven_losses() const { return uneven_; }
  /// Starts the phase, given the uneven losses' counts in each local micro-batch. The first
  /// micro-batch's may be left empty, and are then taken from its terms.
  void begin(std::vector<LossCounts> counted);
  /// Applies the factor of Note [counts] to the terms of local micro-batch `index`. It is
  /// collective for index 0, and does not wait for the device.
  void weigh(size_t index, LossTerms& losses);
  /// Applies that factor to the terms of any micro-batch of the step, once `weigh` has been called.
  void apply(LossTerms& losses) const;
  /// Collective. Returns whether a loss that was assumed to be even has just proved uneven.
  bool find_uneven_losses();

 private:
  using TermId = std::pair<size_t, size_t>;  // The numbers of a loss and of one of its terms.
  struct Total {
    Count count;
    bool even = true;
  };

  void add_up_counts();
  void add_on_device(const std::set<TermId>& ids);

  Communicator& comm_;
  int64_t first_;
  int64_t micro_batches_;
  std::set<size_t> uneven_;
  std::vector<LossCounts> counted_;
  std::vector<LossCounts> assumed_even_;
  std::map<TermId, Total> totals_;
};

}  // namespace lockstep
