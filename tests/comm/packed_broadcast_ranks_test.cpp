#include "comm/packed_broadcast.h"

#include <ATen/ATen.h>

#include <array>
#include <cstring>
#include <random>

#include "support/files.h"
#include "support/ranks.h"

namespace lockstep {
namespace {

using testing::world;

bool same_bytes(const at::Tensor& a, const at::Tensor& b) {
  return a.nbytes() == b.nbytes() &&
         (a.nbytes() == 0 || std::memcmp(a.const_data_ptr(), b.const_data_ptr(), a.nbytes()) == 0);
}

// Tensors of many types and sizes, views among them. Only its owner starts with a tensor's truth.
struct Holdings {
  Holdings(unsigned seed, int count, int64_t largest) {
    constexpr std::array kTypes = {at::kFloat, at::kByte, at::kDouble, at::kBFloat16, at::kLong};
    std::mt19937 random(seed);
    at::manual_seed(seed);
    for (int i = 0; i < count; ++i) {
      const auto size = static_cast<int64_t>(random() % (random() % 16 == 0 ? largest : 40));
      const at::ScalarType type = kTypes[random() % kTypes.size()];
      owners.push_back(static_cast<int>(random() % (seed % 4 == 3 ? 1 : world().size())));
      truths.push_back(size == 1 ? at::full({}, 7, type) : at::randint(1, 200, {size}, type));
      tensors.push_back(at::zeros({size + 3}, type).narrow(0, 3, size).view(truths[i].sizes()));
      if (owners[i] == world().rank()) tensors[i].copy_(truths[i]);
    }
  }
  bool all_true() const { return std::ranges::equal(tensors, truths, same_bytes); }

  std::vector<at::Tensor> tensors;
  std::vector<at::Tensor> truths;
  std::vector<int> owners;
};

TEST(BroadcastFromOwners, EveryRankGetsTheOwnersBits) {
  for (unsigned seed = 0; seed < 8; ++seed) {
    const Holdings held(seed, seed == 1 ? 1500 : 10 * static_cast<int>(seed),
                        seed == 1 ? 50 : 100'000);
    world().broadcast_from_owners(held.tensors, held.owners);
    EXPECT_TRUE(held.all_true()) << "seed " << seed;
  }
}

TEST(BroadcastFromOwners, AWeightStaysALeafAndShowsThatItChanged) {
  const int owner = world().size() - 1;
  const at::Tensor weight = at::full({2, 3}, world().rank(), at::kFloat).requires_grad_();
  const int64_t version = weight._version();
  world().broadcast_from_owners({weight}, {owner});
  EXPECT_TRUE(weight.is_leaf() && weight.eq(owner).all().item<bool>());
  EXPECT_EQ(weight._version() > version, world().rank() != owner);
}

TEST(BroadcastFromOwners, SmallTensorsArePackedTogetherAndLargeOnesInBoundedRounds) {
  const Packing packing{.round_bytes = 4096, .alone_bytes = 1024};
  for (unsigned seed = 0; seed < 4; ++seed) {
    const Holdings held(seed, 100, 2000);
    std::vector<Owned> tensors;
    for (size_t i = 0; i < held.tensors.size(); ++i)
      tensors.push_back({held.tensors[i], held.owners[i]});
    packed_broadcast(tensors, world().rank(), packing, [&](const std::vector<Owned>& messages) {
      std::vector<int64_t> bytes(world().size());
      std::vector<int64_t> small(world().size());
      for (const auto& [message, owner] : messages) {
        world().broadcast_from_owners({message}, {owner});
        bytes[owner] += message.numel();
        small[owner] += message.numel() < packing.alone_bytes ? 1 : 0;
      }
      EXPECT_LE(std::ranges::max(bytes), packing.round_bytes);
      EXPECT_LE(std::ranges::max(small), 1);
    });
    EXPECT_TRUE(held.all_true()) << "seed " << seed;
  }
}

TEST(GatherToRoot, OnlyRankZeroReceives) {
  for (unsigned seed = 0; seed < 6; ++seed) {
    Holdings held(seed, 15 * static_cast<int>(seed), 100'000);
    for (size_t i = 0; i < held.tensors.size() && world().rank() > 0; ++i) {
      if (held.owners[i] == world().rank()) continue;
      held.truths[i].zero_();
      if (seed % 2 == 0) held.tensors[i] = at::Tensor();
    }
    world().gather_to_root(held.tensors, held.owners);
    for (size_t i = 0; i < held.tensors.size(); ++i) {
      EXPECT_TRUE(!held.tensors[i].defined() || same_bytes(held.tensors[i], held.truths[i]))
          << seed;
    }
  }
}

// One tensor of several rounds, listed again and again so that the test needs little memory.
TEST(GatherToRoot, CarriesMoreThanTwoGibibytes) {
  if (world().size() != 2) return;
  const at::Tensor truth = at::arange(9 << 20, at::kLong);
  std::vector<at::Tensor> tensors(30, world().rank() == 0 ? at::zeros_like(truth) : truth);
  if (world().rank() == 0) tensors.back() = at::zeros_like(truth);
  world().gather_to_root(tensors, std::vector<int>(tensors.size(), 1));
  EXPECT_TRUE(same_bytes(tensors.front(), truth) && same_bytes(tensors.back(), truth));
}

TEST(BroadcastFromOwners, RefusesMisuse) {
  EXPECT_THROW(world().broadcast_from_owners({at::ones(2)}, {}), Error);
  EXPECT_THROW(world().broadcast_from_owners({at::ones(2)}, {world().size()}), Error);
  EXPECT_THROW(world().broadcast_from_owners({at::Tensor()}, {0}), Error);
  EXPECT_THROW(world().broadcast_from_owners({at::ones({2, 2}).t()}, {0}), Error);
  if (world().size() == 1) return;
  // The owner has nothing to send, where rank 0 expects something.
  const std::vector<at::Tensor> unlike = {at::ones(world().rank() == 0 ? 2 : 0)};
  if (world().rank() == 0) {
    EXPECT_THROW(world().gather_to_root(unlike, {1}), Error);
  } else {
    world().gather_to_root(unlike, {1});
  }
}

}  // namespace
}  // namespace lockstep
