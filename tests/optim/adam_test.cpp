#include "optim/adam.h"

#include <ATen/ATen.h>

#include "core/tensor/noise.h"
#include "support/files.h"
#include "support/golden.h"

namespace lockstep {
namespace {

at::Tensor adam_noise(int64_t seed, int64_t size) {
  return normal_noise(Key(seed), {size}, at::kFloat);
}

NamedTensors weights_and_state(const NamedTensors& weights, const Optimizer& optimizer) {
  NamedTensors all = optimizer.state();
  all.insert(all.end(), weights.begin(), weights.end());
  return all;
}

// Five clipped steps, of which the third is not finite; "rare" has a gradient in two of them.
NamedTensors run_adam(const AdamType& type) {
  const NamedTensors weights = {{"large", adam_noise(1, 70'001)}, {"rare", adam_noise(2, 5)}};
  const auto optimizer = type.build(weights);
  for (int64_t step = 0; step < 5; ++step) {
    const std::vector gradients = {adam_noise(10 + step, 70'001),
                                   step % 2 == 1 ? adam_noise(20 + step, 5) : at::Tensor()};
    if (step == 2) gradients[0][69'999] = INFINITY;
    optimizer->step(gradients, 0.01, gate_update(gradients, 2.0, at::kCPU));
  }
  return weights_and_state(weights, *optimizer);
}

TEST(Adam, TheKernelEqualsPyTorchsFusedOptimiser) {
  for (const bool decoupled : {false, true}) {
    AdamType type(decoupled);
    type.weight_decay = 0.1;
    const NamedTensors ours = run_adam(type);
    type.use_aten = true;
    const NamedTensors theirs = run_adam(type);
    for (size_t i = 0; i < ours.size(); ++i) {
      EXPECT_LT(testing::relative_error(ours[i].tensor, theirs[i].tensor), 1e-5) << ours[i].name;
    }
  }
}

TEST(Adam, EachParameterCountsItsOwnUpdates) {
  std::map<std::string, at::Tensor> state;
  for (const auto& [name, tensor] : run_adam(AdamType())) state[name] = tensor;
  EXPECT_EQ(state.at("large.step").item<float>(), 4);
  EXPECT_EQ(state.at("rare.step").item<float>(), 2);
}

TEST(UpdateGate, ClipsTheWholeGradientAndSkipsOnAnyBadValue) {
  const std::vector gradients = {at::full({9}, 1.0), at::Tensor(), at::full({4}, 2.0)};
  const UpdateGate gate = gate_update(gradients, 1.0, at::kCPU);
  EXPECT_DOUBLE_EQ(gate.norm.item<double>(), 5);
  EXPECT_NEAR(gate.scale.item<double>(), 0.2, 1e-6);
  EXPECT_FALSE(gate.skip.item<bool>());
  EXPECT_EQ(gate_update(gradients, 10.0, at::kCPU).scale.item<double>(), 1);
  gradients[2][3] = NAN;
  EXPECT_TRUE(gate_update(gradients, {}, at::kCPU).skip.item<bool>());
}

}  // namespace
}  // namespace lockstep
