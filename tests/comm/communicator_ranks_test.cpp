#include <ATen/ATen.h>

#include <bit>
#include <ctime>
#include <thread>

#include "comm/device_choice.h"
#include "comm/nccl/api.h"
#include "support/files.h"
#include "support/ranks.h"

namespace lockstep {
namespace {

using testing::world;

std::string bytes_of(int rank, size_t length) {
  std::string bytes(length, '\0');
  for (size_t i = 0; i < length; ++i) bytes[i] = static_cast<char>(i * 7 + rank);
  return bytes;
}

TEST(Communicator, GathersBytesOfAnyLength) {
  for (const size_t length : {0, 1, 502, 503, 504, 300'000}) {
    const auto of = [&](int rank) { return bytes_of(rank, rank == 1 ? 3 : length); };
    const auto all = world().all_gather(of(world().rank()));
    ASSERT_EQ(std::ssize(all), world().size());
    for (int rank = 0; rank < world().size(); ++rank) EXPECT_TRUE(all[rank] == of(rank)) << length;
  }
}

TEST(Communicator, BroadcastsFromRankZero) {
  for (const size_t length : {0, 503, 504, 300'000}) {
    EXPECT_TRUE(world().broadcast(bytes_of(world().rank(), length)) == bytes_of(0, length));
  }
}

TEST(Communicator, DoublesArriveWithAllTheirBits) {
  // These are 0.1, 1.5, both zeros, the smallest denormal, both infinities and NaNs with payloads.
  const std::vector<uint64_t> patterns = {
      0x3fb999999999999a, 0x3ff8000000000000, 0x0000000000000000,
      0x8000000000000000, 0x0000000000000001, 0x7ff0000000000000,
      0xfff0000000000000, 0x7ff8000000000123, 0xfff8000000000000};
  for (size_t first = 0; first < patterns.size(); ++first) {
    const auto of = [&](int rank) { return patterns[(first + rank) % patterns.size()]; };
    const auto mine = std::bit_cast<double>(of(world().rank()));
    EXPECT_EQ(std::bit_cast<uint64_t>(world().broadcast(mine)), of(0));
    const std::vector<double> all = world().all_gather(mine);
    ASSERT_EQ(std::ssize(all), world().size());
    for (int rank = 0; rank < world().size(); ++rank) {
      EXPECT_EQ(std::bit_cast<uint64_t>(all[rank]), of(rank));
    }
  }
}

TEST(Communicator, IntegersAndArraysArriveWhole) {
  const int rank = world().rank();
  EXPECT_EQ(world().all_gather(UINT64_MAX - rank).back(), UINT64_MAX - (world().size() - 1));
  EXPECT_EQ(world().broadcast(INT64_MIN + rank), INT64_MIN);
  EXPECT_EQ(world().broadcast(std::vector<int>(rank, 7)), std::vector<int>());

  nccl::UniqueId id{};
  const std::string bytes = bytes_of(0, id.bytes.size());
  if (rank == 0) bytes.copy(id.bytes.data(), bytes.size());
  EXPECT_THAT(world().broadcast(id.bytes), ::testing::ElementsAreArray(bytes));
}

TEST(Communicator, StructsMayHoldStringsThatAreNotUtf8) {
  const auto of = [](int rank) {
    return VisibleGpus{"caf\xe9", -rank, {bytes_of(rank, 1000), ""}, std::string("\xff\0\xc0", 3)};
  };
  const auto expect_from = [&](int rank, const VisibleGpus& got) {
    EXPECT_EQ(got.host, of(rank).host);
    EXPECT_EQ(got.local_rank, -rank);
    EXPECT_EQ(got.ids, of(rank).ids);
    EXPECT_EQ(got.why_none, of(rank).why_none);
  };
  expect_from(0, world().broadcast(of(world().rank())));
  const std::vector<VisibleGpus> all = world().all_gather(of(world().rank()));
  ASSERT_EQ(std::ssize(all), world().size());
  for (int rank = 0; rank < world().size(); ++rank) expect_from(rank, all[rank]);
}

TEST(Communicator, AllReducesOverlapEachOtherAndControl) {
  const int size = world().size();
  std::vector<std::pair<at::Tensor, at::Tensor>> cases;
  std::vector<std::unique_ptr<Request>> requests;
  for (const auto type : {at::kFloat, at::kDouble}) {
    for (const int64_t count : {0, 1, 17, 1000, 900'001}) {
      const at::Tensor base = at::arange(count, type);
      cases.emplace_back(base * (world().rank() + 1), base * (size * (size + 1) / 2) / 4);
      requests.push_back(
          world().all_reduce({cases.back().first}, {.plan = plan_sum(size, size), .divisor = 4}));
    }
    world().barrier();
  }
  for (size_t i = cases.size(); i-- > 0;) {
    requests[i]->wait();
    EXPECT_TRUE(at::equal(cases[i].first, cases[i].second)) << i;
  }
}

TEST(Communicator, AnAbandonedAllReduceDoesNotDisturbTheNext) {
  const Reduction sum{.plan = plan_sum(world().size(), world().size())};
  world().all_reduce({at::ones(1 << 20)}, sum);
  const at::Tensor ones = at::ones(1 << 20);
  world().all_reduce({ones}, sum)->wait();
  EXPECT_TRUE(ones.eq(world().size()).all().item<bool>());
}

TEST(Communicator, ALongWaitIsCountedAndLeavesTheCoreFree) {
  world().barrier();
  const double waited = world().seconds_waiting();
  const std::clock_t used = std::clock();
  if (world().rank() == 0) std::this_thread::sleep_for(std::chrono::seconds(1));
  world().barrier();
  if (world().rank() == 0) return;
  EXPECT_GT(world().seconds_waiting() - waited, 0.3);
  EXPECT_LT(static_cast<double>(std::clock() - used) / CLOCKS_PER_SEC, 0.3);
}

}  // namespace
}  // namespace lockstep
