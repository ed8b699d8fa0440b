#include "comm/device_choice.h"

#include "support/files.h"

namespace lockstep {
namespace {

using ::testing::ElementsAre;

TEST(DeviceChoice, TakesTheGpuOfTheLocalRank) {
  EXPECT_THAT(choose_gpus("auto", {{"a", 0, {"A0", "A1"}},
                                   {"a", 1, {"A0", "A1"}},
                                   {"b", 0, {"B0", "B1"}},
                                   {"b", 1, {"B0", "B1"}}}),
              ElementsAre(0, 1, 0, 1));
}

TEST(DeviceChoice, AcceptsOneVisibleGpuARank) {
  EXPECT_THAT(choose_gpus("cuda", {{"a", 0, {"A0"}}, {"a", 1, {"A1"}}}), ElementsAre(0, 0));
}

TEST(DeviceChoice, RefusesTwoRanksOnOneGpu) {
  const std::vector<std::string> two = {"A0", "A1"};
  EXPECT_INPUT_ERROR(choose_gpus("auto", {{"a", 0, two}, {"a", 1, two}, {"a", 2, two}}),
                     "ranks 0 and 2 on a would share the GPU A0");
  EXPECT_INPUT_ERROR(choose_gpus("cuda", {{"a", 0, {"A0"}}, {"a", 1, {"A0"}}}), "ranks 0 and 1");
}

TEST(DeviceChoice, UsesTheCpuOnlyIfAskedOrIfNoRankHasAGpu) {
  const GpuSight blind{"b", 0, {}, "no driver"};
  EXPECT_TRUE(choose_gpus("auto", {blind}).empty());
  EXPECT_TRUE(choose_gpus("cpu", {{"a", 0, {"A0"}}}).empty());
  EXPECT_INPUT_ERROR(choose_gpus("cuda", {blind}), "rank 0 on b has no GPU: no driver");
  EXPECT_INPUT_ERROR(choose_gpus("auto", {{"a", 0, {"A0"}}, blind}), "rank 1 on b has no GPU");
  EXPECT_INPUT_ERROR(choose_gpus("cdua", {blind}), "unknown device 'cdua'");
}

TEST(DeviceChoice, SightsSurviveTheWire) {
  const GpuSight sight = GpuSight::decode(GpuSight{"a", 11, {"A0", "A1"}, ""}.encode());
  EXPECT_EQ(sight.host, "a");
  EXPECT_EQ(sight.local_rank, 11);
  EXPECT_THAT(sight.ids, ElementsAre("A0", "A1"));
  EXPECT_EQ(GpuSight::decode(GpuSight{"a", 0, {}, "why"}.encode()).why_none, "why");
}

}  // namespace
}  // namespace lockstep
