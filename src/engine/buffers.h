#pragma once

#include <map>
#include <vector>

#include "comm/communicator.h"

namespace lockstep {

/// Makes buffers, such as batch-norm statistics, independent of the number of ranks over one phase:
/// every micro-batch starts from them as they stood, and the phase keeps micro-batch 0's.
class PhaseBuffers {
 public:
  explicit PhaseBuffers(const std::vector<at::Tensor>& buffers);

  /// Puts the buffers back as they stood when the phase began.
  void restore() const;
  /// Restores the buffers after a micro-batch's backward pass, and remembers the first one's.
  void finish_micro_batch();
  /// Collective. Learns what micro-batch 0 left in the buffers.
  void share(Communicator& comm);
  /// Sets the buffers to what `share` learnt, unless `skip` is true.
  void commit(const at::Tensor& skip);
  bool empty() const { return groups_.empty(); }

 private:
  // The buffers of one type are copied as one flat tensor, so that a GPU launches few kernels.
  struct Group {
    at::Tensor flatten() const;
    void assign(const at::Tensor& flat) const;

    std::vector<at::Tensor> live;
    at::Tensor start;
    at::Tensor first;
  };
  std::map<at::ScalarType, Group> groups_;
};

}  // namespace lockstep
