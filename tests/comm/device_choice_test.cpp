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
  const VisibleGpus without_gpu{"b", 0, {}, "no driver"};
  EXPECT_TRUE(choose_gpus("auto", {without_gpu}).empty());
  EXPECT_TRUE(choose_gpus("cpu", {{"a", 0, {"A0"}}}).empty());
  EXPECT_INPUT_ERROR(choose_gpus("cuda", {without_gpu}), "rank 0 on b has no GPU: no driver");
  EXPECT_INPUT_ERROR(choose_gpus("auto", {{"a", 0, {"A0"}}, without_gpu}),
                     "rank 1 on b has no GPU");
  EXPECT_INPUT_ERROR(choose_gpus("cdua", {without_gpu}), "unknown device 'cdua'");
}

}  // namespace
}  // namespace lockstep
