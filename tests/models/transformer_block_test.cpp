#include "models/diffusion/transformer_block.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <c10/core/GradMode.h>
#include <gtest/gtest.h>
#include <rapidcheck.h>
#include <torch/csrc/autograd/autograd.h>

#include "core/tensor/gradient_buffer.h"
#include "kernels/kernel_sets.h"
#include "support/golden.h"

namespace lockstep::transformer_tests {
namespace {

using diffusion::Affine;
using diffusion::TransformerBlock;
using testing::golden_tensor;
using testing::relative_error;

struct Problem {
  int64_t samples = 3;
  int64_t tokens = 13;
  int64_t heads = 2;
  int64_t head_width = 10;
  int64_t hidden = 50;
  at::ScalarType type = at::kFloat;
  double spread = 1;  // Of the weights.

  std::vector<at::Tensor> leaves;
  TransformerBlock block;

  at::Tensor forward() {
    const int64_t width = heads * head_width;
    const auto leaf = [&](at::IntArrayRef shape, double scale) {
      const at::Tensor values = golden_tensor(std::to_string(leaves.size()), shape, 0, scale);
      return leaves.emplace_back(values.to(type).requires_grad_());
    };
    const auto affine = [&](int64_t in, int64_t out) {
      return Affine{leaf({out, in}, 2 * spread / std::sqrt(in)), leaf({out}, 0.3)};
    };
    leaves.clear();
    leaf({samples, tokens, width}, 1);
    leaf({samples, 7}, 1);
    block = {{affine(7, 6 * width), affine(width, 3 * width), affine(width, width),
              affine(width, hidden), affine(hidden, width)},
             heads};
    return block(leaves[0], leaves[1]);
  }

  /// The output, then every gradient.
  std::vector<at::Tensor> results(const kernels::KernelSet* set) {
    const KernelOverride choice(set);
    const at::Tensor output = forward();
    auto all = torch::autograd::grad({(output * golden_tensor("p", output.sizes())).sum()}, leaves);
    all.insert(all.begin(), output.detach());
    return all;
  }
};

int64_t up_to(int64_t most) {
  return *rc::gen::resize(100, rc::gen::inRange<int64_t>(1, most + 1));
}

TEST(TransformerBlock, FusedEqualsComposed) {
  EXPECT_TRUE(rc::check([] {
    Problem problem{.samples = up_to(3),
                    .tokens = up_to(12) == 1 ? 250 + up_to(30) : up_to(70),
                    .heads = up_to(3),
                    .head_width = 3 + up_to(up_to(4) == 1 ? 80 : 16),
                    .hidden = up_to(90),
                    .type = at::kDouble};
    const auto expected = problem.results(nullptr);
    const auto sets = testing::tested_kernel_sets();
    const kernels::KernelSet* set = sets[up_to(std::ssize(sets)) - 1];
    problem.type = *rc::gen::element(at::kFloat, at::kDouble);
    const auto actual = problem.results(set);
    for (size_t i = 0; i < expected.size(); ++i) {
      RC_ASSERT(relative_error(actual[i], expected[i]) <
                (problem.type == at::kFloat ? 1e-4 : 1e-11));
    }
  }));
}

TEST(TransformerBlock, SurvivesSaturatedScoresAndKeepsNan) {
  Problem problem{.type = at::kDouble, .spread = 8};
  const auto expected = problem.results(nullptr);
  const auto actual = problem.results(usable_kernel_sets().back());
  for (size_t i = 0; i < expected.size(); ++i) {
    EXPECT_LT(relative_error(actual[i], expected[i]), 1e-9) << i;
  }
  problem.leaves[0].detach()[1][0][0] = std::nan("");
  const at::Tensor output = problem.block(problem.leaves[0], problem.leaves[1]);
  EXPECT_TRUE(output[1].isnan().all().item<bool>());
  EXPECT_TRUE(output[0].equal(actual[0][0]));
}

TEST(TransformerBlock, BitsDependOnNeitherThreadsNorAutograd) {
  Problem problem{.samples = 5};
  const int before = at::get_num_threads();
  at::set_num_threads(3);
  const auto shared = problem.results(usable_kernel_sets().back());
  at::set_num_threads(1);
  const auto alone = problem.results(usable_kernel_sets().back());
  at::set_num_threads(before);
  for (size_t i = 0; i < alone.size(); ++i) EXPECT_TRUE(alone[i].equal(shared[i])) << i;
  const c10::NoGradGuard no_grad;
  EXPECT_TRUE(problem.forward().equal(alone[0]));
}

TEST(TransformerBlock, WritesIntoOfferedBuffersAndSkipsFrozenLayers) {
  Problem problem;
  const auto expected = problem.results(usable_kernel_sets().back());
  const std::vector<at::Tensor>& leaves = problem.leaves;
  for (const size_t frozen : {2, 3, 5}) leaves[frozen].requires_grad_(false);
  const at::Tensor buffer = at::empty_like(leaves[4]);
  offer_gradient_buffer(leaves[4], buffer);
  const at::Tensor output = problem.block(leaves[0], leaves[1]);
  (output * golden_tensor("p", output.sizes())).sum().backward();
  EXPECT_EQ(leaves[4].grad().data_ptr(), buffer.data_ptr());
  for (size_t i = 0; i < leaves.size(); ++i) {
    const at::Tensor& gradient = leaves[i].grad();
    EXPECT_TRUE(leaves[i].requires_grad() ? gradient.equal(expected[i + 1]) : !gradient.defined());
  }
}

}  // namespace
}  // namespace lockstep::transformer_tests
