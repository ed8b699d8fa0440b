// The fused loops for pictures against ATen's operators, in every instruction set that runs here.

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <rapidcheck.h>
#include <torch/csrc/autograd/autograd.h>

#include "kernels/convolution.h"
#include "kernels/image_window.h"
#include "kernels/kernel_choice.h"
#include "kernels/sorting.h"
#include "models/aesfa/adaptive.h"
#include "models/aesfa/octave.h"
#include "support/files.h"
#include "support/golden.h"

namespace lockstep {
namespace {

using aesfa::KernelPredictor;
using aesfa::LastOctaveConv;
using aesfa::OctaveConv;
using aesfa::Octaves;
using aesfa::OctaveWidths;
using testing::golden_tensor;
using testing::relative_error;
using TensorVector = std::vector<at::Tensor>;
using LayerFunction = std::function<at::Tensor(const TensorVector&)>;

int64_t between(int64_t least, int64_t most) {
  return *rc::gen::resize(100, rc::gen::inRange(least, most + 1));
}

/// The output, and the gradient of each argument whose bit is set in `wanted`.
TensorVector output_and_gradients(const LayerFunction& layer, const TensorVector& values,
                                  at::ScalarType type, int64_t wanted) {
  TensorVector arguments;
  TensorVector leaves;
  for (const at::Tensor& value : values) {
    const bool leaf = ((wanted >> arguments.size()) & 1) != 0;
    arguments.push_back(value.to(type).detach().requires_grad_(leaf));
    if (leaf) leaves.push_back(arguments.back());
  }
  const at::Tensor output = layer(arguments);
  TensorVector all =
      torch::autograd::grad({output}, leaves, {golden_tensor("probe", output.sizes()).to(type)});
  all.insert(all.begin(), output.detach());
  return all;
}

/// `fused`, in a random instruction set and on one or two threads, against `plain` without kernels.
void assert_agree(const LayerFunction& fused, const LayerFunction& plain,
                  const TensorVector& values, at::ScalarType type) {
  const int64_t wanted = between(1, (1 << values.size()) - 1);
  const auto sets = usable_kernel_sets();
  const KernelOverride none(nullptr);
  const TensorVector expected = output_and_gradients(plain, values, at::kDouble, wanted);
  const KernelOverride chosen(sets[between(0, std::ssize(sets) - 1)]);
  const int threads = at::get_num_threads();
  at::set_num_threads(between(0, 7) == 0 ? 2 : 1);
  const TensorVector actual = output_and_gradients(fused, values, type, wanted);
  at::set_num_threads(threads);
  for (size_t i = 0; i < actual.size(); ++i) {
    RC_ASSERT(actual[i].sizes() == expected[i].sizes());
    RC_ASSERT(relative_error(actual[i], expected[i]) < (type == at::kFloat ? 2e-5 : 1e-12));
  }
}

/// In float32, rounding may put a sum on the other side of a ReLU's bend.
double any_slope(at::ScalarType type) {
  return type == at::kFloat ? 1 : *rc::gen::element(0.0, 0.01, 1.0);
}

TEST(Convolution, WinogradAgreesWithDirectConvolution) {
  EXPECT_TRUE(rc::check([] {
    const at::ScalarType type = *rc::gen::element(at::kFloat, at::kDouble);
    const ConvolutionStyle style{
        .border = *rc::gen::element(Border::kReflect, Border::kZeros, Border::kNone),
        .slope = any_slope(type)};
    const int64_t scale = between(1, 2);  // Of the second input.
    const int64_t least = style.border == Border::kNone ? 3 : 1;
    const int64_t samples = between(1, 3);
    const int64_t height = between(least, 7);
    const int64_t width = between(0, 9) == 0 ? 150 : between(least, 9);
    const int64_t first = between(1, 17);
    const int64_t second = between(1, 9);
    const int64_t out = between(1, 25);
    const auto through = [&](auto convolution) {
      return [=](const TensorVector& x) {
        return convolution({{x[0]}, {x[1], scale == 2}}, x[2], x[3], style);
      };
    };
    assert_agree(through(winograd_convolve), through(convolve),
                 {golden_tensor("a", {samples, first, height * scale, width * scale}),
                  golden_tensor("b", {samples, second, height, width}),
                  golden_tensor("w", {out, first + second, 3, 3}), golden_tensor("bias", {out})},
                 type);
  }));
}

TEST(Convolution, GroupsAgreeWithALoopOverSamples) {
  EXPECT_TRUE(rc::check([] {
    const at::ScalarType type = *rc::gen::element(at::kFloat, at::kDouble);
    const double slope = any_slope(type);
    const int64_t group = between(1, 4);
    const int64_t size = *rc::gen::element(1, 3, 3, 3, 5);
    const int64_t channels = group * between(1, 9);
    const int64_t stride = between(1, 2);
    const int64_t samples = between(1, 3);
    const int64_t sets = between(0, 1) == 0 ? 1 : samples;
    const auto looped = [&](const TensorVector& x) {
      TensorVector outputs;
      for (int64_t i = 0; i < samples; ++i) {
        outputs.push_back(at::conv2d(reflect_pad(x[0][i], std::vector(4, size / 2)), x[1][i % sets],
                                     x[2][i % sets], stride, at::IntArrayRef{0}, 1,
                                     channels / group));
      }
      return at::leaky_relu(at::stack(outputs), slope);
    };
    assert_agree([&](const auto& x) { return convolve_groups(x[0], x[1], x[2], stride, slope); },
                 looped,
                 {golden_tensor("x", {samples, channels, between(1, 12), between(1, 9)}),
                  golden_tensor("w", {sets, channels, group, size, size}),
                  golden_tensor("bias", {sets, channels})},
                 type);
  }));
}

TEST(Convolution, ReflectsAsOftenAsIsNeeded) {
  const at::Tensor padded = reflect_pad(at::arange(3.0).view({1, 1, 1, 3}), {5, 3, 1, 1});
  const at::Tensor row = at::tensor({1.F, 0.F, 1.F, 2.F, 1.F, 0.F, 1.F, 2.F, 1.F, 0.F, 1.F});
  EXPECT_TRUE(padded.equal(row.expand({1, 1, 3, 11})));
}

TEST(SortChannels, AgreesWithAten) {
  EXPECT_TRUE(rc::check([] {
    const int64_t rows = between(0, 9) == 0 ? between(30, 130) : between(1, 12);
    const at::Tensor noise =
        golden_tensor("x", {between(1, 2), between(1, 35), rows, between(1, 33)});
    // All different, since equal values may share their gradients out in either order.
    const at::Tensor x = noise.flatten().argsort().view(noise.sizes()) - noise.numel() / 2;
    const auto sort = [](const TensorVector& maps) { return sort_channels(maps[0]); };
    assert_agree(sort, sort, {x}, *rc::gen::element(at::kFloat, at::kDouble));
  }));
}

TEST(SortChannels, KeepsTiesInfinitiesAndNan) {
  const float inf = INFINITY;
  for (const kernels::KernelSet* set : usable_kernel_sets()) {
    const KernelOverride chosen(set);
    const at::Tensor x =
        at::tensor({1.F, -NAN, inf, 1.F, -inf, 0.F, 1.F, NAN, -2.F}).view({1, 1, 9});
    const at::Tensor expected = at::tensor({-inf, -2.F, 0.F, 1.F, 1.F, 1.F, inf, NAN, NAN});
    EXPECT_TRUE(sort_channels(x).flatten().allclose(expected, 0, 0, /*equal_nan=*/true));
    sort_channels(x.requires_grad_()).backward(at::arange(9.0).view({1, 1, 9}));
    const at::Tensor ranks = x.grad().flatten().to(at::kLong);
    EXPECT_TRUE(std::get<0>(ranks.sort()).equal(at::arange(9)));
    EXPECT_TRUE(expected.index_select(0, ranks).allclose(x.flatten(), 0, 0, /*equal_nan=*/true));
  }
}

struct LayerHolder : NativeNetwork {
  LayerHolder() : NativeNetwork({Key(1), at::kDouble}) {}
  Values call(const std::string& /*method*/, const Values& /*arguments*/) override { return {}; }

  /// The layer called `name` as PyTorch would run it.
  at::Tensor convolve(const std::string& name, const at::Tensor& x, int64_t stride = 1) const {
    for (const auto& [key, weight] : parameters()) {
      if (key != name + ".weight") continue;
      const at::Tensor padded = at::reflection_pad2d(x, std::vector(4, weight.size(3) / 2));
      return at::conv2d(padded, weight, {}, stride);
    }
    fail("no layer {}", name);
  }
};

TEST(OctaveLayers, FollowTheirDefinitionsAtAnyAlphaKernelAndStride) {
  const OctaveWidths in = OctaveWidths::split(7, 0.3);
  const OctaveWidths out = OctaveWidths::split(10, 0.75);
  EXPECT_THAT((std::vector{in.high, in.low, out.high, out.low}),
              ::testing::ElementsAre(4, 3, 2, 8));
  const Octaves x{golden_tensor("high", {2, 4, 16, 20}).to(at::kDouble),
                  golden_tensor("low", {2, 3, 8, 10}).to(at::kDouble)};
  const at::Tensor up = at::upsample_nearest2d(x.low, {16, 20});
  const at::Tensor down = at::avg_pool2d(x.high, 2);
  for (const int64_t kernel : {1, 3, 5}) {
    for (const int64_t stride : {1, 2}) {
      LayerHolder net;
      const Octaves y = OctaveConv(Scope(net), in, out, {kernel, stride})(x);
      EXPECT_LT(relative_error(
                    y.high, net.convolve("H2H", x.high, stride) + net.convolve("L2H", up, stride)),
                1e-12);
      EXPECT_LT(relative_error(
                    y.low, net.convolve("L2L", x.low, stride) + net.convolve("H2L", down, stride)),
                1e-12);
    }
    LayerHolder net;
    const auto [high, low] = LastOctaveConv(Scope(net), in, 5, kernel)(x);
    EXPECT_LT(relative_error(high, net.convolve("convh", x.high)), 1e-12);
    EXPECT_LT(relative_error(low, net.convolve("convl", up)), 1e-12);
  }
}

TEST(OctaveLayers, RefuseEmptyBandsAndEvenKernels) {
  LayerHolder net;
  EXPECT_INPUT_ERROR(OctaveWidths::split(64, 0), "leaves the low band none of 64");
  EXPECT_INPUT_ERROR(OctaveWidths::split(4, 0.8), "leaves the high band none of 4");
  EXPECT_INPUT_ERROR(OctaveConv(Scope(net), {2, 2}, {2, 2}, {.kernel = 2}), "odd size");
  EXPECT_INPUT_ERROR(KernelPredictor(Scope(net), {8, 8, 2, 4}), "odd size");
  EXPECT_INPUT_ERROR(KernelPredictor(Scope(net), {8, 6, 4, 3}), "groups of 4");
}

}  // namespace
}  // namespace lockstep
