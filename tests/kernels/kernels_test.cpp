#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <limits>

#include "kernels/kernel_sets.h"
#include "kernels/three_taps.h"
#include "support/golden.h"

namespace lockstep {
namespace {

using testing::golden_tensor;
using testing::relative_error;
using testing::tested_kernel_sets;

/// A matrix inside a larger one of NaN, so that reading past its edges shows.
at::Tensor framed(const std::string& name, int64_t rows, int64_t columns, at::ScalarType type) {
  const at::Tensor frame = at::full({rows + 2, columns + 3}, std::nan(""), type);
  return frame.narrow(0, 1, rows).narrow(1, 1, columns).copy_(golden_tensor(name, {rows, columns}));
}

bool frame_is_intact(const at::Tensor& inner) {
  const at::Tensor frame(inner._base());
  return frame.isnan().sum().item<int64_t>() == frame.numel() - inner.numel();
}

at::Tensor unshifted(const Shifted& input, int64_t length) {
  const at::Tensor sequences = input.matrix.to(at::kDouble).unflatten(0, {-1, length});
  const int64_t pad = std::abs(input.shift);
  return at::constant_pad_nd(sequences, {0, 0, pad, pad})
      .narrow(1, pad + input.shift, length)
      .flatten(0, 1);
}

/// Mostly small, sometimes beyond one block.
int64_t any_size() {
  return *rc::gen::resize(
      100, rc::gen::weightedOneOf<int64_t>(
               {{5, rc::gen::inRange<int64_t>(1, 40)}, {1, rc::gen::inRange<int64_t>(40, 300)}}));
}

bool any_flag() {
  return *rc::gen::arbitrary<bool>();
}

struct RandomProduct {
  const kernels::KernelSet* set = tested_kernel_sets().at(
      *rc::gen::resize(100, rc::gen::inRange<size_t>(0, tested_kernel_sets().size())));
  at::ScalarType type = any_flag() ? at::kFloat : at::kDouble;
  double tolerance = type == at::kFloat ? 1e-4 : 1e-12;
  int64_t length = any_size();
  int64_t rows = length * *rc::gen::element(1, 2, 3);
  int64_t columns = any_size();

  std::vector<Shifted> inputs() const {
    std::vector<Shifted> all(*rc::gen::element(1, 1, 2, 4, 11));
    for (size_t i = 0; i < all.size(); ++i) {
      all[i] = {framed(fmt::format("x{}", i), rows, all.size() > 4 ? 3 : any_size(), type),
                *rc::gen::element(0, 1, -1, 4, -64)};
    }
    return all;
  }
};

TEST(Products, SumOfShiftedProductsEqualsMatmul) {
  EXPECT_TRUE(rc::check([] {
    const RandomProduct p;
    const KernelOverride choice(p.set);
    std::vector<ProductTerm> terms;
    at::Tensor expected = at::zeros({p.rows, p.columns}, at::kDouble);
    for (const Shifted& input : p.inputs()) {
      const int64_t depth = input.matrix.size(1);
      const at::Tensor weight = any_flag() ? framed("w", depth, p.columns, p.type)
                                           : framed("w", p.columns, depth, p.type).t();
      terms.push_back({input, weight});
      expected += unshifted(input, p.length).mm(weight.to(at::kDouble));
    }
    const at::Tensor output = framed("output", p.rows, p.columns, p.type);
    ProductEpilogue epilogue{.scale = any_flag() ? 1 : 0.5, .relu = any_flag()};
    if (any_flag()) expected += epilogue.bias = golden_tensor("bias", {p.columns}).to(p.type);
    if (any_flag()) {
      expected += epilogue.addend = any_flag() ? output : framed("a", p.rows, p.columns, p.type);
    }
    expected *= epilogue.scale;
    if (epilogue.relu) expected.relu_();
    if (any_flag()) expected *= (epilogue.mask = framed("mask", p.rows, p.columns, p.type)) > 0;
    const at::Tensor visits = at::zeros({p.rows}, at::kLong);
    epilogue.then = [&](int64_t begin, int64_t end) { visits.slice(0, begin, end) += 1; };

    sum_products(output, terms, p.length, epilogue);
    RC_ASSERT((output - expected).abs().max().item<double>() < p.tolerance);
    RC_ASSERT(frame_is_intact(output));
    RC_ASSERT((visits == 1).all().item<bool>());
  }));
}

TEST(Products, LargeWeightsGiveTheBitsOfPackedOnes) {
  constexpr int64_t kRows = 26;
  constexpr int64_t kColumns = 421;
  const std::vector<Shifted> inputs = {{framed("a", kRows, 403, at::kFloat), 1},
                                       {framed("b", kRows, 5, at::kFloat), 0},
                                       {framed("c", kRows, 390, at::kFloat), -2}};
  const std::vector<at::Tensor> weights = {framed("u", kColumns, 403, at::kFloat).t(),
                                           framed("v", kColumns, 5, at::kFloat).t(),
                                           framed("w", 390, kColumns, at::kFloat)};
  const ProductEpilogue epilogue{.bias = golden_tensor("bias", {kColumns}), .relu = true};
  std::vector<ProductTerm> terms;
  at::Tensor expected = epilogue.bias.to(at::kDouble);
  for (size_t i = 0; i < inputs.size(); ++i) {
    terms.push_back({inputs[i], weights[i]});
    expected = expected + unshifted(inputs[i], kRows / 2).mm(weights[i].to(at::kDouble));
  }
  for (const kernels::KernelSet* set : tested_kernel_sets()) {
    const KernelOverride choice(set);
    const at::Tensor blockwise = framed("x", kRows, kColumns, at::kFloat);
    const at::Tensor packed = at::empty({kRows, kColumns});
    sum_products(blockwise, terms, kRows / 2, epilogue);
    PackedWeights(weights).multiply(packed, inputs, kRows / 2, epilogue);
    EXPECT_LT(relative_error(blockwise, expected.relu()), 2e-6) << set->name;
    EXPECT_TRUE(blockwise.equal(packed) && frame_is_intact(blockwise)) << set->name;
  }
}

TEST(Products, WeightGradientsEqualMatmul) {
  EXPECT_TRUE(rc::check([] {
    const RandomProduct p;
    const KernelOverride choice(p.set);
    const std::vector<Shifted> inputs = p.inputs();
    std::vector<at::Tensor> parts;
    for (const Shifted& input : inputs) parts.push_back(unshifted(input, p.length));
    const at::Tensor gradient = framed("gradient", p.rows, p.columns, p.type);
    const at::Tensor expected = gradient.to(at::kDouble).t().mm(at::cat(parts, 1));
    const at::Tensor weight = framed("w", p.columns, expected.size(1), p.type).fill_(std::nan(""));
    const at::Tensor bias = at::full({p.columns}, std::nan(""), p.type);

    weight_gradients(weight, bias, gradient, inputs, p.length);
    RC_ASSERT((weight - expected).abs().max().item<double>() < p.tolerance);
    RC_ASSERT((bias - gradient.to(at::kDouble).sum(0)).abs().max().item<double>() < p.tolerance);
    RC_ASSERT(frame_is_intact(weight));
  }));
}

TEST(Products, WeightGradientsAddUpOverEveryKindOfBlock) {
  constexpr int64_t kRows = kernels::kBlockDepth + 19;
  constexpr int64_t kInputs = kernels::kBlockColumns + 37;
  constexpr int64_t kOutputs = 2 * kernels::kBandColumns + kernels::kTileRows;
  const at::Tensor input = framed("x", kRows, kInputs, at::kFloat);
  const at::Tensor gradient = framed("gradient", kRows, kOutputs, at::kFloat);
  const at::Tensor precise = gradient.to(at::kDouble);
  for (const kernels::KernelSet* set : tested_kernel_sets()) {
    const KernelOverride choice(set);
    const at::Tensor weight = framed("w", kOutputs, kInputs, at::kFloat);
    const at::Tensor bias = at::ones({kOutputs});
    const at::Tensor expected = weight + precise.t().mm(input.to(at::kDouble));
    weight_gradients(weight, bias, gradient, {{input}}, 1, /*add=*/true);
    EXPECT_LT(relative_error(weight, expected), 2e-6) << set->name;
    EXPECT_LT(relative_error(bias, 1 + precise.sum(0)), 2e-6) << set->name;
    EXPECT_TRUE(frame_is_intact(weight)) << set->name;
  }
}

struct ConvolutionCase {
  int64_t inputs;
  int64_t outputs;
  int64_t length;
  int64_t dilation;
  bool fast;
};

TEST(ThreeTaps, EqualsAtensConvolutionDirectlyAndByWinograd) {
  for (const auto [inputs, outputs, length, dilation, fast] :
       std::vector<ConvolutionCase>{{1, 7, 9, 1, false},
                                    {5, 3, 9, 16, false},
                                    {97, 101, 263, 1, true},
                                    {99, 130, 523, 4, true},
                                    {96, 96, 300, 256, false}}) {
    SCOPED_TRACE(length);
    const auto leaf = [](const char* name, at::IntArrayRef shape) {
      return golden_tensor(name, shape).to(at::kDouble).requires_grad_();
    };
    const auto rows = [](const at::Tensor& x) {
      return x.detach().transpose(1, 2).contiguous().view({-1, x.size(1)});
    };
    const auto taps = [](const at::Tensor& w) { return w.detach().transpose(1, 2).flatten(1); };
    const at::Tensor x = leaf("x", {2, inputs, length});
    const at::Tensor w = leaf("w", {outputs, inputs, 3});
    const at::Tensor b = leaf("b", {outputs});
    const at::Tensor y = at::conv1d(x, w, b, 1, dilation, dilation);
    const at::Tensor gradient = leaf("gradient", y.sizes()).detach();
    y.backward(gradient);

    const auto sets = tested_kernel_sets();
    for (const auto& [set, type] : {std::pair{sets.front(), at::kFloat},
                                    {sets.back(), at::kDouble},
                                    {usable_kernel_sets().back(), at::kFloat}}) {
      const KernelOverride choice(set);
      const double tolerance = type == at::kFloat ? 3e-6 : 1e-14;
      const ThreeTaps layer{taps(w).to(type).contiguous(), dilation, length};
      const at::Tensor input = rows(x).to(type);
      EXPECT_EQ(layer.uses_winograd(2 * length), fast);
      const at::Tensor output = framed("y", 2 * length, outputs, type);
      const at::Tensor bias = b.detach().to(type);
      layer.forward(output, input, {}, {.bias = bias, .relu = true});
      EXPECT_LT(relative_error(output, rows(y).relu()), tolerance);
      const at::Tensor more = framed("more", inputs, outputs, type);
      const at::Tensor addend = framed("addend", 2 * length, outputs, type);
      layer.forward(output, input, {{{input}, more}}, {.bias = bias, .addend = addend, .scale = 2});
      EXPECT_LT(relative_error(output, 2 * (rows(y) + input.mm(more) + addend)), tolerance);
      EXPECT_TRUE(frame_is_intact(output));

      const ThreeTaps::Gradients found{framed("dx", 2 * length, inputs, type),
                                       at::ones_like(layer.weight), at::ones_like(bias)};
      layer.backward(rows(gradient).to(type), input, found, {.mask = input});
      EXPECT_LT(relative_error(found.input, rows(x.grad()) * (input > 0)), tolerance);
      EXPECT_LT(relative_error(found.weight, taps(w.grad())), tolerance);
      EXPECT_LT(relative_error(found.bias, b.grad()), tolerance);
      EXPECT_TRUE(frame_is_intact(found.input));
    }
  }
}

TEST(ThreeTaps, BitsDependOnNeitherThreadsNorAlignment) {
  const auto run = [](int64_t outputs, int threads, int64_t offset) {
    const auto placed = [&](const char* name, int64_t rows, int64_t columns) {
      return at::empty({offset + rows * columns})
          .slice(0, offset)
          .view({rows, columns})
          .copy_(golden_tensor(name, {rows, columns}));
    };
    const ThreeTaps layer{placed("w", outputs, 300), 2, 600};
    const at::Tensor x = placed("x", 1200, 100);
    const at::Tensor y = placed("y", 1200, outputs);
    const ThreeTaps::Gradients found{placed("dx", 1200, 100), placed("dw", outputs, 300)};
    const int before = at::get_num_threads();
    at::set_num_threads(threads);
    layer.forward(y, x, {});
    layer.backward(y, x, found);
    at::set_num_threads(before);
    return at::cat({y.flatten(), found.input.flatten(), found.weight.flatten()});
  };
  for (const int64_t outputs : {50, 110}) {
    EXPECT_TRUE(run(outputs, 1, 0).equal(run(outputs, 3, 0)));
    EXPECT_TRUE(run(outputs, 1, 0).equal(run(outputs, 1, 3)));
  }
}

TEST(Products, RefuseShapesThatDoNotFit) {
  const at::Tensor x = at::ones({6, 4});
  EXPECT_THROW(sum_products(at::empty({6, 3}), {{{x}, at::ones({5, 3})}}, 6), c10::Error);
  EXPECT_THROW(sum_products(at::empty({6, 3}), {{{x}, at::ones({4, 3})}}, 4), c10::Error);
  EXPECT_THROW(weight_gradients(at::empty({4, 3}), {}, x, {{x}}, 6), c10::Error);
}

TEST(Gate, IsAccurateOverTheWholeRangeAndKeepsNan) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  for (const kernels::KernelSet* set : tested_kernel_sets()) {
    for (const at::ScalarType type : {at::kFloat, at::kDouble}) {
      SCOPED_TRACE(fmt::format("{} {}", set->name, c10::toString(type)));
      const KernelOverride choice(set);
      const double tolerance = type == at::kFloat ? 5e-7 : 1e-15;
      const at::Tensor sizes = at::logspace(-20, 3, 1001, 10, at::kDouble);
      const at::Tensor x =
          at::cat({sizes, -sizes, at::tensor({kInfinity, -kInfinity, std::nan("")})}).to(type);
      const at::Tensor gates = at::cat({x, x}).unsqueeze(0);
      const at::Tensor output = at::empty({1, x.numel()}, type);
      cpu_kernels(x).gate(as_matrix(gates), as_matrix(output));
      const auto halves = gates[0].to(at::kDouble).chunk(2);
      const at::Tensor exact = x.to(at::kDouble);
      EXPECT_TRUE(halves[0].allclose(exact.tanh(), tolerance, 0, /*equal_nan=*/true));
      EXPECT_TRUE(halves[1].allclose(exact.sigmoid(), tolerance, 1e-17, /*equal_nan=*/true));
      EXPECT_LT(relative_error(output[0].slice(0, 0, -1),
                               (exact.tanh() * exact.sigmoid()).slice(0, 0, -1)),
                tolerance);
    }
  }
}

}  // namespace
}  // namespace lockstep
