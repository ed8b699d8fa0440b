#include "kernels/dense.h"

#include <ATen/ATen.h>
#include <gtest/gtest.h>
#include <torch/csrc/autograd/autograd.h>

#include "core/tensor/noise.h"
#include "kernels/kernel_choice.h"

namespace lockstep {
namespace {

// The result, its gradients, and those of a penalty on the input's gradient.
std::vector<at::Tensor> dense_derivatives(DenseActivation activation) {
  const auto noise = [](int64_t seed, at::IntArrayRef shape) {
    return normal_noise(Key(seed), shape, at::kDouble).mul(0.3).requires_grad_();
  };
  const std::vector inputs = {noise(1, {37, 21}), noise(2, {10, 21}), noise(3, {10})};
  const at::Tensor y = dense(inputs[0], inputs[1], inputs[2], activation);
  const at::Tensor loss = (y.square() * noise(4, {37, 10})).sum();
  std::vector<at::Tensor> all = torch::autograd::grad({loss}, inputs, {}, true);
  const at::Tensor penalty =
      torch::autograd::grad({loss}, {inputs[0]}, {}, true, true)[0].square().sum();
  for (const at::Tensor& second : torch::autograd::grad({penalty}, inputs)) all.push_back(second);
  all.push_back(y);
  return all;
}

TEST(Dense, EqualsItsCompositionToTheSecondDerivative) {
  for (const auto activation :
       {DenseActivation::kNone, DenseActivation::kTanh, DenseActivation::kRelu}) {
    const std::vector<at::Tensor> fused = dense_derivatives(activation);
    const KernelOverride aten(nullptr);
    const std::vector<at::Tensor> composed = dense_derivatives(activation);
    for (size_t i = 0; i < fused.size(); ++i)
      EXPECT_TRUE(at::allclose(fused[i], composed[i], 1e-10, 1e-12)) << i;
  }
}

}  // namespace
}  // namespace lockstep
