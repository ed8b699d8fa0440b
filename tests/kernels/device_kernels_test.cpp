// The CUDA kernels against ATen on the CPU in float64: on a GPU, or through their emulation on the
// CPU.

#include <ATen/ATen.h>
#include <gmock/gmock.h>
#include <rapidcheck.h>
#include <torch/csrc/autograd/autograd.h>

#include <future>

#include "kernels/flow_operators.h"
#include "kernels/gpu/launch.h"
#include "kernels/kernel_choice.h"
#include "kernels/transformer_operators.h"
#include "nn/weight_norm.h"
#include "support/device.h"
#include "support/files.h"
#include "support/golden.h"
#include "support/numerics.h"

namespace lockstep::device_tests {
namespace {

using testing::golden_tensor;
using testing::relative_error;
using testing::test_device;
using Tensors = std::vector<at::Tensor>;
using Shapes = std::vector<std::vector<int64_t>>;

int64_t up_to(int64_t most) {
  return *rc::gen::resize(100, rc::gen::inRange<int64_t>(1, most + 1));
}

/// Plain, with gaps between its rows, or with rows that are not contiguous.
at::Tensor laid_out(const at::Tensor& x, int64_t layout) {
  if (layout == 1) return x;
  if (layout == 2) return at::constant_pad_nd(x, {1, 2}, std::nan("")).narrow(-1, 1, x.size(-1));
  return x.transpose(0, -1).contiguous().transpose(0, -1);
}

/// Compares the outputs and the inputs' gradients, in a random type and layout.
void expect_like_aten(const Shapes& shapes,
                      const std::function<Tensors(const Tensors&)>& function) {
  const auto type = *rc::gen::element(at::kDouble, at::kFloat, at::kHalf, at::kBFloat16);
  const int64_t layout = up_to(3);
  const auto results = [&](const char* choice, const at::TensorOptions& options) {
    const KernelOverride kernels(choice);
    const auto draw = [&](size_t index, at::IntArrayRef shape) {
      return golden_tensor(std::to_string(index), shape, 0.3, 2).to(type).to(options);
    };
    Tensors inputs;
    for (const auto& shape : shapes) {
      inputs.push_back(laid_out(draw(inputs.size(), shape), layout).requires_grad_());
    }
    Tensors all = function(inputs);
    Tensors given;
    for (const at::Tensor& output : all) {
      RC_ASSERT(output.scalar_type() == options.dtype());
      const at::Tensor gradient = draw(10 + given.size(), output.sizes());
      given.push_back(output.dim() > 0 ? laid_out(gradient, layout) : gradient);
    }
    for (const at::Tensor& gradient : torch::autograd::grad(all, inputs, given)) {
      all.push_back(gradient);
    }
    return all;
  };
  const Tensors expected = results("aten", at::kDouble);
  const Tensors actual = results("cuda", at::device(test_device()).dtype(type));
  const double tolerance = type == at::kDouble  ? 1e-11
                           : type == at::kFloat ? 2e-5
                           : type == at::kHalf  ? 8e-3
                                                : 6e-2;
  for (size_t i = 0; i < expected.size(); ++i) {
    // Against at least 1, since a small result may be a difference of large terms.
    const double size = std::max(expected[i].abs().max().item<double>(), 1.0);
    RC_ASSERT(actual[i].sizes() == expected[i].sizes());
    RC_ASSERT((actual[i].cpu() - expected[i]).abs().max().item<double>() < tolerance * size);
  }
}

TEST(DeviceKernels, GateAndTaps) {
  EXPECT_TRUE(rc::check([] {
    const std::vector<int64_t> shape = {up_to(3), up_to(7), 2 * up_to(40)};
    const int64_t dilation = up_to(8);
    expect_like_aten({shape, shape}, [&](const Tensors& x) {
      return Tensors{gated_activation(x[0], x[1]), unfold_taps(x[0], dilation)};
    });
  }));
}

TEST(DeviceKernels, Coupling) {
  EXPECT_TRUE(rc::check([] {
    const std::vector<int64_t> shape = {up_to(2), 2 * up_to(3), up_to(up_to(4) == 1 ? 600 : 40)};
    expect_like_aten({shape, shape}, [](const Tensors& x) {
      const auto [coupled, log_determinant] = couple(x[0], x[1]);
      return Tensors{coupled, log_determinant};
    });
  }));
}

TEST(DeviceKernels, NormGateAndGelu) {
  EXPECT_TRUE(rc::check([] {
    const std::vector<int64_t> tokens = {up_to(3), up_to(35), 3 + up_to(66)};
    const std::vector<int64_t> samples = {tokens[0], tokens[2]};
    expect_like_aten({tokens, samples, samples, samples, tokens, tokens}, [](const Tensors& x) {
      return Tensors{modulated_norm(x[0], x[1], x[2], 1e-6), add_gated(x[0], x[3], x[4]),
                     tanh_gelu(x[5])};
    });
  }));
}

TEST(DeviceKernels, WeightNormInAnyOrder) {
  struct Holder : NativeNetwork {
    using NativeNetwork::NativeNetwork;
    Values call(const std::string& /*method*/, const Values& /*arguments*/) override { return {}; }
  };
  const auto results = [](const char* choice, at::Device device, bool reordered) {
    const KernelOverride kernels(choice);
    const c10::NoGradGuard no_grad;
    Holder holder({Key(1), at::device(device).dtype(at::kDouble)});
    const NormedParameters parameters(Scope(holder), {5, 25, 3});
    parameters.gain.mul_(-1.5);
    const at::Tensor order = at::arange(75, at::kInt).view({25, 3}).t().flatten().to(device);
    WeightNorm norm(parameters, reordered ? order : at::Tensor());
    norm.refresh();
    Tensors all = norm.backward(golden_tensor("given", {5, 25, 3}).to(norm.value.options()));
    all.push_back(norm.value);
    return all;
  };
  for (const bool reordered : {false, true}) {
    const Tensors expected = results("aten", at::kCPU, reordered);
    const Tensors actual = results("cuda", test_device(), reordered);
    for (size_t i = 0; i < expected.size(); ++i) {
      EXPECT_LT(relative_error(actual[i], expected[i]), 1e-13) << i;
    }
  }
}

TEST(KernelChoice, FollowsTheSettingAndTheTensorOnEveryThread) {
  const at::Tensor x = at::ones({2});
  const auto on_another_thread = [&] {
    return std::async(std::launch::async, [&] { return backend_for(x); }).get();
  };
  const KernelOverride outer("auto");
  EXPECT_EQ(backend_for(x.to(at::kHalf)), Backend::kAten);
  for (const auto& [choice, backend] :
       {std::pair{"aten", Backend::kAten}, {"cuda", Backend::kCuda}}) {
    const KernelOverride inner(choice);
    EXPECT_EQ(on_another_thread(), backend);
  }
  EXPECT_EQ(on_another_thread(), Backend::kCpu);
}

TEST(DeviceKernels, SaturateAndKeepNan) {
  const KernelOverride kernels("cuda");
  const at::Tensor x = at::tensor({1e30F, -1e30F, NAN}).view({3, 1}).to(test_device());
  const at::Tensor sums = at::cat({x, x.abs()}, 1);
  const auto same = [](const at::Tensor& actual, const at::Tensor& expected) {
    return actual.cpu().flatten().allclose(expected, 1e-6, 0, /*equal_nan=*/true);
  };
  EXPECT_TRUE(same(gated_activation(sums, at::zeros_like(sums)), at::tensor({1.0F, -1.0F, NAN})));
  EXPECT_TRUE(same(tanh_gelu(x.abs()), at::tensor({1e30F, 1e30F, NAN})));
}

TEST(DeviceKernels, AreWhatTheChoiceRunsAndHaveNoSecondDerivative) {
  const at::Tensor x = at::ones({2, 3}, test_device()).requires_grad_();
  const auto twice = [&](const char* choice) {
    const KernelOverride kernels(choice);
    torch::autograd::grad({tanh_gelu(x).sum()}, {x}, {}, true, /*create_graph=*/true);
  };
  EXPECT_NO_THROW(twice("auto"));
  EXPECT_THAT([&] { twice("cuda"); },
              ::testing::ThrowsMessage<c10::Error>(::testing::HasSubstr("LOCKSTEP_KERNELS=aten")));
  EXPECT_INPUT_ERROR(twice("gpu"), "LOCKSTEP_KERNELS must be auto, aten or cuda, but is 'gpu'");
}

TEST(DeviceKernels, TheEmulationChecksEveryIndex) {
  const at::Tensor x = at::ones({2, 3});
  const at::Tensor narrow = at::empty({2, 2});
  EXPECT_THROW(gpu::launch(gpu::Gelu{gpu::as_array(x), {}, gpu::as_array(narrow)}, x), c10::Error);
  EXPECT_THROW(gpu::as_array(x.t()), c10::Error);
}

}  // namespace
}  // namespace lockstep::device_tests
