#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include <ctime>
#include <thread>

#include "comm/sliced_sum.h"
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

// Stands in for NCCL.
class MoverThroughControl : public TensorMover {
  static std::string bytes_in(const at::Tensor& tensor) {
    return {static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()};
  }
  static void fill(const at::Tensor& tensor, const std::string& bytes) {
    EXPECT_EQ(bytes.size(), tensor.nbytes());
    bytes.copy(static_cast<char*>(tensor.data_ptr()), tensor.nbytes());
  }

  void all_to_all(at::Tensor received, std::vector<int64_t> received_sizes, at::Tensor sent,
                  std::vector<int64_t> sent_sizes) override {
    const auto from = received.split_with_sizes(received_sizes);
    const auto to = sent.split_with_sizes(sent_sizes);
    for (int owner = 0; owner < world().size(); ++owner) {
      const auto all = world().all_gather(bytes_in(to[owner]));
      if (owner != world().rank()) continue;
      for (int peer = 0; peer < world().size(); ++peer) fill(from[peer], all[peer]);
    }
  }
  void all_gather(at::Tensor all, at::Tensor mine) override {
    fill(all, fmt::format("{}", fmt::join(world().all_gather(bytes_in(mine)), "")));
  }
};

TEST(Communicator, TheOrderedSumOfGpusHasTheBitsOfMpis) {
  at::manual_seed(world().rank());
  MoverThroughControl mover;
  for (const int64_t terms : {5, 7, 12}) {
    const Reduction mean{.plan = plan_sum(terms, world().size()), .divisor = terms};
    for (const int64_t count : {1, 60, 1001}) {
      const at::Tensor parts = at::randn({mean.plan.parts_of(world().rank()), count});
      const at::Tensor copies = parts.clone();
      world().all_reduce(parts.unbind(), mean)->wait();
      sum_in_slices(copies.unbind(), mean, world().rank(), mover);
      EXPECT_TRUE(at::equal(parts[0], copies[0])) << terms << " terms of " << count;
    }
  }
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
