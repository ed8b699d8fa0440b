#include "core/tensor/cpu_memory.h"

#include <ATen/ATen.h>
#include <c10/core/CPUAllocator.h>
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <stop_token>
#include <thread>

namespace lockstep {
namespace {

constexpr int64_t kLarge = 1 << 20;

class CpuMemory : public ::testing::Test {
 protected:
  void SetUp() override { keep_cpu_pages(/*of_any_size=*/true); }
  void TearDown() override { release_cpu_pages(); }
};

TEST_F(CpuMemory, ALargeTensorTakesThePlaceOfTheLastWhateverSmallOnesAreKept) {
  if constexpr (C10_ASAN_ENABLED != 0) GTEST_SKIP() << "AddressSanitizer does without the arena";
  std::vector<at::Tensor> outputs;
  const void* const place = at::empty({kLarge}).data_ptr();
  for (int64_t size = 1; size < 2000; size += 7) {
    const at::Tensor activation = at::empty({kLarge});
    ASSERT_EQ(activation.data_ptr(), place) << size;
    outputs.push_back(at::empty({size}));
  }
}

TEST_F(CpuMemory, TensorsAndRawBuffersOutliveEitherSetting) {
  const at::Tensor tensor = at::ones({kLarge});
  void* const from_within = c10::GetCPUAllocator()->raw_allocate(kLarge);
  release_cpu_pages();
  void* const from_without = c10::GetCPUAllocator()->raw_allocate(kLarge);
  c10::GetCPUAllocator()->raw_deallocate(from_within);
  keep_cpu_pages(/*of_any_size=*/true);
  c10::GetCPUAllocator()->raw_deallocate(from_without);
  EXPECT_TRUE(tensor.eq(1).all().item<bool>());
}

TEST_F(CpuMemory, AForkedWorkerAllocatesThoughAnotherThreadWasAllocating) {
  const std::jthread other([](const std::stop_token& stop) {
    while (!stop.stop_requested()) c10::GetCPUAllocator()->allocate(kLarge);
  });
  for (int round = 0; round < 100; ++round) {
    const pid_t worker = ::fork();
    if (worker == 0) {
      ::alarm(30);
      ::_exit(c10::GetCPUAllocator()->allocate(kLarge) ? 0 : 1);
    }
    int status = -1;
    ASSERT_EQ(::waitpid(worker, &status, 0), worker);
    ASSERT_EQ(status, 0);
  }
}

}  // namespace
}  // namespace lockstep
