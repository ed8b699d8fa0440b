#include "device/transfer.h"

#include <ATen/ATen.h>
#include <gtest/gtest.h>

#include "support/device.h"

namespace lockstep {
namespace {

std::vector<at::Tensor> odd_tensors() {
  at::manual_seed(1);
  return {at::rand({3, 5}),           at::arange(7),        at::rand({}),
          at::rand({0, 2}),           at::rand({40}),       at::rand({4, 3}).t(),
          at::rand({2}, at::kDouble), at::rand({9}).gt(0.5)};
}

TEST(Transfer, TensorsComeBackAsTheyWentInChunksOfAnySize) {
  const std::vector<at::Tensor> originals = odd_tensors();
  for (const int64_t chunk_bytes : {1, 64, 100, 1 << 20}) {
    std::vector<at::Tensor> sources = upload(originals, testing::test_device());
    sources[4] = originals[4];  // One stays on the host.
    const Download download(sources, chunk_bytes);
    download.release_sources();
    for (const at::Tensor& source : sources) {
      if (!source.is_cpu()) source.zero_();
    }
    const std::vector<at::Tensor>& copies = download.wait();
    ASSERT_EQ(copies.size(), originals.size());
    for (size_t i = 0; i < copies.size(); ++i) {
      EXPECT_EQ(copies[i].scalar_type(), originals[i].scalar_type()) << i;
      EXPECT_TRUE(copies[i].is_cpu() && copies[i].equal(originals[i])) << i;
    }
  }
}

}  // namespace
}  // namespace lockstep
