#include "comm/reducer.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include <numbers>
#include <numeric>
#include <random>

#include "comm/buckets.h"
#include "comm/late_communicator.h"
#include "core/tensor/gradient_buffer.h"
#include "support/files.h"
#include "support/ranks.h"

namespace lockstep {
namespace {

using testing::LateCommunicator;
using testing::world;
using Tensors = std::vector<at::Tensor>;
// The loss of one micro-batch: the same function on every rank.
using LossOf = std::function<at::Tensor(int64_t)>;

at::Tensor seeded(int64_t seed, at::IntArrayRef shape, at::ScalarType type = at::kFloat) {
  at::manual_seed(seed);
  return at::randn(shape, type);
}

at::Tensor new_leaf(int64_t seed, at::IntArrayRef shape, at::ScalarType type = at::kFloat) {
  return seeded(seed, shape, type).requires_grad_();
}

NamedTensors named(const Tensors& leaves) {
  NamedTensors result;
  for (const at::Tensor& leaf : leaves) result.push_back({std::to_string(result.size()), leaf});
  return result;
}

Tensors reduce(Reducer& reducer, int64_t count, const LossOf& loss_of) {
  const Range mine = partition(count, world().rank(), world().size());
  for (int64_t i = mine.begin; i < mine.end; ++i) reducer.backward(loss_of(i));
  return reducer.finish();
}

// The oracle: plain autograd in one process, added along the tree.
Tensors tree_sum(const Tensors& leaves, int64_t begin, int64_t end, const LossOf& loss_of) {
  if (end - begin == 1) {
    const at::Tensor loss = loss_of(begin);
    if (!loss.defined() || !loss.requires_grad()) return Tensors(leaves.size());
    return torch::autograd::grad({loss}, leaves, {}, false, false, true);
  }
  const int64_t middle = (begin + end + 1) / 2;
  Tensors sum = tree_sum(leaves, begin, middle, loss_of);
  const Tensors right = tree_sum(leaves, middle, end, loss_of);
  for (size_t i = 0; i < sum.size(); ++i) {
    if (right[i].defined()) sum[i] = sum[i].defined() ? sum[i] + right[i] : right[i];
  }
  return sum;
}

std::string bits_of(const Tensors& tensors) {
  std::string bits;
  for (const at::Tensor& tensor : tensors) {
    if (!tensor.defined()) continue;
    bits.append(static_cast<const char*>(tensor.contiguous().const_data_ptr()), tensor.nbytes());
  }
  return bits;
}

// One step against the oracle. It leaves NaN in the buckets, as a caller may.
std::string check_step(Reducer& reducer, const Tensors& leaves, int64_t count, bool exact,
                       const LossOf& loss_of) {
  const Tensors actual = reduce(reducer, count, loss_of);
  const Tensors sums = tree_sum(leaves, 0, count, loss_of);
  for (size_t i = 0; i < leaves.size(); ++i) {
    EXPECT_FALSE(leaves[i].grad().defined()) << "leaf " << i;
    EXPECT_EQ(actual[i].defined(), sums[i].defined()) << "leaf " << i;
    if (!actual[i].defined() || !sums[i].defined()) continue;
    const at::Tensor mean = sums[i] / count;
    const double tolerance = mean.scalar_type() == at::kDouble ? 1e-12 : 1e-5;
    EXPECT_TRUE(actual[i].is_contiguous() && actual[i].sizes() == leaves[i].sizes());
    EXPECT_TRUE(exact ? bits_of({actual[i]}) == bits_of({mean})
                      : at::allclose(actual[i], mean, tolerance, tolerance))
        << "leaf " << i << " of " << count << " micro-batches";
  }
  std::string bits = bits_of(actual);
  for (const std::string& theirs : world().all_gather(bits)) EXPECT_TRUE(theirs == bits);
  for (const at::Tensor& gradient : actual) {
    if (gradient.defined()) gradient.fill_(NAN);
  }
  return bits;
}

// Every test runs in both modes, on the real communicator and on the late one.
class Reducing : public ::testing::TestWithParam<std::tuple<bool, bool>> {
 protected:
  bool exact() const { return std::get<0>(GetParam()); }
  Reducer make(const Tensors& leaves, int64_t count, int64_t bucket_bytes = 256) {
    return {
        std::get<1>(GetParam()) ? late_ : world(), named(leaves), {count, bucket_bytes, exact()}};
  }
  void TearDown() override { EXPECT_EQ(late_.writes_in_flight, 0); }

 private:
  LateCommunicator late_{world()};
};

INSTANTIATE_TEST_SUITE_P(Modes, Reducing, ::testing::Combine(::testing::Bool(), ::testing::Bool()),
                         [](const auto& info) {
                           return fmt::format("{}{}",
                                              std::get<0>(info.param) ? "Exact" : "Ordinary",
                                              std::get<1>(info.param) ? "Late" : "");
                         });

// Under PyTorch 1.0's DataParallel, the unused upsampler made ActNorm's gradient vanish.
TEST_P(Reducing, ActNormBesideAnUnusedUpsampler) {
  constexpr int64_t kCount = 12;
  const at::Tensor x = seeded(1, {kCount, 1, 512}, at::kDouble) * 3 + 1;
  const at::Tensor condition = seeded(2, {kCount, 1, 40, 32}, at::kDouble);
  const at::Tensor shift = (-x.mean()).view({1, 1, 1}).requires_grad_();
  const at::Tensor scale = x.std().reciprocal().view({1, 1, 1}).requires_grad_();
  const at::Tensor v = new_leaf(3, {1, 1, 3, 32}, at::kDouble);
  const at::Tensor g = new_leaf(4, {1, 1, 1, 1}, at::kDouble);
  const at::Tensor bias = new_leaf(5, {1}, at::kDouble);
  const LossOf loss_of = [&](int64_t i) {
    const at::Tensor upsampled = at::conv_transpose2d(
        condition.narrow(0, i, 1), at::_weight_norm(v, g, 0), bias, {1, 16}, {1, 8});
    EXPECT_EQ(upsampled.size(3), 512);
    const at::Tensor y = scale * (x.narrow(0, i, 1) + shift);
    return 0.5 * (y.square() + std::log(2 * std::numbers::pi)).mean() - scale.abs().log().mean();
  };
  const Tensors leaves = {shift, scale, v, g, bias};
  Reducer reducer = make(leaves, kCount);
  for (int step = 0; step < 2; ++step) check_step(reducer, leaves, kCount, exact(), loss_of);
  const Tensors gradients = reduce(reducer, kCount, loss_of);
  EXPECT_NEAR(gradients[1].item<double>(), -1 / (x.numel() * scale.item<double>()), 1e-12);
}

TEST_P(Reducing, ABranchOnOneRankGetsTheMeanOverAll) {
  const int64_t count = 2 * world().size();
  const Tensors leaves = {new_leaf(1, {5}), new_leaf(2, {300})};
  Reducer reducer = make(leaves, count);
  for (const int64_t chosen : {count - 1, int64_t{0}, count - 2}) {
    const Tensors gradients = reduce(reducer, count, [&](int64_t i) {
      return i == chosen ? leaves[0].sum() + 6 * leaves[1].sum() : leaves[0].sum();
    });
    EXPECT_TRUE(at::allclose(gradients[0], at::ones({5})));
    EXPECT_TRUE(at::allclose(gradients[1], at::full({300}, 6.0 / count)));
  }
}

// Terms of very different sizes, so that any other order of additions shows in the bits. Leaves
// come and go between micro-batches and steps, and some gradients are all -0.0.
TEST_P(Reducing, MatchesOneProcessWhileLeavesComeAndGo) {
  Tensors leaves;
  for (const int64_t size : {1, 70, 0, 33, 1000, 16, 5, 129}) {
    leaves.push_back(new_leaf(size, {size}, leaves.size() % 3 == 1 ? at::kDouble : at::kFloat));
  }
  for (const int64_t count : {4, 7, 12}) {
    if (count < world().size()) continue;
    Reducer reducer = make(leaves, count);
    for (int64_t step = 0; step < 5; ++step) {
      check_step(reducer, leaves, count, exact(), [&](int64_t i) {
        if (step == 3 || (step + i) % 7 == 5) return i % 2 == 0 ? at::Tensor() : at::ones({});
        at::Tensor loss = (leaves[0] * -0.0).sum();
        for (int64_t k = 1; k < std::ssize(leaves); ++k) {
          if (k > 3 + step || (k * 5 + i * 3 + step) % 4 == 0) continue;
          const at::Tensor noise = seeded(i * 100 + k, leaves[k].sizes());
          loss = loss + (leaves[k] * noise * std::pow(3.0, -i % 5)).sum();
        }
        return loss;
      });
    }
  }
}

// A resumed run has the first step's arrangement where the unbroken run has a later one.
TEST_P(Reducing, NoBitDependsOnTheBuckets) {
  const Tensors leaves = {new_leaf(1, {300'000}), new_leaf(2, {7}), new_leaf(3, {4000})};
  const LossOf loss_of = [&](int64_t i) {
    at::Tensor loss = at::zeros({});
    for (const int k : {1, 2, 0}) loss = loss + (leaves[k] * (i + 0.3)).sin().sum();
    return loss * 0.1;
  };
  std::set<std::string> results;
  for (const int64_t bucket_bytes : {1, 1 << 25}) {
    Reducer reducer = make(leaves, 7, bucket_bytes);
    for (int step = 0; step < 2; ++step) {
      results.insert(check_step(reducer, leaves, 7, exact(), loss_of));
    }
  }
  EXPECT_EQ(results.size(), 1);
}

TEST_P(Reducing, TwoReducersShareLeavesAndAGradientPenaltyWorks) {
  const at::Tensor shared = new_leaf(1, {6, 6}, at::kDouble);
  const at::Tensor critic = new_leaf(2, {6}, at::kDouble);
  const at::Tensor maker = new_leaf(3, {6}, at::kDouble);
  const LossOf loss_of = [&](int64_t i) {
    const at::Tensor x = maker * seeded(i, {6}, at::kDouble);
    const at::Tensor score = at::mv(shared.t(), x).tanh().dot(critic);
    return score + torch::autograd::grad({score}, {x}, {}, true, true)[0].square().sum();
  };
  Reducer first = make({shared, critic}, 5);
  Reducer second = make({maker, shared}, 5);
  for (int step = 0; step < 2; ++step) {
    check_step(first, {shared, critic}, 5, exact(), loss_of);
    EXPECT_FALSE(maker.grad().defined());
    check_step(second, {maker, shared}, 5, exact(), loss_of);
    EXPECT_FALSE(critic.grad().defined());
  }
}

// factor * sum(weight), with a backward kernel that follows Note [gradients in place].
struct InPlaceSum : torch::autograd::Function<InPlaceSum> {
  static inline std::vector<const void*> written;

  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& weight,
                            double factor) {
    context->save_for_backward({weight});
    context->saved_data["factor"] = factor;
    return weight.sum() * factor;
  }
  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& gradients) {
    const at::Tensor buffer = gradient_buffer(context->get_saved_variables()[0]);
    written.push_back(buffer.const_data_ptr());
    return {buffer.fill_(gradients[0] * context->saved_data["factor"].toDouble()), at::Tensor()};
  }
};

TEST_P(Reducing, KernelsWriteStraightIntoTheBuckets) {
  const Tensors leaves = {new_leaf(1, {40}), new_leaf(2, {3, 9})};
  Reducer reducer = make(leaves, 12);
  for (int step = 0; step < 2; ++step) {
    check_step(reducer, leaves, 12, exact(), [&](int64_t i) {
      return InPlaceSum::apply(leaves[0], 0.1 + i) + InPlaceSum::apply(leaves[1], 0.7 * i) +
             InPlaceSum::apply(leaves[1], 0.3);
    });
  }
  InPlaceSum::written.clear();
  const Tensors gradients =
      reduce(reducer, 12, [&](int64_t) { return InPlaceSum::apply(leaves[0], 1.0); });
  EXPECT_EQ(InPlaceSum::written[0], gradients[0].const_data_ptr());
}

// Leaves of random sizes and types, of which each micro-batch of each step uses some.
struct RandomModel {
  explicit RandomModel(unsigned seed) : random(seed) {
    for (int64_t leaf = 0, count = 1 + below(12); leaf < count; ++leaf) {
      const int64_t size = below(8) == 0 ? below(200'000) : below(100);
      leaves.push_back(new_leaf(leaf, {size}, below(5) == 0 ? at::kDouble : at::kFloat));
      owners.push_back(static_cast<int>(below(world().size())));
    }
    options = {.micro_batches = world().size() + below(6), .bucket_bytes = int64_t{1} << below(22)};
  }
  int64_t below(int64_t limit) { return static_cast<int64_t>(random() % limit); }

  Tensors step(Reducer& reducer, int64_t number) const {
    return reduce(reducer, options.micro_batches, [&](int64_t i) {
      at::Tensor loss = at::zeros({});
      for (int64_t k = 0; k < std::ssize(leaves); ++k) {
        if (k % 4 > number + 1 || (k + i + number) % 3 == 0) continue;
        loss = loss + (leaves[k].square() * std::pow(3.0, -i % 5)).sum();
      }
      return loss;
    });
  }

  std::mt19937 random;
  Tensors leaves;
  std::vector<int> owners;
  ReducerOptions options;
};

TEST(Reducer, AnOwnerGetsTheBitsThatEveryRankGetsWithoutOwners) {
  for (unsigned seed = 0; seed < 12; ++seed) {
    RandomModel model(seed);
    model.options.exact = seed % 3 == 0;
    model.options.compress = seed % 3 == 1;
    Reducer whole(world(), named(model.leaves), model.options);
    model.options.owners = model.owners;
    LateCommunicator late(world());
    Reducer sharded(seed % 2 == 0 ? late : world(), named(model.leaves), model.options);
    for (int64_t step = 0; step < 3; ++step) {
      const Tensors expected = model.step(whole, step);
      const Tensors actual = model.step(sharded, step);
      for (size_t i = 0; i < actual.size(); ++i) {
        EXPECT_EQ(actual[i].defined(), expected[i].defined()) << "seed " << seed;
        if (model.owners[i] != world().rank()) continue;
        EXPECT_TRUE(bits_of({actual[i]}) == bits_of({expected[i]})) << "seed " << seed;
      }
    }
    EXPECT_EQ(late.writes_in_flight, 0);
  }
}

TEST(Reducer, CompressedMeansAreCloseAndTheSameOnEveryRankWithAnyBuckets) {
  for (unsigned seed = 20; seed < 26; ++seed) {
    RandomModel model(seed);
    Reducer plain(world(), named(model.leaves), model.options);
    model.options.compress = true;
    Reducer compressed(world(), named(model.leaves), model.options);
    model.options.bucket_bytes = 1000;
    Reducer other(world(), named(model.leaves), model.options);
    for (int64_t step = 0; step < 2; ++step) {
      const Tensors expected = model.step(plain, step);
      const Tensors actual = model.step(compressed, step);
      const std::string bits = bits_of(actual);
      EXPECT_TRUE(bits_of(model.step(other, step)) == bits) << "seed " << seed;
      for (const std::string& theirs : world().all_gather(bits)) EXPECT_TRUE(theirs == bits);
      for (size_t i = 0; i < actual.size(); ++i) {
        if (!expected[i].defined()) continue;
        // The terms have one sign, so two roundings of 2^-8 each are all the error.
        const bool rounded = actual[i].scalar_type() == at::kFloat;
        EXPECT_TRUE(at::allclose(actual[i], expected[i], rounded ? 0.0079 : 0, 0));
        EXPECT_TRUE(!rounded || at::equal(actual[i], actual[i].to(at::kBFloat16).to(at::kFloat)));
      }
    }
  }
}

TEST(Reducer, LaunchesMostBytesDuringTheBackwardPassAndNeverSendsIdleLeaves) {
  constexpr int64_t kLayers = 16;
  constexpr int64_t kLayerBytes = 32 * 32 * 4;
  // Listed against the order of use, with an unused leaf after each.
  Tensors leaves;
  for (int64_t i = 0; i < 2 * kLayers; ++i) leaves.push_back(new_leaf(i, {32, 32}));
  for (const int mode : {0, 1, 2}) {
    LateCommunicator late(world());
    ReducerOptions options{2 * world().size(), kLayerBytes, mode == 1};
    for (int i = 0; i < 2 * kLayers && mode == 2; ++i)
      options.owners.push_back(i / 2 % world().size());
    Reducer reducer(late, named(leaves), options);
    int64_t launched_before_first_layer = 0;
    for (int step = 0; step < 3; ++step) {
      late.bytes_launched = 0;
      reduce(reducer, 2 * world().size(), [&](int64_t i) {
        at::Tensor x = seeded(i, {32});
        for (int64_t layer = 0; layer < kLayers; ++layer) {
          // The last step leaves out a layer that had a gradient before.
          if (step == 2 && layer == kLayers - 1) continue;
          x = at::mv(leaves[2 * (kLayers - 1 - layer)], x).tanh();
          if (layer > 0) continue;
          x.register_hook(
              [&](const at::Tensor&) { launched_before_first_layer = late.bytes_launched; });
        }
        return x.sum();
      });
      if (step == 0) continue;
      EXPECT_EQ(late.bytes_launched, kLayers * kLayerBytes);
      EXPECT_EQ(launched_before_first_layer, (kLayers - 1) * kLayerBytes);
    }
  }
}

TEST(Reducer, TheLastBucketsShrink) {
  const Tensors leaves = at::empty({64, 256}).unbind();  // Of 1 KiB each.
  BucketMemory memory(named(leaves), 1, 16 << 10, {}, 1);
  std::vector<int> order(leaves.size());
  std::iota(order.begin(), order.end(), 0);
  std::vector<size_t> sizes;
  for (const Bucket& bucket : memory.place(order)) sizes.push_back(bucket.leaves.size());
  EXPECT_EQ(sizes, (std::vector<size_t>{13, 11, 8, 7, 5, 4, 4, 3, 2, 2, 1, 1, 1, 1, 1}));
}

TEST(Reducer, RefusesMisuse) {
  const NamedTensors leaves = named({new_leaf(1, {2})});
  EXPECT_INPUT_ERROR(Reducer(world(), leaves, {.micro_batches = world().size() - 1}),
                     "lower run.micro_batch or use fewer ranks");
  EXPECT_INPUT_ERROR(Reducer(world(), {{"w", at::ones({2}, at::kHalf)}}, {world().size()}),
                     "must be float32 or float64");
  const int size = world().size();
  EXPECT_THROW(Reducer(world(), leaves, {.micro_batches = size, .exact = true, .compress = true}),
               Error);
  EXPECT_THROW(Reducer(world(), leaves, {.micro_batches = size, .owners = {size}}), Error);
  EXPECT_THROW(Reducer(world(), leaves, {.micro_batches = size, .owners = {0, 0}}), Error);
  Reducer reducer(world(), leaves, {world().size()});
  EXPECT_THROW(reducer.finish(), Error);
  reducer.backward({});
  EXPECT_THROW(reducer.backward({}), Error);
  EXPECT_FALSE(reducer.finish()[0].defined());
}

}  // namespace
}  // namespace lockstep
