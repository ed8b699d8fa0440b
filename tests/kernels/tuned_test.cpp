#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>
#include <gtest/gtest.h>
#include <torch/csrc/autograd/autograd.h>

#include "core/tensor/gradient_buffer.h"
#include "core/tensor/noise.h"
#include "kernels/kernel_choice.h"
#include "kernels/tuned/operators.h"
#include "kernels/tuned/routes.h"

namespace lockstep {
namespace {

using TensorRow = std::vector<at::Tensor>;
using TunedCase = std::function<at::Tensor(const TensorRow&)>;

at::Tensor drawn(at::IntArrayRef shape, int64_t seed = 0) {
  return normal_noise(Key(seed).fold(c10::multiply_integers(shape)), shape, at::kFloat);
}

at::Tensor drawn_last(at::IntArrayRef shape) {
  return drawn(shape).contiguous(at::MemoryFormat::ChannelsLast);
}

// The result and its gradients, and if `twice` those of a penalty on the first gradient.
TensorRow derivatives_of(const TunedCase& work, TensorRow inputs, at::ScalarType type, bool twice) {
  for (at::Tensor& input : inputs) input = input.to(type).detach().requires_grad_();
  const at::Tensor y = work(inputs);
  const at::Tensor loss = ((y + y.square() / 8) * drawn(y.sizes(), 7)).sum();
  TensorRow all = {y};
  for (const at::Tensor& first : torch::autograd::grad({loss}, inputs, {}, true))
    all.push_back(first);
  if (!twice) return all;
  const at::Tensor penalty =
      torch::autograd::grad({loss}, {inputs[0]}, {}, true, true)[0].square().sum();
  for (const at::Tensor& second : torch::autograd::grad({penalty}, inputs)) all.push_back(second);
  return all;
}

// Errors are those of the whole tensor, against float64. The result must also lie as ATen's does.
void expect_as_aten(const TunedCase& work, const TensorRow& inputs, double error = 1e-6,
                    bool twice = true) {
  const TensorRow truth = derivatives_of(work, inputs, at::kDouble, twice);
  const TensorRow plain = derivatives_of(work, inputs, at::kFloat, twice);
  use_tuned_operators(true);
  const auto restore = c10::make_scope_exit([] {
    use_tuned_operators(false);
    at::set_num_threads(1);
  });
  for (const kernels::KernelSet* set : usable_kernel_sets()) {
    const KernelOverride chosen(set);
    at::set_num_threads(set == usable_kernel_sets().back() ? 3 : 1);
    const TensorRow ours = derivatives_of(work, inputs, at::kFloat, twice);
    EXPECT_EQ(ours[0].strides(), plain[0].strides()) << inputs[0].sizes();
    for (size_t i = 0; i < truth.size(); ++i) {
      const auto error_of = [&](const at::Tensor& x) {
        return ((x - truth[i]).norm() / truth[i].norm()).item<double>();
      };
      EXPECT_LE(error_of(ours[i]), std::max(error, 2 * error_of(plain[i])))
          << set->name << ", result " << i << " for " << inputs[0].sizes();
    }
  }
}

TEST(TunedOperators, ConvolutionsAreATensToTheSecondDerivative) {
  const auto conv = [](int64_t stride, int64_t padding) {
    return [=](const TensorRow& t) { return at::conv2d(t[0], t[1] / 12, t[2], stride, padding); };
  };
  constexpr double kWinogradError = 3e-6;
  expect_as_aten(conv(1, 1), {drawn({3, 16, 13, 18}), drawn({24, 16, 3, 3}), drawn({24})},
                 kWinogradError);
  expect_as_aten(conv(1, 0), {drawn_last({2, 32, 12, 14}), drawn({16, 32, 3, 3}), drawn({16})},
                 kWinogradError);
  expect_as_aten(conv(1, 1), {drawn({6, 72, 7, 7}), drawn_last({136, 72, 3, 3}), drawn({136})},
                 kWinogradError);
  expect_as_aten(conv(1, 0), {drawn({4, 16, 8, 8}), drawn({32, 16, 8, 8}), drawn({32})});
  expect_as_aten(conv(2, 1), {drawn({2, 17, 15, 15}), drawn({20, 17, 3, 3}), drawn({20})});
  expect_as_aten(conv(1, 0), {drawn({2, 48, 15, 9}), drawn({20, 48, 1, 1}), drawn({20})});
}

TEST(TunedOperators, AFirstConvolutionIsATens) {
  for (const int64_t stride : {1, 2, 3}) {
    const at::Tensor x = drawn({4, 3, 41, 37});
    const auto conv = [&](const TensorRow& t) {
      return at::conv2d(x.to(t[0].dtype()), t[0] / 12, t[1], {stride, 4 - stride}, {3, stride - 1});
    };
    expect_as_aten(conv, {drawn({20, 3, 7, 5}), drawn({20})});
  }
}

TEST(TunedOperators, PoolingFindsATensPlacesAmongTiesAndInfinities) {
  for (const at::Tensor& noise :
       {drawn({2, 3, 9, 3}), drawn({2, 3, 9, 28}), drawn({2, 3, 9, 67}), drawn_last({2, 8, 9, 3}),
        drawn_last({3, 40, 6, 7}), drawn_last({1, 16, 3, 3})}) {
    const at::Tensor x =
        noise.round().masked_fill_(noise < 0, -INFINITY).masked_fill_(noise > 2, NAN);
    for (const auto& [size, padding] : {std::pair{2, 0}, {2, 1}, {3, 0}, {3, 1}}) {
      const auto [values, places] = at::max_pool2d_with_indices(x, size, 2, padding);
      const at::Tensor given = drawn(values.sizes());
      const at::Tensor to_x =
          at::max_pool2d_with_indices_backward(given, x, size, 2, padding, 1, false, places);
      for (const kernels::KernelSet* set : usable_kernel_sets()) {
        const KernelOverride chosen(set);
        const auto ours = tuned::max_pool2d(x, size, 2, padding, 1, false);
        const auto back = tuned::max_pool2d_backward(given, x, size, 2, padding, 1, false, places);
        ASSERT_EQ(ours.has_value(), set != &kernels::kPortable) << x.sizes();
        ASSERT_EQ(back.has_value(), set != &kernels::kPortable) << x.sizes();
        if (!ours || !back) continue;
        EXPECT_TRUE(std::get<0>(*ours).allclose(values, 0, 0, true));
        EXPECT_TRUE(std::get<1>(*ours).equal(places));
        EXPECT_TRUE(back->equal(to_x));
        EXPECT_EQ(std::get<0>(*ours).strides(), values.strides());
        EXPECT_EQ(back->strides(), to_x.strides());
      }
    }
  }
}

TEST(TunedOperators, PoolingAndBatchNormAreATens) {
  for (const at::Tensor& x : {drawn({2, 19, 13, 15}), drawn_last({2, 24, 13, 15})})
    expect_as_aten([](const TensorRow& t) { return at::max_pool2d(t[0].relu(), 3, 2, 1); }, {x});
  for (const int64_t side : {4, 7, 50}) {
    expect_as_aten(
        [](const TensorRow& t) {
          const at::Tensor mean = at::zeros_like(t[1]);
          const at::Tensor variance = at::ones_like(t[1]);
          const at::Tensor y =
              at::batch_norm(t[0], t[1], t[2], mean, variance, true, 0.3, 1e-5, false);
          return y + (mean * variance).view({-1, 1, 1});
        },
        {drawn({3, 5, side, side}) + 10, drawn({5}), drawn({5}, 1)}, 3e-6);
  }
}

TEST(TunedOperators, ProductsAndAttentionAreATens) {
  expect_as_aten([](const TensorRow& t) { return at::linear(t[0], t[1], t[2]).div_(20); },
                 {drawn({3, 17, 401}), drawn({170, 401}), drawn({170})});
  expect_as_aten([](const TensorRow& t) { return at::linear(t[0], t[1], t[2]).div_(20); },
                 {drawn({4000, 385}), drawn({390, 385}), drawn({390})});
  expect_as_aten([](const TensorRow& t) { return at::addmm(t[2], t[0].t(), t[1], 0.5, -0.2); },
                 {drawn({33, 20}), drawn({33, 18}), drawn({20, 1})});
  expect_as_aten([](const TensorRow& t) { return t[0].bmm(t[1].mT()); },
                 {drawn({4, 119, 43}), drawn({4, 117, 43})});
  expect_as_aten(
      [](const TensorRow& t) {
        return at::scaled_dot_product_attention(t[0].transpose(1, 2), t[1], t[2], {}, 0, false,
                                                0.3);
      },
      {drawn({2, 37, 3, 24}), drawn({2, 3, 37, 24}, 1), drawn({2, 3, 37, 24}, 2)}, 1e-6, false);
}

TEST(TunedOperators, AttentionKeepsItsSmallWeights) {
  const at::Tensor query = at::ones({1, 1, 64, 16});
  const at::Tensor key = at::zeros_like(query);
  key.select(2, 0).fill_(18.0 / 4);
  use_tuned_operators(true);
  const at::Tensor output = at::scaled_dot_product_attention(query, key, key.eq(0).to(at::kFloat));
  use_tuned_operators(false);
  EXPECT_NEAR(output.mean().item<double>() / (63 * std::exp(-18.0)), 1, 1e-5);
}

TEST(TunedOperators, DropoutDrawsTheSameMasksAndLeavesTheSameGenerator) {
  const auto draw = [](bool on) {
    use_tuned_operators(on);
    seed_default_generator(Key(3), at::kCPU);
    // The first mask finds a fresh generator and ends with its words; others begin at odd ones.
    TensorRow draws;
    for (const double p : {0.5, 0.0, 1.0, 1e-3, 0.999}) {
      draws.push_back(at::empty({1248}).bernoulli_(p));
      draws.push_back(at::rand({3}));
      draws.push_back(at::dropout(at::ones({5001}), 0.1, true));
    }
    return at::cat(draws);
  };
  const at::Tensor ours = draw(true);
  EXPECT_TRUE(ours.equal(draw(false)));
}

TEST(TunedOperators, GradientsGoIntoTheOfferedBuffersUntilTheRunEnds) {
  if (usable_kernel_sets().size() == 1) GTEST_SKIP() << "needs AVX2";
  const TensorRow weights = {drawn({16, 16, 3, 3}).requires_grad_(),
                             drawn({256, 256}).requires_grad_()};
  for (const bool on : {true, false}) {
    use_tuned_operators(on);
    const TensorRow buffers = {at::empty_like(weights[0]), at::empty_like(weights[1])};
    for (size_t i = 0; i < 2; ++i) offer_gradient_buffer(weights[i], buffers[i]);
    const at::Tensor maps = at::conv2d(drawn({2, 16, 16, 16}), weights[0], {}, 1, 1);
    const TensorRow gradients =
        torch::autograd::grad({at::linear(maps.view({32, 256}), weights[1]).sum()}, weights);
    for (size_t i = 0; i < 2; ++i) EXPECT_EQ(gradients[i].data_ptr() == buffers[i].data_ptr(), on);
    withdraw_gradient_buffers();
  }
}

TEST(TunedOperators, WhatATenRefusesIsLeftToIt) {
  EXPECT_FALSE(tuned::mm(drawn({20, 30}), drawn({31, 20})));
  EXPECT_FALSE(tuned::mm(drawn({20, 30}), drawn({30, 20}).to(at::kDouble)));
  EXPECT_FALSE(tuned::addmm(drawn({19}), drawn({20, 30}), drawn({30, 20}), 1, 1));
  EXPECT_FALSE(tuned::batch_norm(drawn({2, 3, 32}), drawn({4}), {}, {}, {}, true, 0.1, 1e-5));
}

}  // namespace
}  // namespace lockstep
