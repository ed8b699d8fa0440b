#pragma once

#include <cstdint>
#include <vector>

#include "comm/partition.h"

namespace lockstep {

// Note [the sum tree]. Floating-point addition is not associative, so a sum has the same bits
// everywhere only if its brackets are fixed. The sum of terms [a, b) is that of [a, m) plus that of
// [m, b), with m = ceil((a + b) / 2). A rank adds up the largest subtrees that lie within the terms
// that it has, its "parts", and the rest of the tree is finished across the ranks. A missing term
// counts as -0.0, the one value whose addition changes no bit of any other.

/// A fold says how one of a rank's terms is accumulated on a stack of partial sums.
struct Fold {
  int depth = 0;   ///< The partial sums already on the stack; the term goes on top of them.
  int merges = 0;  ///< How often the top is then added to the sum below it, and dropped.

  /// The place that the term is stored in or added to.
  int target() const { return merges > 0 ? depth - 1 : depth; }
};

/// Returns a fold for each term of `range`, out of `count`. They leave the parts on the stack.
std::vector<Fold> tree_folds(int64_t count, Range range);
/// Returns folds that add `count` terms from left to right, which needs only one partial sum.
std::vector<Fold> running_folds(int64_t count);
/// Returns how many partial sums must be stored at once.
int stack_size(const std::vector<Fold>& folds);

/// A plan lists the additions across ranks. Parts are numbered through all ranks, in rank order.
struct SumPlan {
  struct Addition {
    int into;
    int from;
  };
  /// Rank r has the parts from `first_part[r]` up to `first_part[r + 1]`.
  std::vector<int> first_part;
  /// Done in order, these leave the whole sum in part 0.
  std::vector<Addition> additions;

  int parts() const { return first_part.back(); }
  int parts_of(int rank) const { return first_part[rank + 1] - first_part[rank]; }
};

/// Plans the sum of `count >= ranks` terms, split by `partition`. One term a rank is one part.
SumPlan plan_sum(int64_t count, int ranks);

}  // namespace lockstep
