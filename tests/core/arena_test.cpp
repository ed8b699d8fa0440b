#include "core/tensor/arena.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <random>
#include <span>
#include <thread>
#include <vector>

namespace lockstep {
namespace {

constexpr size_t kMiB = 1 << 20;

// Allocates and frees at random, and checks that no other block has been written over any of them.
void churn(Arena& arena, unsigned seed) {
  std::mt19937 random(seed);
  std::vector<std::span<unsigned char>> blocks;
  for (int round = 0; round < 2000 || !blocks.empty(); ++round) {
    if (round < 2000 && blocks.size() < 1 + random() % 40) {
      const size_t bytes = 1 + random() % 20'000;
      auto* const data = static_cast<unsigned char*>(arena.allocate(bytes));
      ASSERT_TRUE(arena.owns(data));
      ASSERT_EQ(reinterpret_cast<uintptr_t>(data) % Arena::kAlignment, 0U);
      std::memset(data, static_cast<unsigned char>(bytes), bytes);
      blocks.emplace_back(data, bytes);
      continue;
    }
    std::swap(blocks[random() % blocks.size()], blocks.back());
    const std::span block = blocks.back();
    ASSERT_EQ(std::ranges::count(block, static_cast<unsigned char>(block.size())),
              std::ssize(block));
    arena.free(block.data());
    blocks.pop_back();
  }
}

TEST(Arena, KeepsBlocksApartOnSeveralThreadsAndIsOneHoleAfterwards) {
  for (const bool keeps_pages : {true, false}) {
    Arena arena(8 * kMiB);
    arena.keep_pages(keeps_pages);
    {
      std::vector<std::jthread> threads;
      for (const unsigned seed : {1U, 2U, 3U}) threads.emplace_back(churn, std::ref(arena), seed);
    }
    EXPECT_NE(arena.allocate(8 * kMiB - Arena::kAlignment), nullptr);
  }
}

TEST(Arena, PutsABlockIntoTheSmallestHoleThatFits) {
  Arena arena(64 * kMiB);
  std::vector<void*> holes;
  for (const size_t size : {3, 1, 2}) {
    holes.push_back(arena.allocate(size * kMiB));
    ASSERT_NE(arena.allocate(1), nullptr);
  }
  for (void* const hole : holes) arena.free(hole);
  EXPECT_EQ(arena.allocate(kMiB + 1), holes[2]);
  EXPECT_EQ(arena.allocate(kMiB), holes[1]);
  EXPECT_EQ(arena.allocate(3 * kMiB), holes[0]);
}

TEST(Arena, DoesNotGrowByAnActivationForEachOutputThatIsKept) {
  Arena arena(24 * kMiB);
  for (int micro_batch = 0; micro_batch < 40; ++micro_batch) {
    void* const activation = arena.allocate(10 * kMiB);
    ASSERT_NE(activation, nullptr) << micro_batch;
    ASSERT_NE(arena.allocate(100'000), nullptr) << micro_batch;
    arena.free(activation);
  }
}

TEST(Arena, RefusesWhatDoesNotFitAndGoesOn) {
  Arena arena(kMiB);
  EXPECT_EQ(arena.allocate(kMiB), nullptr);
  EXPECT_EQ(arena.allocate(SIZE_MAX), nullptr);
  EXPECT_NE(arena.allocate(kMiB / 2), nullptr);
  EXPECT_FALSE(arena.owns(&arena));
  EXPECT_FALSE(arena.owns(nullptr));

  Arena without_addresses(SIZE_MAX / 2);
  EXPECT_EQ(without_addresses.allocate(1), nullptr);
  EXPECT_FALSE(without_addresses.owns(nullptr));
}

TEST(Arena, KeepsThePagesOfHolesUntilItIsToldNotTo) {
  Arena arena(64 * kMiB);
  const auto written = [&] {
    return static_cast<char*>(std::memset(arena.allocate(8 * kMiB), 1, 8 * kMiB));
  };
  char* const first = written();
  char* const second = written();
  arena.free(first);
  EXPECT_EQ(first[4 * kMiB], 1);
  arena.keep_pages(false);
  EXPECT_EQ(first[4 * kMiB], 0);  // A page that was given back comes again as zeros.
  EXPECT_EQ(std::count(second, second + 8 * kMiB, 1), 8 << 20);
  arena.free(second);
  EXPECT_EQ(second[4 * kMiB], 0);
}

}  // namespace
}  // namespace lockstep
