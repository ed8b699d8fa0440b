#include "engine/shared_fault.h"

#include <ATen/ATen.h>
#include <gmock/gmock.h>

namespace lockstep {
namespace {

TEST(LackOfMemory, NamesWhatWouldNeedLess) {
  for (const bool on_device : {false, true}) {
    EXPECT_THAT(
        [&] {
          explain_lack_of_memory([&] {
            TORCH_CHECK_WITH(OutOfMemoryError, !on_device, "tried to allocate 2 GiB");
            throw std::bad_alloc();
          });
        },
        ::testing::ThrowsMessage<Error>(::testing::ContainsRegex("micro_batch.*recompute")));
  }
}

}  // namespace
}  // namespace lockstep
