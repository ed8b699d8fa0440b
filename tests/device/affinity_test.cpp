#include "device/affinity.h"

#include <gmock/gmock.h>

#include <fstream>

#include "support/files.h"

namespace lockstep {
namespace {

using ::testing::ElementsAre;

cpu_set_t cores_from(int first, int last) {
  cpu_set_t cores{};
  for (int core = first; core <= last; ++core) CPU_SET(core, &cores);
  return cores;
}

std::vector<int> listed(const cpu_set_t& cores) {
  std::vector<int> list;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &cores)) list.push_back(core);
  }
  return list;
}

TEST(Affinity, ReadsTheCoresNearADevice) {
  const testing::TemporaryFolder devices;
  std::filesystem::create_directory(devices.path() / "0000:3b:00.0");
  std::ofstream(devices.path() / "0000:3b:00.0" / "local_cpulist") << "0-2,7,32-33\n";
  EXPECT_THAT(listed(cores_near("0000:3b:00.0", devices.path())), ElementsAre(0, 1, 2, 7, 32, 33));
  EXPECT_THAT(listed(cores_near("0000:3c:00.0", devices.path())), ElementsAre());
}

TEST(Affinity, KeepsEachRankOnTheSocketOfItsGpu) {
  const RankCores left{cores_from(0, 7), cores_from(0, 3)};
  const RankCores right{cores_from(0, 7), cores_from(4, 7)};
  EXPECT_THAT(listed(choose_cores({left, left, right, right}, 1)), ElementsAre(0, 1, 2, 3));
  EXPECT_THAT(listed(choose_cores({left, left, right, right}, 2)), ElementsAre(4, 5, 6, 7));
}

TEST(Affinity, NeverLeavesTheAllowedCores) {
  EXPECT_THAT(listed(choose_cores({{cores_from(2, 5), cores_from(4, 15)}}, 0)), ElementsAre(4, 5));
}

TEST(Affinity, KeepsAllCoresRatherThanStarveTheLoader) {
  const cpu_set_t allowed = cores_from(0, 4);
  for (const cpu_set_t& near_gpu : {cores_from(4, 7), cores_from(8, 15), cpu_set_t{}}) {
    EXPECT_EQ(listed(choose_cores({{allowed, near_gpu}}, 0)), listed(allowed));
  }
}

}  // namespace
}  // namespace lockstep
