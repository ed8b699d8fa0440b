#include <gtest/gtest.h>

#include "train/save_interval.h"
#include "train/stragglers.h"

namespace lockstep {
namespace {

std::string slow_rank_among(const std::vector<RankPace>& ranks) {
  const auto slow = find_slow_rank(ranks);
  return slow ? fmt::format("{} {} {:.1f}", slow->rank, slow->cause, slow->slowdown) : "none";
}

TEST(Stragglers, ASlowRankIsNamedWithItsCause) {
  const RankPace usual{"a", 10, 1, 4};
  EXPECT_EQ(slow_rank_among({usual, {"b", 10, 1, 9}, usual}), "1 computing 2.0");
  EXPECT_EQ(slow_rank_among({usual, {"b", 10, 5, 5}}), "1 loading 2.0");
  EXPECT_EQ(slow_rank_among({{"a", 10, 0, 9}, {"b", 10, 0, 10}}), "none");
  // A rank with two micro-batches to the others' one is no straggler.
  EXPECT_EQ(slow_rank_among({{"a", 10, 2, 8, 2}, usual, usual}), "none");
}

TEST(Stragglers, AHostIsSlowIfBothItsLinksAre) {
  EXPECT_EQ(find_slow_host(std::vector{9.0, 1.0, 1.1, 8.0}).value().rank, 0);
  EXPECT_EQ(find_slow_host(std::vector{1.0, 9.0, 8.0}).value().rank, 2);
  EXPECT_FALSE(find_slow_host(std::vector{9.0, 1.0, 1.1, 1.0}));
  EXPECT_FALSE(find_slow_host(std::vector{9.0}));
}

TEST(SaveInterval, FollowsYoungsFormulaOnceFailuresAreSeen) {
  EXPECT_DOUBLE_EQ(best_save_interval(10, 8000, 4), 200);
  EXPECT_DOUBLE_EQ(best_save_interval(30, 60, 0), std::sqrt(60 * 86'400));
  EXPECT_DOUBLE_EQ(best_save_interval(0.01, 60, 0), 600);
  EXPECT_DOUBLE_EQ(best_save_interval(100, 60, 6), 200);
}

}  // namespace
}  // namespace lockstep
