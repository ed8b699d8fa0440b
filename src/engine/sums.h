#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "comm/communicator.h"
#include "pipeline/count.h"
#include "run/checkpoints.h"

// Sums over the micro-batches of all ranks. Ranks hold contiguous runs of them, so adding rank by
// rank adds in micro-batch order, and the bits do not depend on the number of ranks.
namespace lockstep {

/// Collective. Adds one float64 CPU tensor a local micro-batch, all of one shape. A rank may have
/// none, as long as rank 0 has one.
at::Tensor sum_over_micro_batches(Communicator& comm, const std::vector<at::Tensor>& local);

/// Named scalars, which stay on their device until they are gathered. A tensor that it is given
/// must not change before the round ends.
class Meter {
 public:
  /// Adds the term's weighted sum to the name's sum, and its count to the name's. A mean that is
  /// undefined counts as 0, and so does a mean of nothing. Returns its place, as `note` does.
  size_t add(const std::string& name, const Term& term);
  /// Has `gather_into` throw an `InputError` on this rank if `wrong`, a boolean, is true.
  void refuse_if(const at::Tensor& wrong, std::string message);
  /// Keeps the elements of a tensor, which count towards no mean. Returns the place of the first.
  size_t note(const at::Tensor& tensor);
  /// Sums run round by round, and within a round rank by rank. All ranks end as many.
  void end_round();
  /// Collective. Adds every rank's entries to `means`, and forgets them. Returns this rank's values
  /// by their places, for which it waits for the device once.
  std::vector<double> gather_into(Communicator& comm, std::map<std::string, Mean>& means);

 private:
  struct Entry {
    std::string name;  // Empty for the end of a round.
    std::optional<size_t> place;
    double weight;
    double count;
    std::optional<size_t> count_place;  // Of a count on the device.
  };
  std::vector<Entry> entries_;
  std::vector<std::pair<size_t, std::string>> refusals_;
  std::vector<at::Tensor> open_;    // Of this round.
  std::vector<at::Tensor> rounds_;  // One float64 vector for each earlier one.
  size_t places_ = 0;
};

}  // namespace lockstep
