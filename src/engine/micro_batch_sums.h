#pragma once

#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "comm/communicator.h"
#include "pipeline/count.h"
#include "run/checkpoints.h"

// Ranks hold contiguous runs of a step's micro-batches, so adding rank by rank
// adds in micro-batch order, and the bits do not depend on the number of ranks.
namespace lockstep {

/// Collective. Adds one float64 CPU tensor a local micro-batch, all of one shape. A rank may have
/// none, as long as rank 0 has one.
at::Tensor sum_over_micro_batches(Communicator& comm, const std::vector<at::Tensor>& local);

/// Averages named scalars, which stay on their device until they are gathered. A round is a step or
/// a validation, and a tensor must not change before the round in which it was added ends.
class Meter {
 public:
  /// Adds the term's weighted sum to the name's sum, and its count to the name's. A mean that is
  /// undefined counts as 0, and so does a mean of nothing. Returns the mean's position.
  size_t add(const std::string& name, const Term& term);
  /// Makes `gather_into` throw an `InputError` on this rank if `wrong`, a boolean, is true.
  void refuse_if(const at::Tensor& wrong, std::string message);
  /// Keeps a tensor's elements, which count towards no mean, and returns the first's position.
  size_t note(const at::Tensor& tensor);
  /// Sums run round by round, and within a round rank by rank. All ranks must call this alike.
  void end_round();
  /// Collective. Ends the round, and learns every rank's entries so far. It waits for the device.
  void share(Communicator& comm);
  /// The number of entries that `share` has learnt since they were last added up.
  size_t shared() const { return shared_.size(); }
  /// Collective. Adds every rank's entries to `means`, and forgets them. Returns this rank's values
  /// by position, for which it waits for the device once.
  std::vector<double> gather_into(Communicator& comm, std::map<std::string, Mean>& means);
  /// Does the same with no other rank, and so with only the first `count` shared entries.
  std::vector<double> add_shared_to(size_t count, std::map<std::string, Mean>& means);

 private:
  struct Entry {
    std::string name;  // An empty name marks the end of a round.
    std::optional<size_t> place;
    double weight;
    double count;
    std::optional<size_t> count_place;  // This is set if the count is on the device.
  };
  using Round = std::vector<std::tuple<std::string, double, double>>;  // Names, sums and counts.

  void read_values();

  std::vector<Entry> entries_;
  std::vector<double> values_;  // The first places, which have been read.
  Round shared_;
  std::vector<std::pair<size_t, std::string>> refusals_;
  std::vector<at::Tensor> open_;    // This round's tensors.
  std::vector<at::Tensor> rounds_;  // One float64 vector for each earlier round.
  size_t places_ = 0;
};

}  // namespace lockstep
