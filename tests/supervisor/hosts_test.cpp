#include "supervisor/hosts.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "core/error.h"

namespace lockstep::supervisor {
namespace {

constexpr const char* kThreeHosts = "a slots=2\nb slots=2\nc slots=2\n";

// Returns a text such as "4 on a c".
std::string placed(const HostPool& pool) {
  const Placement placement = pool.place();
  std::string text = placement.ranks ? std::to_string(*placement.ranks) + " on" : "all on";
  for (const Host& host : placement.hosts) text += ' ' + host.name;
  return text;
}

TEST(Hostfile, KeepsEachHostsOwnLines) {
  const std::vector<Host> hosts =
      parse_hostfile("# ours\n\nme@a.org slots = 4 port=22 # slots=9\r\nb\nc slots=0\nb\n");
  ASSERT_EQ(hosts.size(), 2);
  EXPECT_EQ(hosts[0].slots, 4);
  EXPECT_EQ(hosts[0].lines, "me@a.org slots = 4 port=22 # slots=9\r\n");
  EXPECT_EQ(hosts[1].slots, 2);
  EXPECT_EQ(hosts[1].lines, "b\nb\n");
  EXPECT_THAT(parse_hostfile("a\n^b\n"), ::testing::IsEmpty());
}

TEST(SlurmTasks, AreExpandedToOneCountANode) {
  EXPECT_THAT(parse_tasks_per_node("2(x3),1"), ::testing::ElementsAre(2, 2, 2, 1));
  for (const char* text : {"", "x", "2(x)", "2(x3", "1,,1", "1(x99999999999)"})
    EXPECT_THAT(parse_tasks_per_node(text), ::testing::IsEmpty()) << text;
}

TEST(HostPool, FindsAHostOnlyByANameThatIsItsAlone) {
  HostPool pool(parse_hostfile("me@a.org\nb.x\nb.y\n10.0.0.1\n"), std::nullopt, 0);
  EXPECT_EQ(pool.find("a"), pool.hosts().data());
  for (const char* name : {"b", "10.0.0.2", "c"}) EXPECT_EQ(pool.find(name), nullptr) << name;
  pool.hosts()[3].own_name = "c";
  EXPECT_EQ(pool.find("c"), &pool.hosts()[3]);
}

TEST(HostPool, UsesSparesBeforeItShrinks) {
  HostPool pool(parse_hostfile(kThreeHosts), std::nullopt, 1);
  EXPECT_EQ(placed(pool), "all on a b");
  pool.learn_ranks(4);
  pool.find("b")->state = Host::State::kLost;
  EXPECT_EQ(placed(pool), "4 on a c");
  pool.find("a")->state = Host::State::kFaulty;
  EXPECT_EQ(placed(pool), "2 on c");
  pool.find("c")->state = Host::State::kLost;
  EXPECT_EQ(placed(pool), "0 on");
  EXPECT_THROW(HostPool(parse_hostfile(kThreeHosts), 2, 3), InputError);
}

TEST(HostPool, NeverCrowdsTheHostsThatAreLeft) {
  for (const auto& [ranks, left] : {std::pair(3, 3), {6, 4}, {12, 8}}) {
    HostPool pool(parse_hostfile(kThreeHosts), ranks, 0);
    EXPECT_THAT(pool.place().hosts, ::testing::IsEmpty());
    pool.find("a")->state = Host::State::kLost;
    EXPECT_EQ(placed(pool), std::to_string(left) + " on b c");
  }
}

TEST(HostPool, ForgetsOldFailures) {
  Host host;
  for (const double time : {0, 2000, 4000}) EXPECT_FALSE(HostPool::suspect(host, time));
  EXPECT_TRUE(HostPool::suspect(host, 5000));
}

}  // namespace
}  // namespace lockstep::supervisor
