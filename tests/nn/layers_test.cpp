#include "nn/layers.h"

#include <ATen/ATen.h>
#include <c10/util/accumulate.h>
#include <gtest/gtest.h>
#include <torch/csrc/autograd/autograd.h>

#include <map>

namespace lockstep::layer_tests {

struct Holder : NativeNetwork {
  Holder() : NativeNetwork({Key(1), at::kDouble}) {}
  Values call(const std::string& /*method*/, const Values& arguments) override { return arguments; }

  std::map<std::string, at::Tensor> tensors() const {
    std::map<std::string, at::Tensor> all;
    for (const auto& [name, tensor] : parameters()) all[name] = tensor;
    for (const auto& [name, tensor] : buffers()) all[name] = tensor;
    return all;
  }
};

at::Tensor chirp(at::IntArrayRef shape, double rate) {
  const at::Tensor n = at::arange(c10::multiply_integers(shape), at::kDouble);
  return (rate * n * n + 1).sin().view(shape);
}

TEST(Layers, StartAsPyTorchsDo) {
  Holder holder;
  const Conv2d conv(Scope(holder) / "conv", {4, 50});
  const Linear linear(Scope(holder) / "linear", 4, 200, {.gain = 0.5});
  auto tensors = holder.tensors();
  EXPECT_NEAR(tensors.at("conv.weight").abs().max().item<double>(), 1.0 / 6, 0.002);
  EXPECT_NEAR(tensors.at("linear.bias").abs().max().item<double>(), 0.25, 0.01);
  EXPECT_EQ(conv(chirp({1, 4, 1, 3}, 0.1)).sizes(), at::IntArrayRef({1, 50, 1, 3}));
  const at::Tensor x = chirp({4}, 0.1);
  EXPECT_TRUE(linear(x).allclose(tensors.at("linear.weight").mv(x) + tensors.at("linear.bias")));
}

// The constants come from torch.nn.utils.spectral_norm(torch.nn.Conv2d(2, 3, 3, 2, 1)) in float64.
TEST(SpectralNorm, MatchesPyTorchOverTwoCallsAndADoubleBackward) {
  Holder holder;
  const Conv2d conv(Scope(holder), {.in = 2, .out = 3, .stride = 2}, {.spectral_norm = true});
  auto tensors = holder.tensors();
  ASSERT_EQ(tensors.size(), 4);
  int index = 0;
  for (const char* name : {"bias", "weight_orig", "weight_u", "weight_v"}) {
    tensors.at(name).detach().copy_(chirp(tensors.at(name).sizes(), 0.1 * ++index));
  }

  const at::Tensor x = chirp({2, 2, 5, 4}, 0.23).requires_grad_();
  const at::Tensor first = conv(x).tanh().sum();
  const at::Tensor second = conv(2 * x).square().mean();
  EXPECT_NEAR(tensors["weight_u"][1].item<double>(), 0.5060795493, 1e-9);
  tensors["weight_u"].zero_();  // The engine may restore the buffers before the backward pass.
  tensors["weight_v"].zero_();
  const at::Tensor slope = torch::autograd::grad({first}, {x}, {}, true, true)[0];
  const at::Tensor loss = slope.square().sum() + second;
  loss.backward();

  EXPECT_NEAR(loss.item<double>(), 10.5150470999, 1e-9);
  EXPECT_NEAR((tensors["weight_orig"].grad() * chirp({3, 2, 3, 3}, 0.7)).sum().item<double>(),
              -2.6769831481, 1e-9);
  EXPECT_NEAR(tensors["bias"].grad()[2].item<double>(), -5.0970959481, 1e-9);
}

TEST(SpectralNorm, StartsCloseAndConvergesOnlyInTrainingMode) {
  Holder holder;
  const SpectralNorm weight(Scope(holder), 7 * chirp({16, 40}, 0.37));
  const auto largest = [&] { return at::linalg_svdvals(weight())[0].item<double>(); };
  holder.set_training(false);
  const at::Tensor u = holder.tensors().at("weight_u").clone();
  EXPECT_NEAR(largest(), 1, 0.05);
  EXPECT_TRUE(holder.tensors().at("weight_u").equal(u));

  holder.set_training(true);
  for (int i = 0; i < 500; ++i) weight();
  EXPECT_NEAR(largest(), 1, 1e-9);
  EXPECT_FALSE(holder.tensors().at("weight_u").equal(u));
}

}  // namespace lockstep::layer_tests
