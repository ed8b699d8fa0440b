#include "comm/device_sum.h"

#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include <bit>
#include <random>

#include "support/files.h"
#include "support/ranks.h"

namespace lockstep {
namespace {

using testing::world;

// Stands in for NCCL, and counts the bytes that a ring would send from all ranks together.
class CollectivesThroughControl : public DeviceCollectives {
 public:
  int64_t bytes_sent = 0;
  int64_t most_received = 0;

 private:
  static std::string bytes_in(const at::Tensor& tensor) {
    return {static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()};
  }
  static void fill(const at::Tensor& tensor, const std::string& bytes) {
    EXPECT_EQ(bytes.size(), tensor.nbytes());
    bytes.copy(static_cast<char*>(tensor.data_ptr()), tensor.nbytes());
  }
  at::Tensor sum_of(const at::Tensor& tensor, int64_t trips) {
    bytes_sent += trips * (world().size() - 1) * static_cast<int64_t>(tensor.nbytes());
    const at::Tensor all = at::empty({world().size(), tensor.numel()}, tensor.options());
    fill(all, fmt::format("{}", fmt::join(world().all_gather(bytes_in(tensor)), "")));
    return all.sum(0);
  }

  void all_reduce(const at::Tensor& tensor) override { tensor.copy_(sum_of(tensor, 2)); }
  void reduce_to_owners(const std::vector<Owned>& tensors) override {
    for (const auto& [tensor, owner] : tensors) {
      const at::Tensor sum = sum_of(tensor, 1);
      if (owner == world().rank()) tensor.copy_(sum);
    }
  }
  void all_to_all(std::vector<at::Tensor> received, std::vector<at::Tensor> sent) override {
    for (int owner = 0; owner < world().size(); ++owner) {
      const auto all = world().all_gather(bytes_in(sent[owner]));
      for (int peer = 0; peer < world().size() && owner == world().rank(); ++peer) {
        fill(received[peer], all[peer]);
        most_received = std::max(most_received, received[peer].numel());
      }
    }
  }
  void all_gather(at::Tensor all, at::Tensor mine) override {
    fill(all, fmt::format("{}", fmt::join(world().all_gather(bytes_in(mine)), "")));
  }
};

// Returns shard lengths, some of them zero, that are the same on every rank.
std::vector<int64_t> random_shards(int64_t count, std::mt19937& random) {
  std::vector<int64_t> runs(world().size());
  for (int64_t left = count; left > 0;) {
    const int64_t length = 1 + static_cast<int64_t>(random() % left);
    runs[random() % runs.size()] += length;
    left -= length;
  }
  return runs;
}

at::Tensor own_shard(const at::Tensor& flat, const Reduction& reduction) {
  return reduction.owned.empty() ? flat : flat.split_with_sizes(reduction.owned)[world().rank()];
}

TEST(DeviceSum, AnOrderedSumHasTheBitsOfMpisInBoundedMemory) {
  at::manual_seed(world().rank());
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (const int64_t terms : {5, 7, 12}) {
    for (const int64_t count : {1, 60, 1001}) {
      for (const bool scatter : {false, true}) {
        Reduction mean{.plan = plan_sum(terms, world().size()), .divisor = terms};
        const at::Tensor parts = at::randn({mean.plan.parts_of(world().rank()), count});
        const at::Tensor copies = parts.clone();
        world().all_reduce(parts.unbind(), mean)->wait();
        if (scatter) mean.owned = random_shards(count, random);
        CollectivesThroughControl collectives;
        sum_on_device(copies.unbind(), mean, world().rank(), collectives, /*inbox_bytes=*/1);
        EXPECT_TRUE(at::equal(own_shard(parts[0], mean), own_shard(copies[0], mean)))
            << terms << " terms of " << count;
        EXPECT_LE(collectives.most_received, count / world().size() + 1);
      }
    }
  }
}

TEST(DeviceSum, CompressionAndOwnersEachHalveTheTraffic) {
  const int size = world().size();
  std::mt19937 random(2);                              // NOLINT(bugprone-random-generator-seed)
  const at::Tensor base = at::arange(16, at::kFloat);  // Every sum is a bfloat16.
  for (const bool compress : {false, true}) {
    for (const bool scatter : {false, true}) {
      Reduction mean{
          .plan = plan_sum(size, size), .divisor = 2, .ordered = false, .compress = compress};
      if (scatter) mean.owned = random_shards(16, random);
      const at::Tensor part = base * (world().rank() + 1);
      CollectivesThroughControl collectives;
      sum_on_device({part}, mean, world().rank(), collectives);
      EXPECT_TRUE(
          at::equal(own_shard(part, mean), own_shard(base * (size * (size + 1) / 4.0), mean)));
      EXPECT_EQ(collectives.bytes_sent, 128 * (size - 1) / (compress ? 2 : 1) / (scatter ? 2 : 1));
    }
  }
}

TEST(CompressedSum, AddsInFloat32AndRoundsAsLibTorchDoes) {
  const int size = world().size();
  std::mt19937 random(3);  // NOLINT(bugprone-random-generator-seed)
  const auto rounded = [](const at::Tensor& x) { return x.to(at::kBFloat16).to(at::kFloat); };
  for (const int64_t count : {1, 33, 5000, 700'001}) {
    at::manual_seed(count);
    const at::Tensor all = at::randn({size, count}) * (at::randn({size, count}) * 3).exp();
    at::Tensor sum = rounded(all[0]);
    for (int rank = 1; rank < size; ++rank) sum += rounded(all[rank]);
    for (const bool scatter : {false, true}) {
      Reduction mean{
          .plan = plan_sum(size, size), .divisor = 3, .ordered = false, .compress = true};
      if (scatter) mean.owned = random_shards(count, random);
      const at::Tensor part = all[world().rank()].clone();
      world().all_reduce({part}, mean)->wait();
      EXPECT_TRUE(at::equal(own_shard(part, mean), own_shard(rounded(sum / 3), mean))) << count;
    }
  }
}

TEST(CompressedSum, KeepsWhatIsNotFinite) {
  const int size = world().size();
  const Reduction sum{.plan = plan_sum(size, size), .ordered = false, .compress = true};
  // The last two NaNs would round to an infinity and to zero.
  const at::Tensor special =
      at::tensor({INFINITY, -INFINITY, NAN, std::bit_cast<float>(0x7f800001U),
                  std::bit_cast<float>(0xffffffffU)});
  for (const bool through_mpi : {false, true}) {
    const at::Tensor part = world().rank() == size - 1 ? special.clone() : at::ones({5});
    CollectivesThroughControl collectives;
    if (through_mpi) {
      world().all_reduce({part}, sum)->wait();
    } else {
      sum_on_device({part}, sum, world().rank(), collectives);
    }
    EXPECT_TRUE(at::allclose(part, special, 0, 0, /*equal_nan=*/true)) << part;
  }
}

TEST(CompressedSum, RefusesWhatItCannotDo) {
  const SumPlan plan = plan_sum(world().size(), world().size());
  EXPECT_THROW(world().all_reduce({at::ones(4)}, {.plan = plan, .compress = true}), Error);
  EXPECT_THROW(world().all_reduce({at::ones(4)}, {.plan = plan, .owned = {3}}), Error);
}

}  // namespace
}  // namespace lockstep
