#include "comm/reducer.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <bitset>

#include "comm/backward_pass.h"
#include "comm/bucket_log.h"
#include "comm/bucket_writes.h"
#include "comm/buckets.h"
#include "core/error.h"
#include "core/tensor/gradient_buffer.h"

namespace lockstep {
namespace {

std::vector<Fold> folds_of(int64_t micro_batches, int rank, int ranks, bool exact) {
  if (micro_batches < ranks) {
    fail_input(
        "{} ranks need at least as many micro-batches a step, but there are {}; raise run.batch, "
        "lower run.micro_batch or use fewer ranks",
        ranks, micro_batches);
  }
  const Range mine = partition(micro_batches, rank, ranks);
  return exact ? tree_folds(micro_batches, mine) : running_folds(mine.size());
}

// Ordinary mode scales the losses instead of dividing the sum, which saves a pass.
Reduction reduction_of(int64_t micro_batches, int ranks, bool exact, bool compress) {
  if (exact && compress) fail("gradients cannot be compressed in exact mode");
  if (exact) return {.plan = plan_sum(micro_batches, ranks), .divisor = micro_batches};
  return {.plan = plan_sum(ranks, ranks), .ordered = false, .compress = compress};
}

}  // namespace

// Note [idle leaves]. A leaf that has never had a gradient on any rank lies in buckets of its own,
// which are sent only in a step in which it turns out to have one. Each such step, and the first,
// is followed by a new arrangement of the same memory, in the order that rank 0 observed.
class Reducer::Implementation {
 public:
  Implementation(Communicator& comm, NamedTensors leaves, const ReducerOptions& options);
  void backward(const at::Tensor& loss, const Tap& tap);
  void probe(const at::Tensor& loss, const Tap& tap) {
    BackwardPass(loss, wanted_).run(scale_, tap);
  }
  std::vector<at::Tensor> finish();

 private:
  struct Leaf {
    std::bitset<64> holds;  // The levels of its stack that hold a partial sum.
    bool done = false;      // The present micro-batch has nothing more for it.
    bool ever_used = false;
    int bucket = -1;  // The index is negative while the leaf is idle.
  };

  bool in_last_pass() const { return passes_ + 1 == folds_.size(); }
  void begin_step();
  void arrange();
  void accumulate(int leaf, const at::Tensor& gradient);
  void add_to(int leaf, int level, const at::Tensor& term, int round);
  void launch(const Bucket& bucket);
  std::vector<bool> agree_on_used();
  void agree_on_order();

  Communicator& comm_;
  WantedLeaves wanted_;
  const NamedTensors& tensors_ = wanted_.tensors;
  std::vector<Fold> folds_;
  Reduction reduction_;
  double scale_;
  BucketMemory memory_;
  BucketWrites writes_;
  std::vector<Leaf> leaves_;
  BucketLog log_;

  std::optional<std::vector<int>> next_order_;
  std::vector<Bucket> buckets_;
  std::vector<Bucket> idle_buckets_;
  bool first_step_ = true;

  size_t passes_ = 0;
  std::vector<int> arrivals_;
  std::vector<size_t> pending_leaves_;  // How many leaves each bucket still waits for.
  std::vector<std::unique_ptr<Request>> requests_;
};

Reducer::Implementation::Implementation(Communicator& comm, NamedTensors leaves,
                                        const ReducerOptions& options)
    : comm_(comm),
      wanted_(std::move(leaves)),
      folds_(folds_of(options.micro_batches, comm.rank(), comm.size(), options.exact)),
      reduction_(reduction_of(options.micro_batches, comm.size(), options.exact, options.compress)),
      scale_(options.exact ? 1.0 : 1.0 / static_cast<double>(options.micro_batches)),
      memory_(tensors_, stack_size(folds_), options.bucket_bytes, options.owners, comm.size()),
      writes_(options.bucket_bytes),
      leaves_(tensors_.size()),
      log_(comm.rank()),
      next_order_(std::in_place) {
  // Until an order has been observed, the reverse of the list is a fair guess.
  for (int leaf = static_cast<int>(tensors_.size()) - 1; leaf >= 0; --leaf)
    next_order_->push_back(leaf);
}

void Reducer::Implementation::arrange() {
  memory_.clear();
  buckets_ = memory_.place(*next_order_);
  next_order_.reset();
  for (Leaf& leaf : leaves_) leaf.bucket = -1;
  for (int bucket = 0; bucket < std::ssize(buckets_); ++bucket) {
    for (const int leaf : buckets_[bucket].leaves) leaves_[leaf].bucket = bucket;
  }
  std::vector<int> idle;
  for (int leaf = 0; leaf < std::ssize(leaves_); ++leaf) {
    if (leaves_[leaf].bucket < 0) idle.push_back(leaf);
  }
  idle_buckets_ = memory_.place(idle);
}

void Reducer::Implementation::begin_step() {
  if (next_order_) arrange();
  for (Leaf& leaf : leaves_) leaf.holds.reset();
  arrivals_.clear();
  pending_leaves_.clear();
  for (const Bucket& bucket : buckets_) pending_leaves_.push_back(bucket.leaves.size());
}

void Reducer::Implementation::backward(const at::Tensor& loss, const Tap& tap) {
  if (passes_ == folds_.size()) fail("this rank's {} micro-batches are done already", passes_);
  if (passes_ == 0) begin_step();
  log_.begin_pass();
  for (Leaf& leaf : leaves_) leaf.done = false;

  BackwardPass pass(loss, wanted_);
  const auto withdraw = c10::make_scope_exit(withdraw_gradient_buffers);
  const int target = folds_[passes_].target();
  std::vector<bool> reached(leaves_.size());
  for (const int leaf : pass.reached()) {
    reached[leaf] = true;
    // A user's hook may keep the gradient that it sees.
    if (!leaves_[leaf].holds[target] &&
        torch::autograd::impl::hooks(tensors_[leaf].tensor).empty()) {
      offer_gradient_buffer(tensors_[leaf].tensor, memory_.view(leaf, target));
    }
  }
  // No hook fires for an unreached leaf, which would hold back its bucket and all later ones.
  for (int leaf = 0; leaf < std::ssize(leaves_); ++leaf) {
    if (!reached[leaf]) accumulate(leaf, {});
  }
  pass.run(scale_, [&](int leaf, const at::Tensor& gradient) {
    if (tap) tap(leaf, gradient);
    if (leaves_[leaf].done) {
      fail("'{}' got a second gradient, from a backward pass within the backward pass",
           tensors_[leaf].name);
    }
    if (in_last_pass()) arrivals_.push_back(leaf);
    accumulate(leaf, gradient);
  });
  for (const int leaf : pass.reached()) {
    if (!leaves_[leaf].done) accumulate(leaf, {});
  }
  writes_.flush();
  log_.end_pass();
  ++passes_;
}

void Reducer::Implementation::accumulate(int leaf, const at::Tensor& gradient) {
  Leaf& state = leaves_[leaf];
  const Fold& fold = folds_[passes_];
  if (gradient.defined()) {
    add_to(leaf, fold.target(), gradient.layout() == at::kStrided ? gradient : gradient.to_dense(),
           0);
  }
  for (int level = fold.target(); level > fold.depth - fold.merges; --level) {
    if (state.holds[level])
      add_to(leaf, level - 1, memory_.view(leaf, level), 1 + fold.target() - level);
    state.holds[level] = false;
  }
  state.done = true;

  if (!in_last_pass() || state.bucket < 0) return;
  --pending_leaves_[state.bucket];
  // Buckets are launched in the order of their numbers, which is the same on every rank.
  while (requests_.size() < buckets_.size() && pending_leaves_[requests_.size()] == 0) {
    launch(buckets_[requests_.size()]);
  }
}

void Reducer::Implementation::add_to(int leaf, int level, const at::Tensor& term, int round) {
  const at::Tensor& sum = memory_.view(leaf, level);
  const bool adds = leaves_[leaf].holds[level];
  // The term may be there already; see Note [gradients in place].
  if (adds || term.const_data_ptr() != sum.const_data_ptr()) writes_.write(sum, term, adds, round);
  leaves_[leaf].holds[level] = true;
}

void Reducer::Implementation::launch(const Bucket& bucket) {
  writes_.flush();
  const int parts = reduction_.plan.parts_of(comm_.rank());
  for (const int leaf : bucket.leaves) {
    for (int level = 0; level < parts; ++level) {
      // A missing gradient counts as -0.0; see Note [the sum tree].
      if (!leaves_[leaf].holds[level]) memory_.view(leaf, level).fill_(-0.0);
    }
  }
  log_.launched(static_cast<int64_t>(bucket.levels[0].nbytes()));
  reduction_.owned = bucket.owned;
  requests_.push_back(
      comm_.all_reduce({bucket.levels.begin(), bucket.levels.begin() + parts}, reduction_));
}

// This runs in every step, so it sends a bit a leaf, which keeps the all-gather to one round.
std::vector<bool> Reducer::Implementation::agree_on_used() {
  std::string mine((leaves_.size() + 7) / 8, '\0');
  for (size_t leaf = 0; leaf < leaves_.size(); ++leaf) {
    if (leaves_[leaf].holds.any()) mine[leaf / 8] |= static_cast<char>(1 << leaf % 8);
  }
  for (const std::string& theirs : comm_.all_gather(mine)) {
    if (theirs.size() != mine.size())
      fail("the ranks are out of step: they train different weights");
    for (size_t i = 0; i < mine.size(); ++i) mine[i] |= theirs[i];
  }
  std::vector<bool> used(leaves_.size());
  for (size_t leaf = 0; leaf < leaves_.size(); ++leaf) {
    used[leaf] = (mine[leaf / 8] >> leaf % 8 & 1) != 0;
  }
  return used;
}

void Reducer::Implementation::agree_on_order() {
  std::vector<int> order;
  std::vector<bool> listed(leaves_.size());
  const auto list = [&](int leaf) {
    if (leaves_[leaf].ever_used && !listed[leaf]) order.push_back(leaf);
    listed[leaf] = true;
  };
  for (const int leaf : arrivals_) list(leaf);
  for (int leaf = 0; leaf < std::ssize(leaves_); ++leaf) list(leaf);
  next_order_ = comm_.broadcast(order);
}

std::vector<at::Tensor> Reducer::Implementation::finish() {
  if (passes_ != folds_.size()) {
    fail("only {} of this rank's {} micro-batches are done", passes_, folds_.size());
  }
  const std::vector<bool> used = agree_on_used();
  for (const Bucket& bucket : idle_buckets_) {
    if (std::ranges::any_of(bucket.leaves, [&](int leaf) { return used[leaf]; })) launch(bucket);
  }
  bool rearrange = std::exchange(first_step_, false);
  std::vector<at::Tensor> gradients(leaves_.size());
  for (int leaf = 0; leaf < std::ssize(leaves_); ++leaf) {
    if (!used[leaf]) continue;
    gradients[leaf] = memory_.view(leaf, 0);
    if (!std::exchange(leaves_[leaf].ever_used, true)) rearrange = true;
  }
  if (rearrange) agree_on_order();
  for (const auto& request : requests_) request->wait();
  requests_.clear();
  log_.end_step();
  passes_ = 0;
  return gradients;
}

Reducer::Reducer(Communicator& comm, NamedTensors leaves, const ReducerOptions& options)
    : implementation_(std::make_unique<Implementation>(comm, std::move(leaves), options)) {}

Reducer::Reducer(Reducer&&) noexcept = default;
Reducer& Reducer::operator=(Reducer&&) noexcept = default;
Reducer::~Reducer() = default;

void Reducer::backward(const at::Tensor& loss, const Tap& tap) {
  implementation_->backward(loss, tap);
}

void Reducer::probe(const at::Tensor& loss, const Tap& tap) {
  implementation_->probe(loss, tap);
}

std::vector<at::Tensor> Reducer::finish() {
  return implementation_->finish();
}

ReductionCost reduction_cost(int64_t gradient_bytes, int64_t micro_batches, int ranks, bool exact,
                             bool compress) {
  int levels = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    levels = std::max(levels, stack_size(folds_of(micro_batches, rank, ranks, exact)));
  }
  const SumPlan plan = reduction_of(micro_batches, ranks, exact, compress).plan;
  int parts = 0;
  for (int rank = 0; rank < ranks; ++rank) parts = std::max(parts, plan.parts_of(rank));
  // The others' slices of each part go out, and then this rank's slice of the sum to each of them.
  return {.bytes_sent = (parts + 1) * gradient_bytes * (ranks - 1) / ranks / (compress ? 2 : 1),
          .buffer_bytes = levels * gradient_bytes};
}

}  // namespace lockstep
