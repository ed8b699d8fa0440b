#include "comm/sum_tree.h"

#include <algorithm>

namespace lockstep {
namespace {

int64_t middle_of(Range node) {
  return (node.begin + node.end + 1) / 2;
}

bool covers(Range outer, Range inner) {
  return outer.begin <= inner.begin && inner.end <= outer.end;
}

void collect_folds(Range node, Range range, int& depth, std::vector<Fold>& folds) {
  if (node.end <= range.begin || range.end <= node.begin) return;
  if (node.size() == 1) {
    folds.push_back({.depth = depth++});
    return;
  }
  collect_folds({node.begin, middle_of(node)}, range, depth, folds);
  collect_folds({middle_of(node), node.end}, range, depth, folds);
  if (covers(range, node)) {
    ++folds.back().merges;
    --depth;
  }
}

// Returns the part that holds the node's sum. `plan.first_part` ends with the parts found so far.
int collect_parts(Range node, const std::vector<Range>& ranges, SumPlan& plan) {
  if (node.begin == ranges[plan.first_part.size() - 2].end) plan.first_part.push_back(plan.parts());
  if (covers(ranges[plan.first_part.size() - 2], node)) return plan.first_part.back()++;
  const int left = collect_parts({node.begin, middle_of(node)}, ranges, plan);
  const int right = collect_parts({middle_of(node), node.end}, ranges, plan);
  plan.additions.push_back({left, right});
  return left;
}

}  // namespace

std::vector<Fold> tree_folds(int64_t count, Range range) {
  std::vector<Fold> folds;
  int depth = 0;
  if (!range.empty()) collect_folds({0, count}, range, depth, folds);
  return folds;
}

std::vector<Fold> running_folds(int64_t count) {
  std::vector<Fold> folds(count, {.depth = 1, .merges = 1});
  if (count > 0) folds[0] = {};
  return folds;
}

int stack_size(const std::vector<Fold>& folds) {
  int size = 0;
  for (const Fold& fold : folds) size = std::max(size, fold.target() + 1);
  return size;
}

SumPlan plan_sum(int64_t count, int ranks) {
  std::vector<Range> ranges;
  for (int rank = 0; rank < ranks; ++rank) ranges.push_back(partition(count, rank, ranks));
  SumPlan plan{.first_part = {0, 0}};
  collect_parts({0, count}, ranges, plan);
  return plan;
}

}  // namespace lockstep
