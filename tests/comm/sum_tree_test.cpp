#include "comm/sum_tree.h"

#include <rapidcheck.h>

#include <bit>

#include "comm/reducer.h"
#include "support/files.h"

namespace lockstep {
namespace {

// Sums of text show their brackets.
std::string bracketed(Range node) {
  if (node.size() == 1) return std::to_string(node.begin);
  const auto middle = static_cast<int64_t>(std::ceil((node.begin + node.end) / 2.0));
  return "(" + bracketed({node.begin, middle}) + "+" + bracketed({middle, node.end}) + ")";
}

std::vector<std::string> parts_on_rank(int64_t count, Range mine) {
  std::vector<std::string> stack;
  int64_t term = mine.begin;
  for (const Fold& fold : tree_folds(count, mine)) {
    EXPECT_EQ(fold.depth, std::ssize(stack));
    stack.push_back(std::to_string(term++));
    for (int merge = 0; merge < fold.merges; ++merge) {
      stack.end()[-2] = "(" + stack.end()[-2] + "+" + stack.back() + ")";
      stack.pop_back();
    }
  }
  return stack;
}

TEST(Partition, CoversEverythingInOrderAndEvenly) {
  EXPECT_TRUE(rc::check([] {
    const auto count = *rc::gen::inRange<int64_t>(0, 300);
    const int size = *rc::gen::inRange(1, 70);
    int64_t next = 0;
    for (int rank = 0; rank < size; ++rank) {
      const Range range = partition(count, rank, size);
      RC_ASSERT(range.begin == next);
      RC_ASSERT(range.size() == count / size || range.size() == (count + size - 1) / size);
      RC_ASSERT(range.size() <= partition(count, 0, size).size());
      next = range.end;
    }
    RC_ASSERT(next == count);
  }));
}

TEST(SumTree, HasFixedBrackets) {
  EXPECT_THAT(parts_on_rank(7, {0, 7}), ::testing::ElementsAre("(((0+1)+(2+3))+((4+5)+6))"));
  EXPECT_THAT(parts_on_rank(7, {1, 6}), ::testing::ElementsAre("1", "(2+3)", "(4+5)"));
}

TEST(SumTree, EveryNumberOfRanksRebuildsTheWholeTree) {
  for (int count = 1; count <= 40; ++count) {
    for (int ranks = 1; ranks <= count; ++ranks) {
      const SumPlan plan = plan_sum(count, ranks);
      std::vector<std::string> parts;
      for (int rank = 0; rank < ranks; ++rank) {
        const auto mine = parts_on_rank(count, partition(count, rank, ranks));
        ASSERT_EQ(std::ssize(mine), plan.parts_of(rank));
        parts.insert(parts.end(), mine.begin(), mine.end());
      }
      for (const auto [into, from] : plan.additions) {
        parts[into] = "(" + parts[into] + "+" + parts[from] + ")";
      }
      ASSERT_EQ(parts[0], bracketed({0, count})) << ranks << " ranks";
    }
  }
}

TEST(ReductionCost, OrdinaryModeIsOneCopyAndAnAllReduce) {
  EXPECT_EQ(reduction_cost(1200, 12, 1, false).bytes_sent, 0);
  EXPECT_EQ(reduction_cost(1200, 12, 3, false).bytes_sent, 1600);
  EXPECT_EQ(reduction_cost(1200, 12, 3, false, true).bytes_sent, 800);
  EXPECT_EQ(reduction_cost(1200, 12, 3, false).buffer_bytes, 1200);
  EXPECT_EQ(reduction_cost(1200, 4, 2, true).buffer_bytes, 1200);
  EXPECT_INPUT_ERROR(reduction_cost(1200, 2, 3, false), "3 ranks need at least as many");
}

TEST(ReductionCost, ExactModeGrowsWithTheLogarithm) {
  constexpr int64_t kBytes = 1 << 20;
  for (unsigned count = 1; count <= 70; ++count) {
    for (unsigned ranks = 1; ranks <= count; ++ranks) {
      const ReductionCost exact = reduction_cost(kBytes, count, ranks, true);
      const ReductionCost ordinary = reduction_cost(kBytes, count, ranks, false);
      const int64_t levels = std::bit_width(count);
      if (std::has_single_bit(ranks)) {
        EXPECT_EQ(exact.bytes_sent, ordinary.bytes_sent);
      }
      EXPECT_LE(exact.bytes_sent, levels * ordinary.bytes_sent);
      EXPECT_LE(exact.buffer_bytes, 2 * levels * kBytes);
    }
  }
}

}  // namespace
}  // namespace lockstep
