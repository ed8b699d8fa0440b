// Injectors that call networks or other injectors, and the options that they are built from.

#include <ATen/core/grad_mode.h>

#include "pipeline/arguments.h"
#include "pipeline/injector_rig.h"

namespace lockstep::testing {
namespace {

using ::testing::ElementsAre;
using NamedValues = std::map<std::string, Value>;

template <class T>
T option_written_as(const std::string& text) {
  return from_toml<std::map<std::string, T>>("value = " + text).at("value");
}

TEST(ScalarOption, RampsRiseAsWellAsFallAndStartAtStepZero) {
  const auto ramp = option_written_as<Scalar>(
      "{type = 'linear_decay', initial_weight = 0, lower_bound = 1, steps = 10}");
  EXPECT_THAT((std::vector{ramp.at(0), ramp.at(5), ramp.at(10), ramp.at(20)}),
              ElementsAre(0, 0.5, 1, 1));
  const auto wave = option_written_as<Scalar>(
      "{type = 'sinusoidal', upper_weight = 3, lower_weight = 1, period = 4}");
  EXPECT_THAT((std::vector{wave.at(0), wave.at(2), wave.at(4'000'000'002)}), ElementsAre(3, 1, 1));
  EXPECT_EQ(wave.range().low, 1);
  EXPECT_EQ(option_written_as<Scalar>("2").at(99), 2);
}

TEST(ScalarOption, RefusesWhatHasNoValue) {
  EXPECT_INPUT_ERROR(option_written_as<Scalar>("'0.5'"), "without quotes");
  EXPECT_INPUT_ERROR(option_written_as<Scalar>("nan"), "finite");
  EXPECT_INPUT_ERROR(option_written_as<Scalar>("{type = 'linear'}"), "unknown scalar schedule");
  EXPECT_INPUT_ERROR(option_written_as<Scalar>(
                         "{type = 'linear_decay', initial_weight = 0, lower_bound = 1, steps = 0}"),
                     "steps: must be at least 1");
  EXPECT_INPUT_ERROR(option_written_as<Scalar>(
                         "{type = 'sinusoidal', upper_weight = 1, lower_weight = 0, period = 0}"),
                     "period: must be above 0");
}

TEST(ArgumentsOption, ResolvesKeysConstantsListsAndSchedules) {
  const auto arguments = option_written_as<Arguments>(
      "['a', 'None', 2, 0.5, true, ['b', [3]], {type = 'fixed', weight = 7}]");
  EXPECT_THAT(arguments.keys(), ElementsAre("a", "b"));
  const Values values = arguments.resolve(state_holding({{"a", at::ones({2})}, {"b", 1.5}}), 0);
  EXPECT_EQ(Value(values).describe(), "(float32 [2], none, 2, 0.5, true, (1.5, (3)), 7)");
  EXPECT_TRUE(values[2].is_integer());
  EXPECT_INPUT_ERROR(arguments.resolve({}, 0), "no key 'a'");
}

TEST(ArgumentsOption, AKeyThatHoldsAListIsOneArgument) {
  const State state = state_holding({{"pair", Values{1.0, 2.0}}});
  EXPECT_EQ(option_written_as<Arguments>("'pair'").resolve(state, 0).size(), 1);
  EXPECT_EQ(option_written_as<Arguments>("['pair']").resolve(state, 0).size(), 1);
}

TEST(ArgumentsOption, ResolvesStringsAndDicts) {
  const auto arguments = option_written_as<Arguments>(
      "[{string = 'a'}, {string = 'None'}, {dict = {}}, "
      "{dict = {z = 'b', type = {string = 'c'}, inner = {dict = {all = ['a', 1]}}}}]");
  EXPECT_THAT(arguments.keys(), ElementsAre("b", "a"));
  const Values values = arguments.resolve(state_holding({{"a", at::ones({2})}, {"b", 1.5}}), 0);
  EXPECT_EQ(Value(values).describe(),
            "('a', 'None', {}, {'z': 1.5, 'type': 'c', 'inner': {'all': (float32 [2], 1)}})");
}

TEST(ArgumentsOption, SaysHowToWriteAStringOrADict) {
  EXPECT_INPUT_ERROR(option_written_as<Argument>("{image = 'x'}"), "write a dict as { dict = {");
  EXPECT_INPUT_ERROR(option_written_as<Argument>("{dict = 'x'}"), "NAME = ARGUMENT");
  EXPECT_INPUT_ERROR(option_written_as<Argument>("{string = [1]}"), "value.string: must be");
}

// A network that hands back its arguments, and notes how it was called.
class CallInjector : public ::testing::Test {
 protected:
  State run(const std::string& options) {
    const auto echo = [&](const NetworkCall& call, Values arguments, const NamedValues& named) {
      call_ = call;
      named_ = named;
      recorded_graph_ = at::GradMode::is_enabled();
      return arguments;
    };
    return inject(options, state_holding({{"x", at::ones({2}).requires_grad_()}}), {.call = echo});
  }

  NetworkCall call_;
  NamedValues named_;
  bool recorded_graph_ = false;
};

TEST_F(CallInjector, BothNamesTakeEveryOptionAndDeclareTheirCall) {
  for (const std::string role : {"generator", "discriminator"}) {
    const std::string table = fmt::format(
        "type = '{0}', {0} = 'net', in = ['x', 3], out = ['y', 'n'], method = 'encode', "
        "args = {{heat = 0.5}}, ema = true, mode = 'eval'",
        role);
    EXPECT_EQ(run(table).at("n").integer(), 3);
    EXPECT_EQ(named_.at("heat").number(), 0.5);
    for (const NetworkCall& call : {call_, injector(table)->calls().at(0)}) {
      EXPECT_EQ(call.network + "." + call.method, "net.encode");
      EXPECT_TRUE(call.ema && call.eval);
    }
  }
}

TEST_F(CallInjector, ChecksTheNumberOfResults) {
  const std::string options = "type = 'generator', generator = 'net', ";
  EXPECT_INPUT_ERROR(run(options + "in = ['x', 1], out = ['y']"),
                     "net.forward gives 2 values, but 'out' names 1");
  EXPECT_INPUT_ERROR(run(options + "in = 'x', out = ['y', 'z']"), "gives 1 value, but");
  EXPECT_INPUT_ERROR(run(options + "out = 'y'"), "gives 0 values");
  EXPECT_EQ(run(options + "in = ['x', 1], out = 'y'").at("y").describe(), "(float32 [2], 1)");
  EXPECT_EQ(run(options + "in = 'x', out = 'y'").at("y").describe(), "float32 [2]");
}

TEST_F(CallInjector, PassesAndKeepsADictWhole) {
  const State state =
      run("type = 'generator', generator = 'net', in = {dict = {x = 'x'}}, out = 'y', "
          "args = {mode = {string = 'fast'}}, grad = false");
  EXPECT_EQ(named_.at("mode").string(), "fast");
  EXPECT_EQ(state.at("y").describe(), "{'x': float32 [2]}");
  EXPECT_FALSE(state.at("y").tensors().at(0).requires_grad());
}

TEST_F(CallInjector, GradControlsOnlyTheGraph) {
  const std::string options = "type = 'generator', generator = 'net', in = 'x', out = 'y'";
  EXPECT_TRUE(run(options).tensor("y").requires_grad());
  EXPECT_TRUE(recorded_graph_);
  EXPECT_FALSE(run(options + ", grad = false").tensor("y").requires_grad());
  EXPECT_FALSE(recorded_graph_ || call_.eval || call_.ema);
  const at::NoGradGuard validating;
  run(options);
  EXPECT_FALSE(recorded_graph_);
}

// Combines `video`, with a network that always gives the flow (dx, dy).
State combined_with_flow(const at::Tensor& video, double dx, double dy) {
  const auto flow = [&](const NetworkCall& call, Values arguments, const NamedValues& /*named*/) {
    const at::Tensor pair = arguments.at(0).tensor();
    EXPECT_EQ(call.network, "net");
    EXPECT_TRUE(pair.select(2, 0).equal(video.select(1, video.size(1) / 2)));
    const at::Tensor shift = at::tensor({dx, dy}, at::kDouble).view({1, 2, 1, 1});
    return Values{shift.expand({pair.size(0), 2, pair.size(3), pair.size(4)})};
  };
  return inject(
      "type = 'multi_frame_combiner', mode = 'combine', flow = 'net', in = 'x', out = 'y', "
      "in_hq = 'x', out_hq = 'hq'",
      state_holding({{"x", video}}), {.call = flow});
}

TEST(MultiFrameCombiner, PutsTheMiddleFrameFirstAndWarpsTheOthers) {
  const at::Tensor video = numbered({1, 3, 1, 2, 3}).requires_grad_();
  const State state = combined_with_flow(video, 0.5, -1);
  const at::Tensor first = at::tensor({0.5, 1.5, 2.0, 0.5, 1.5, 2.0}, at::kDouble).view({1, 2, 3});
  const at::Tensor expected = at::stack({video[0][1], first, first + 12});
  EXPECT_TRUE(state.tensor("y").allclose(expected.transpose(0, 1)));
  EXPECT_TRUE(state.tensor("y_flow_sample").allclose(expected));
  EXPECT_TRUE(state.tensor("hq").equal(video.select(1, 1)));
  state.tensor("y").sum().backward();
  EXPECT_THAT(elements(video.grad().sum({0, 2, 3, 4})), ElementsAre(0, 6, 0));
}

TEST(MultiFrameCombiner, WarpsAPictureOfOnePixel) {
  EXPECT_THAT(elements(combined_with_flow(numbered({1, 2, 1, 1, 1}) + 1, 3, 3).tensor("y")),
              ElementsAre(2, 1));
}

TEST(MultiFrameCombiner, EachModeNeedsOnlyItsOwnOptions) {
  const std::string options = "type = 'multi_frame_combiner', in = 'x', out = 'y', mode = ";
  EXPECT_INPUT_ERROR(injector(options + "'merge'"), "must be one of");
  EXPECT_INPUT_ERROR(injector(options + "'combine'"), "needs a flow network");
  EXPECT_INPUT_ERROR(injector(options + "'synthesize'"), "needs a number of frames");
  const std::string still = options + "'synthesize', frames = 3, in_hq = 'x', out_hq = 'hq'";
  EXPECT_TRUE(injector(still)->calls().empty());
  const at::Tensor x = numbered({1, 2, 2, 2});
  EXPECT_TRUE(inject(still, state_holding({{"x", x}})).tensor("hq").equal(x));
}

TEST(StepInterleave, RunsEachChildInItsTurn) {
  const auto turns = injector(
      "type = 'step_interleave', subinjectors = [{type = 'direct', in = 'a', out = 'y'}, "
      "{type = 'scheduled_scalar', out = 'y', scheduler = 9}, {type = 'direct', in = 'b', out = "
      "'y'}]");
  std::vector<double> seen;
  for (int64_t step = 0; step < 5; ++step) {
    State state = state_holding({{"a", 1.0}, {"b", 2.0}});
    turns->run(state, {.step = step});
    seen.push_back(state.at("y").number());
  }
  EXPECT_THAT(seen, ElementsAre(1, 9, 2, 1, 9));
  EXPECT_EQ(turns->period(), 3);
  EXPECT_THAT(turns->inputs(4), ElementsAre());
  EXPECT_THAT(turns->inputs(5), ElementsAre("b"));
}

TEST(StepInterleave, ChildrenMustAgreeOnTheirKeys) {
  EXPECT_INPUT_ERROR(injector("type = 'step_interleave', subinjectors = []"), "is empty");
  EXPECT_INPUT_ERROR(
      injector("type = 'step_interleave', subinjectors = [{type = 'direct', in = 'a', out = 'y'}, "
               "{type = 'direct', in = 'a', out = 'z'}]"),
      "one writes y and another z");
}

TEST(NestedInjectors, DeclareWhatTheirChildrenUse) {
  const auto nested = injector(
      "type = 'for_each', in = 'x', out = 'y', injector = {type = 'step_interleave', subinjectors "
      "= ["
      "{type = 'generator', generator = 'net', in = ['x', 'style'], out = 'y'}, "
      "{type = 'mel_spectrogram', in = 'x', out = 'y'}]}");
  EXPECT_THAT(nested->inputs(0), ElementsAre("x", "style"));
  EXPECT_THAT(nested->inputs(1), ElementsAre("x"));
  EXPECT_EQ(nested->period(), 2);
  EXPECT_EQ(nested->calls().at(0).network, "net");
  EXPECT_EQ(nested->sample_rate(), 22050);
  EXPECT_FALSE(nested->needs_statistics());
}

TEST(NestedInjectors, EachChildGetsItsOwnStatistics) {
  const auto nested = injector(
      "type = 'for_each', in = ['a', 'b'], out = 'y', injector = {type = 'step_interleave', "
      "subinjectors = [{type = 'frequency_bin_normalize', in = 'a', out = 'y'}, "
      "{type = 'frequency_bin_normalize', in = 'b', out = 'y'}]}");
  const at::Tensor a = numbered({2, 3, 4, 5});
  State state = state_holding({{"a", a}, {"b", a * 3 + 7}});
  ASSERT_TRUE(nested->needs_statistics());
  const std::map<std::string, at::Tensor> totals = {{"y", nested->measure(state)}};
  nested->set_statistics([&](const std::string& name) { return totals.at(name); });
  const auto [deviation, mean] = at::std_mean(a, {0, 1, 3}, /*unbiased=*/false, /*keepdim=*/true);
  for (const int64_t step : {0, 1}) {
    nested->run(state, {.step = step});
    EXPECT_TRUE(state.tensor("y").allclose((a - mean) / deviation));
  }
}

TEST(ForEach, TakesAnyDimensionAndNests) {
  const at::Tensor x = numbered({2, 3, 4, 5});
  EXPECT_TRUE(inject_one("type = 'for_each', dim = 0, injector = {type = 'batch_rotate'}", x)
                  .equal(x.roll(1, 1)));
  EXPECT_TRUE(inject_one("type = 'for_each', dim = -1, injector = {type = 'for_each', dim = 0, "
                         "injector = {type = 'grey'}}",
                         x)
                  .allclose(x.mean(2, true).expand_as(x)));
}

TEST(ForEach, KeepsSideOutputsAndCanGiveLists) {
  const std::string options =
      "type = 'for_each', in = 'x', out = 'y', injector = {type = 'image_patch', patch_size = 2}";
  const State video = state_holding({{"x", numbered({1, 2, 3, 4, 4})}});
  EXPECT_TRUE(inject(options, video)
                  .tensor("y_bottom_right")
                  .equal(video.tensor("x").slice(3, 2).slice(4, 2)));
  EXPECT_EQ(inject(options + ", aslist = true", video).at("y").describe(),
            "(float64 [1, 3, 2, 2], float64 [1, 3, 2, 2])");
}

TEST(ForEach, SlicesSeveralKeysAndChecksThem) {
  const std::string join =
      "type = 'for_each', in = ['a', 'b'], out = 'y', injector = {type = 'concatenate', dim = 1}";
  const at::Tensor a = numbered({2, 3, 4});
  EXPECT_TRUE(
      inject(join, state_holding({{"a", a}, {"b", -a}})).tensor("y").equal(at::cat({a, -a}, 2)));
  EXPECT_INPUT_ERROR(inject(join, state_holding({{"a", a}, {"b", numbered({2, 2, 4})}})),
                     "'b' must be of size 3 in dimension 1");
  EXPECT_INPUT_ERROR(inject_one("type = 'for_each', injector = {type = 'grey', in = 'z'}", a),
                     "never reads 'x'");
  EXPECT_INPUT_ERROR(inject_one("type = 'for_each', injector = {type = 'grey', out = 'z'}", a),
                     "never writes 'y'");
  EXPECT_INPUT_ERROR(inject_one("type = 'for_each', injector = {type = 'pad'}", a),
                     "injector: 'multiple' is missing");
}

}  // namespace
}  // namespace lockstep::testing
