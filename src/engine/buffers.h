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

  /// Puts the buffers back as they stood.
  void restore() const;
  /// After each local micro-batch's backward pass: puts the buffers back.
  void finish_micro_batch();
  /// Collective. Takes rank 0's first micro-batch's values, unless `skip` is set.
  void commit(Communicator& comm, const at::Tensor& skip);

 private:
  // Those of one type, copied as one flat tensor, so that a GPU gets few kernels to launch.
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
