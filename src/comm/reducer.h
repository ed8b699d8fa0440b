#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "comm/communicator.h"
#include "core/tensor/value.h"

namespace lockstep {

struct ReducerOptions {
  /// A step has this many micro-batches, at least one a rank. `partition` splits them among ranks.
  int64_t micro_batches = 1;
  /// A bucket closes once it holds this much, and the last few sooner. On the CPU, and in exact
  /// mode, no result depends on it.
  int64_t bucket_bytes = int64_t{25} << 20;
  /// Adds along Note [the sum tree], so that no result depends on the number of ranks either.
  bool exact = false;
  /// Float32 gradients are sent as bfloat16: each rank's sum is rounded to it, and so is the mean.
  /// It excludes `exact`.
  bool compress = false;
  /// Unless empty, this names the one rank that gets each leaf's mean, for half the traffic. Links
  /// are used most evenly when neighbouring leaves have different owners.
  std::vector<int> owners;
};

/// Runs a step's backward passes with gradient accumulation, and averages over all ranks, like DDP.
///
/// Gradients go straight into flat buckets, and none stays in `.grad`. During a rank's last
/// backward pass each bucket's all-reduce starts as soon as the bucket is full. Which leaves get a
/// gradient, or need one, may differ between micro-batches, ranks and steps, and reducers may share
/// leaves. Only Python may nest one backward pass in another: see Note [nested backward passes].
class Reducer {
 public:
  using Tap = std::function<void(int leaf, const at::Tensor& gradient)>;

  /// The leaves are distinct float32 or float64 tensors on one device, the same list on every rank.
  /// This is not collective. More ranks than micro-batches is an `InputError`.
  Reducer(Communicator& comm, NamedTensors leaves, const ReducerOptions& options);
  Reducer(Reducer&&) noexcept;
  Reducer& operator=(Reducer&&) noexcept;
  ~Reducer();

  /// Call this once for each of this rank's micro-batches, in order; the last call is collective.
  /// `loss` has one element, and may be undefined or need no gradient. Other leaves of its graph
  /// get no gradient.
  /// `tap` is shown each leaf's gradient from this pass alone, which it must not keep.
  void backward(const at::Tensor& loss, const Tap& tap = {});
  /// Shows `tap` the gradients that `backward` would, and adds them to nothing.
  void probe(const at::Tensor& loss, const Tap& tap);

  /// Collective. Returns each leaf's mean gradient over all micro-batches, the same bits on every
  /// rank; undefined where no rank had one. Each is a contiguous view of the buckets, in the leaf's
  /// shape, which the caller may overwrite. It is valid until the next `backward`. With `owners`,
  /// the same ones are defined on every rank, but their contents only on the owner.
  std::vector<at::Tensor> finish();

 private:
  class Implementation;
  std::unique_ptr<Implementation> implementation_;
};

/// The cost of one step's all-reduces, on the rank where it is highest.
struct ReductionCost {
  int64_t bytes_sent = 0;
  int64_t buffer_bytes = 0;  ///< The buckets, which hold the gradient itself.
};

/// Predicts a step's traffic and memory without running it. It needs `micro_batches >= ranks`.
ReductionCost reduction_cost(int64_t gradient_bytes, int64_t micro_batches, int ranks, bool exact,
                             bool compress = false);

}  // namespace lockstep
