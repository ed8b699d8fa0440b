// The reducer on the ranks' own devices: over NCCL under `launch/test gpu`, and otherwise over MPI.

#include <ATen/ATen.h>
#include <gtest/gtest.h>
#include <torch/csrc/autograd/autograd.h>

#include "comm/partition.h"
#include "comm/reducer.h"
#include "support/device.h"
#include "support/golden.h"
#include "support/ranks.h"

namespace lockstep::on_device {
namespace {

using testing::golden_tensor;
using testing::relative_error;
using testing::world;

constexpr int64_t kWidth = 96;

/// A chain of layers. Only micro-batch 0 uses the last but one, and none the last.
NamedTensors chain(const at::TensorOptions& options) {
  NamedTensors layers;
  for (const char* name : {"a", "b", "c", "rare", "unused"}) {
    layers.push_back(
        {name, golden_tensor(name, {kWidth, kWidth}, 0, 0.2).to(options).requires_grad_()});
  }
  return layers;
}

at::Tensor loss_of(const NamedTensors& layers, int64_t step, int64_t micro_batch) {
  at::Tensor x = golden_tensor(fmt::format("{} {}", step, micro_batch), {8, kWidth})
                     .to(layers[0].tensor.options());
  for (int i = 0; i < (micro_batch == 0 ? 4 : 3); ++i) x = x.mm(layers[i].tensor).tanh();
  return x.square().sum();
}

void expect_mean_gradients(ReducerOptions options, double tolerance) {
  ASSERT_EQ(world().device(), testing::test_device());
  const int64_t count = options.micro_batches = 2 * world().size() + 1;
  options.bucket_bytes = 2 * kWidth * kWidth * 4;
  const NamedTensors layers = chain(world().device());
  const NamedTensors wide = chain(at::kDouble);
  Reducer reducer(world(), layers, options);
  for (int64_t step = 0; step < 3; ++step) {
    const Range mine = partition(count, world().rank(), world().size());
    for (int64_t i = mine.begin; i < mine.end; ++i) reducer.backward(loss_of(layers, step, i));
    const std::vector<at::Tensor> means = reducer.finish();
    for (int64_t i = 0; i < count; ++i) (loss_of(wide, step, i) / count).backward();
    for (size_t i = 0; i < means.size(); ++i) {
      const at::Tensor expected = std::exchange(wide[i].tensor.mutable_grad(), {});
      EXPECT_EQ(means[i].defined(), expected.defined()) << wide[i].name;
      if (!means[i].defined() || !expected.defined()) continue;
      if (options.owners.empty()) {
        const at::Tensor mean = means[i].cpu();
        const std::string bits(static_cast<const char*>(mean.const_data_ptr()), mean.nbytes());
        for (const std::string& theirs : world().all_gather(bits)) EXPECT_TRUE(theirs == bits);
      } else if (options.owners[i] != world().rank()) {
        continue;
      }
      EXPECT_LT(relative_error(means[i], expected), tolerance) << wide[i].name;
    }
  }
}

TEST(ReducerOnDevice, Ordinary) {
  expect_mean_gradients({}, 1e-5);
}

TEST(ReducerOnDevice, Exact) {
  expect_mean_gradients({.exact = true}, 1e-5);
}

TEST(ReducerOnDevice, Compressed) {
  expect_mean_gradients({.compress = true}, 0.03);
}

TEST(ReducerOnDevice, Scattered) {
  std::vector<int> owners(5);
  for (int i = 0; i < 5; ++i) owners[i] = i % world().size();
  expect_mean_gradients({.owners = owners}, 1e-5);
}

}  // namespace
}  // namespace lockstep::on_device
