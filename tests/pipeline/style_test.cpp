// The injectors and losses of style transfer, on cases small enough to work out by hand.

#include "pipeline/injector_rig.h"
#include "pipeline/loss_bench.h"

namespace lockstep::testing {
namespace {

using loss_tests::doubles;
using loss_tests::LossBench;
using ::testing::ElementsAre;

TEST(DistributionLoss, IgnoresWhereValuesAreAndTeachesBothSides) {
  LossBench bench;
  const at::Tensor fake = doubles({3, 1, 2, 0, 0, 5}, {1, 2, 3}).requires_grad_();
  const at::Tensor real = doubles({1, 2, 6, 2, 0, 0}, {1, 2, 3}).requires_grad_();
  bench.set(Values{fake, fake}, Values{real, fake.flip(2)});
  const at::Tensor loss = bench.compare("distribution");
  EXPECT_DOUBLE_EQ(loss.item<double>(), (9.0 + 9.0) / 6);
  loss.backward();
  EXPECT_THAT(elements(fake.grad()), ElementsAre(-1, 0, 0, 0, 0, 1));
  EXPECT_THAT(elements(real.grad()), ElementsAre(0, 0, 1, -1, 0, 0));

  bench.set(fake, real);
  bench.network = [](const Values& x) { return Values{x[0].tensor() * 2}; };
  EXPECT_DOUBLE_EQ(bench.compared("distribution", "network = 'twice'"), 12);
  EXPECT_INPUT_ERROR(bench.compare("distribution", "network = 'n', sorted = true"),
                     "remove 'sorted'");
  bench.set(fake, real.narrow(2, 0, 2));
  EXPECT_INPUT_ERROR(bench.compare("distribution"), "must have the same shape");
}

TEST(ContrastLoss, SumsEachSamplesRatio) {
  LossBench bench;
  bench.set(doubles({0, 0, 4, 2}, {2, 1, 2}), doubles({1, 1, 2, 2}, {2, 1, 2}));
  bench.state.set("n", at::tensor({1L, 0L}));
  EXPECT_DOUBLE_EQ(bench.compared("contrast", "negatives = 'n'"), 1.0 / 4 + 2.0 / 5);
  bench.state.set("n", at::tensor({1L}));
  EXPECT_INPUT_ERROR(bench.compare("contrast", "negatives = 'n'"), "must be int64 [2]");
  EXPECT_INPUT_ERROR(
      bench.compute("type = 'contrast', fake = ['a', 'b'], real = 'c', negatives = 'n'"),
      "each of the 2");
}

TEST(NearestOther, ChoosesTheClosestOtherSampleAndTheFirstOfEquals) {
  const std::string table = "type = 'nearest_other', fake = 'a', real = 'b', out = 'n'";
  const at::Tensor x = doubles({0, 4, 2, 3}, {4, 1});
  EXPECT_THAT(elements(inject(table, state_holding({{"a", x}, {"b", x}})).tensor("n")),
              ElementsAre(2, 3, 3, 1));

  const State alone = state_holding({{"a", x.narrow(0, 0, 1)}, {"b", x.narrow(0, 1, 1)}});
  EXPECT_INPUT_ERROR(inject(table, alone), "set run.micro_batch to 2 or more");
  EXPECT_THAT(elements(inject(table, alone, {.training = false}).tensor("n")), ElementsAre(0));
}

TEST(PairTable, PutsEachPairUnderItsHeadings) {
  State state = state_holding(
      {{"a", doubles({10, 20}, {2, 1, 1, 1})}, {"b", doubles({1, 2, 3}, {3, 1, 1, 1})}});
  state.set("code", Values{state.at("a"), int64_t{7}});
  state = inject("type = 'every_pair', in = ['code', 'b'], out = ['codes', 'bs']", state);
  EXPECT_EQ(state.at("codes").list()[1].integer(), 7);
  state = inject("type = 'list_item', in = 'codes', index = 0, out = 'as'", state);
  state.set("sums", state.tensor("as") + state.tensor("bs"));
  state = inject("type = 'pair_table', in = 'sums', rows = 'a', columns = 'b', out = 'y'", state);
  EXPECT_THAT(state.tensor("y").sizes(), ElementsAre(1, 1, 3, 4));
  EXPECT_THAT(elements(state.tensor("y")), ElementsAre(0, 1, 2, 3, 10, 11, 12, 13, 20, 21, 22, 23));
  EXPECT_INPUT_ERROR(inject("type = 'list_item', in = 'codes', index = 2, out = 'x'", state),
                     "counts from 0");
}

}  // namespace
}  // namespace lockstep::testing
