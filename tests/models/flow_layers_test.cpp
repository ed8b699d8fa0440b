#include <ATen/ATen.h>
#include <c10/core/GradMode.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "core/error.h"
#include "kernels/kernel_choice.h"
#include "models/flowavenet/act_norm.h"
#include "models/flowavenet/merged_weight.h"
#include "nn/weight_norm.h"
#include "support/golden.h"

namespace lockstep {
namespace {

using flowavenet::ActNorm;
using flowavenet::MergedWeight;
using flowavenet::SummedWeight;
using testing::golden_tensor;
using ::testing::HasSubstr;
using testing::relative_error;
using ::testing::ThrowsMessage;

struct LayerOwner : NativeNetwork {
  LayerOwner() : NativeNetwork({Key(1), at::kDouble}) {}
  Values call(const std::string& /*method*/, const Values& arguments) override { return arguments; }
};

at::Tensor sum_on_one_rank(const std::vector<at::Tensor>& parts) {
  return at::stack(parts).sum(0);
}

TEST(WeightNorm, StartsAsPyTorchsConvolution) {
  LayerOwner owner;
  const NormedParameters layer(Scope(owner) / "conv", {64, 12, 3});
  EXPECT_NEAR(layer.direction.abs().max().item<double>(), 1.0 / 6, 1e-3);
  EXPECT_EQ(layer.gain.sizes(), (at::IntArrayRef{64, 1, 1}));
  EXPECT_LT(relative_error(Scope(owner).derive<WeightNorm>("w", layer)->value, layer.direction),
            1e-14);
}

TEST(MergedWeight, GivesTheGradientsOfAutogradInPlace) {
  auto sets = usable_kernel_sets();
  sets.push_back(nullptr);
  for (const kernels::KernelSet* set : sets) {
    const KernelOverride choice(set);
    LayerOwner owner;
    const NormedParameters a(Scope(owner) / "a", {5, 15, 3});
    const NormedParameters b(Scope(owner) / "b", {5, 2, 1});
    a.gain.detach().mul_(golden_tensor("gain", {5, 1, 1}));
    const at::Tensor order = golden_tensor("order", {45}).argsort().to(at::kInt);
    std::vector<MergedWeight::Part> parts;
    parts.push_back({std::make_unique<WeightNorm>(a, order), 225});
    parts.push_back({std::make_unique<SummedWeight>(std::vector{a.bias, b.bias}), 5});
    parts.push_back({std::make_unique<WeightNorm>(b), 10});
    auto* merged = Scope(owner).derive<MergedWeight>("merged", std::move(parts));

    const auto normed = [](const NormedParameters& layer) {
      return layer.gain * layer.direction / layer.direction.square().sum({1, 2}, true).sqrt();
    };
    const at::Tensor expected = at::cat({normed(a).flatten(1).index_select(1, order).flatten(),
                                         a.bias + b.bias, normed(b).flatten()});
    EXPECT_LT(relative_error(merged->value, expected), 1e-14);

    const at::Tensor gradient = golden_tensor("gradient", {240}).to(at::kDouble);
    expected.backward(gradient);
    const c10::NoGradGuard no_grad;
    const std::vector<at::Tensor> gradients = merged->backward(gradient);
    ASSERT_EQ(gradients.size(), 6U);
    for (size_t i = 0; i < gradients.size(); ++i) {
      EXPECT_EQ(gradients[i].sizes(), merged->sources[i].sizes());
      EXPECT_LT(relative_error(gradients[i], merged->sources[i].grad()), 1e-13) << i;
    }
    EXPECT_EQ(gradients[1].data_ptr(), gradient.data_ptr());
    EXPECT_NE(gradients[2].data_ptr(), gradients[3].data_ptr());
  }
}

class ActNormTest : public ::testing::Test {
 protected:
  /// Returns what was logged.
  std::string initialize(const std::vector<at::Tensor>& inputs,
                         const std::vector<std::string>& loaded = {}) {
    const c10::NoGradGuard no_grad;
    ::testing::internal::CaptureStderr();
    try {
      norm.initialize(inputs, sum_on_one_rank, loaded);
    } catch (...) {
      ::testing::internal::GetCapturedStderr();
      throw;
    }
    return ::testing::internal::GetCapturedStderr();
  }

  LayerOwner owner;
  std::vector<int64_t> others{0, 2};  // The axes that are not channels.
  ActNorm norm{Scope(owner) / "norm", 2};
  at::Tensor loc = owner.parameters()[0].tensor;
  at::Tensor scale = owner.parameters()[1].tensor;
  at::Tensor x = golden_tensor("x", {4, 2, 512}, 0.5, 3).to(at::kDouble);
};

TEST_F(ActNormTest, StandardisesTheWholeBatchHoweverItIsDivided) {
  EXPECT_EQ(initialize(x.split_with_sizes({1, 3})), "");
  const at::Tensor y = norm.forward(x);
  EXPECT_LT(y.mean(others).abs().max().item<double>(), 1e-12);
  EXPECT_LT(relative_error(scale.flatten(), 1 / (x.std(others, true, false) + 1e-6)), 1e-12);
  EXPECT_LT(relative_error(norm.inverse(y), x), 1e-14);

  // At the maximum of the likelihood, but for the unbiased deviation.
  (y.square().mean(others).sum() / 2 - norm.log_determinant()).backward();
  EXPECT_LT(relative_error(scale.grad(), -1 / (2048 * scale)), 1e-2);
}

TEST_F(ActNormTest, LeavesLoadedParametersAlone) {
  initialize({x}, {"norm.loc", "norm.scale"});
  EXPECT_TRUE(norm.forward(x).equal(x));
  initialize({x}, {"norm.scale"});
  EXPECT_TRUE((scale == 1).all().item<bool>());
  EXPECT_LT(relative_error(loc.flatten(), -x.mean(others)), 1e-12);
}

TEST_F(ActNormTest, RefusesOrWarnsOfDataThatCannotSetIt) {
  EXPECT_THAT([&] { initialize({at::ones({1, 2, 1})}); },
              ThrowsMessage<InputError>(HasSubstr("at least 2 values, but gives 1")));
  EXPECT_THAT([&] { initialize({x / 0}); }, ThrowsMessage<InputError>(HasSubstr("not finite")));
  x.select(1, 1).fill_(0.25);
  EXPECT_THAT(initialize({x}), HasSubstr("norm.scale starts near 1e6 in 1 of 2 channels"));
  scale.detach().zero_();
  EXPECT_THAT(initialize({x}, {"norm.loc", "norm.scale"}), HasSubstr("loaded with a zero"));
}

}  // namespace
}  // namespace lockstep
