// A training call of each kind of network, on the device and in the ways that a GPU runs it.

#include <ATen/ATen.h>
#include <gmock/gmock.h>
#include <torch/csrc/autograd/autograd.h>

#include "kernels/kernel_choice.h"
#include "kernels/sorting.h"
#include "models/architecture.h"
#include "nn/recompute.h"
#include "support/device.h"
#include "support/golden.h"
#include "support/host_reads.h"
#include "support/numerics.h"

namespace lockstep::every_network {
namespace {

using testing::golden_tensor;
using testing::relative_error;
using testing::test_device;
using Tensors = std::vector<at::Tensor>;

struct Family {
  const char* name;
  std::vector<std::string> networks;
  std::vector<std::vector<int64_t>> inputs;
  /// Gives tensors.
  Values (*call)(const std::vector<std::unique_ptr<Network>>& networks, const Values& inputs);
};

Values call_first(const std::vector<std::unique_ptr<Network>>& networks, const Values& inputs) {
  return networks[0]->call("forward", inputs);
}

/// Each gives float32 under autocast.
const std::vector<Family>& families() {
  static const std::vector<Family> all = {
      {"flowavenet",
       {"type = 'flowavenet'\nblocks = 2\nflows = 2\nwidth = 8\nsplit_every = 1\nmel_bands = 4\n"
        "upsample = [2, 4]"},
       {{2, 1, 48}, {2, 4, 6}},
       call_first},
      {"dit",
       {"type = 'dit'\ninput_size = 6\nchannels = 2\npatch = 2\nwidth = 16\ndepth = 2\nheads = 2"},
       {{3, 2, 6, 6}, {3}},
       [](const auto& networks, const Values& x) {
         return Values{networks[0]->call("forward", x)[0], networks[0]->call("raw", x)[0]};
       }},
      {"aesfa",
       {"type = 'aesfa_encoder'\nchannels = 4", "type = 'aesfa_decoder'\nchannels = 4"},
       {{2, 3, 32, 24}, {2, 3, 5, 9}},
       [](const auto& networks, const Values& x) {
         return networks[1]->call("forward", {networks[0]->call("forward", {x[0]})[0],
                                              networks[0]->call("style", {x[1]})[0]});
       }},
      {"features",
       {"type = 'features'\nmodel = 'vgg19_normalised'\ntaps = ['conv1_1']",
        "type = 'features'\nmodel = 'resnet18'\ntaps = ['layer1.0']"},
       {{1, 3, 12, 12}},
       [](const auto& networks, const Values& x) {
         return Values{sort_channels(networks[0]->call("forward", x)[0].tensor()),
                       sort_channels(networks[1]->call("forward", x)[0].tensor())};
       }},
      {"srgan",
       {"type = 'srgan_generator'\nchannels = 4\nblocks = 1",
        "type = 'srgan_discriminator'\nchannels = 4\nstages = 2"},
       {{2, 3, 5, 4}},
       [](const auto& networks, const Values& x) {
         const Value large = networks[0]->call("forward", x)[0];
         return Values{large, networks[1]->call("forward", {large})[0]};
       }},
  };
  return all;
}

struct Results {
  Tensors outputs;
  at::Tensor gradient;  ///< Of every leaf, end to end, in float64 on the CPU.
  int host_reads = 0;
};

Results train_once(const Family& family, const at::TensorOptions& options,
                   std::optional<at::ScalarType> autocast = {}, bool recompute = false) {
  std::vector<std::unique_ptr<Network>> networks;
  Tensors leaves;
  for (const std::string& toml : family.networks) {
    networks.push_back(from_toml<std::shared_ptr<Architecture>>(toml)->build({Key(1), options}));
    for (const auto& [name, tensor] : networks.back()->parameters()) {
      // Layers that start at zero would hide those before them.
      if (!tensor.any().item<bool>())
        tensor.detach().copy_(golden_tensor(name, tensor.sizes(), 0, 0.2));
      leaves.push_back(tensor);
    }
    refresh_derived_weights(*networks.back());
    for (const DerivedWeight* weight : networks.back()->derived_weights()) {
      leaves.push_back(weight->value);
    }
  }
  Values inputs;
  for (const auto& shape : family.inputs) {
    inputs.emplace_back(golden_tensor(std::to_string(inputs.size()), shape, 0.5, 0.4).to(options));
  }
  Results results;
  Tensors gradients;
  {
    const testing::HostReads reads;
    std::optional<testing::Autocast> rounding;
    if (autocast) rounding.emplace(options.device().type(), *autocast);
    std::optional<Recomputation> recomputation;
    if (recompute) recomputation.emplace(*networks[0], true);
    for (const Value& output : family.call(networks, inputs)) {
      results.outputs.push_back(output.tensor());
    }
    rounding.reset();
    recomputation.reset();
    at::Tensor loss = at::zeros({}, options);
    for (const at::Tensor& output : results.outputs) loss = loss + output.square().sum();
    gradients = torch::autograd::grad({loss}, leaves, {}, false, false, /*allow_unused=*/true);
    results.host_reads = reads.count();
  }
  std::erase_if(gradients, [](const at::Tensor& gradient) { return !gradient.defined(); });
  for (at::Tensor& gradient : gradients) gradient = gradient.flatten().to(at::kCPU, at::kDouble);
  results.gradient = at::cat(gradients);
  return results;
}

class EveryNetwork : public ::testing::TestWithParam<std::tuple<size_t, const char*>> {
 protected:
  /// Returns the gradient's relative error.
  double expect_within(const Results& actual, double tolerance) const {
    for (size_t i = 0; i < expected.outputs.size(); ++i) {
      EXPECT_EQ(actual.outputs[i].scalar_type(), at::kFloat) << i;
      EXPECT_LT(relative_error(actual.outputs[i], expected.outputs[i]), tolerance) << i;
    }
    EXPECT_EQ(actual.host_reads, 0);
    return ((actual.gradient - expected.gradient).norm() / expected.gradient.norm()).item<double>();
  }

  const Family& family = families()[std::get<0>(GetParam())];
  Results expected = train_once(family, at::kDouble);
  KernelOverride kernels{std::get<1>(GetParam())};
  at::TensorOptions single = at::device(test_device()).dtype(at::kFloat);
};

TEST_P(EveryNetwork, EqualsTheCpuAndRepeatsItsBitsInExactMode) {
  EXPECT_LT(expect_within(train_once(family, single), 1e-4), 1e-3);
  const testing::DeterministicAlgorithms exact;
  const Results first = train_once(family, single);
  EXPECT_LT(expect_within(first, 1e-4), 1e-3);
  EXPECT_TRUE(first.gradient.equal(train_once(family, single).gradient));
}

TEST_P(EveryNetwork, FollowsAutocast) {
  const double coarse = expect_within(train_once(family, single, at::kBFloat16), 0.04);
  EXPECT_LT(coarse, 0.1);
  EXPECT_GT(coarse, 1e-5);
  EXPECT_LT(expect_within(train_once(family, single, at::kHalf), 0.005), 0.03);
}

TEST_P(EveryNetwork, GivesTheSameWithItsSegmentsRecomputed) {
  EXPECT_LT(expect_within(train_once(family, single, {}, true), 1e-4), 1e-3);
  const at::Tensor kept = train_once(family, single, at::kBFloat16).gradient;
  EXPECT_LT(relative_error(train_once(family, single, at::kBFloat16, true).gradient, kept), 1e-3);
}

INSTANTIATE_TEST_SUITE_P(All, EveryNetwork,
                         ::testing::Combine(::testing::Range<size_t>(0, families().size()),
                                            ::testing::Values("aten", "cuda")),
                         [](const auto& info) {
                           return fmt::format("{}_{}", families()[std::get<0>(info.param)].name,
                                              std::get<1>(info.param));
                         });

TEST(HostReads, AreNoticed) {
  const testing::HostReads reads;
  EXPECT_EQ(at::ones({2}).sum().item<int64_t>(), 2);
  EXPECT_EQ(reads.count(), 1);
}

}  // namespace
}  // namespace lockstep::every_network
