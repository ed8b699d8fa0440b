#include "injector_rig.h"
#include "pipeline/padding_tracer.h"

namespace lockstep::testing {
namespace {

using ::testing::ElementsAre;

State padded_state(const at::Tensor& x, const std::vector<int64_t>& lengths) {
  State state = state_holding({{"x", x}});
  state.set_padding("x", {x.dim() - 1, at::tensor(lengths), x.size(-1)});
  return state;
}

// The true lengths along `dim` of what `make` gives for clips of 10 and 24, padded to 24.
std::vector<double> traced_lengths(const std::function<at::Tensor(const at::Tensor&)>& make,
                                   int64_t dim) {
  const State inputs = padded_state(numbered({2, 3, 24}), {10, 24});
  const at::Tensor result = make(inputs.tensor("x"));
  const Paddings found =
      PaddingTracer().trace("maker", "'y'", inputs, result,
                            [&](const State& sample) { return make(sample.tensor("x")); });
  return found[0].empty() ? std::vector<double>() : elements(found[0].lengths_along(result, dim));
}

TEST(PaddingTracer, FollowsTheTensorsOfADict) {
  const at::Tensor x = numbered({2, 3, 24});
  State inputs = state_holding({{"batch", Value::Dict{{"name", "clips"}, {"x", x}}}});
  inputs.defer_paddings("batch", [] { return Paddings{Padding(2, at::tensor({10, 24}), 24)}; });
  const auto make = [](const State& state) -> Value {
    const at::Tensor clips = state.at("batch").dict().at(1).second.tensor();
    return Value::Dict{{"pooled", clips.sum(2)}, {"strided", clips.unfold(2, 4, 4).sum(3)}};
  };
  const Value result = make(inputs);
  const Paddings found = PaddingTracer().trace("maker", "'y'", inputs, result, make);
  EXPECT_TRUE(found.at(0).empty());
  EXPECT_THAT(elements(found.at(1).lengths_along(result.tensors()[1], 2)), ElementsAre(2, 6));
}

TEST(PaddingTracer, FindsWhatEachSampleGivesAlone) {
  const auto strided = [](const at::Tensor& x) { return x.unfold(2, 4, 4).sum(3); };
  EXPECT_THAT(traced_lengths(strided, 2), ElementsAre(2, 6));
  EXPECT_THAT(traced_lengths([](const at::Tensor& x) { return x.mT(); }, 1), ElementsAre(10, 24));
  EXPECT_THAT(traced_lengths([](const at::Tensor& x) { return x.sum(1).squeeze(); }, 1),
              ElementsAre(10, 24));
  // An embedding has no padding, even where it is as long as the clips.
  EXPECT_THAT(traced_lengths([](const at::Tensor& x) { return x.sum(2).repeat({1, 8}); }, 1),
              ElementsAre());
  const auto needs_eighths = [&](const at::Tensor& x) {
    if (x.size(2) % 8 != 0) fail_input("the length must divide by 8");
    return strided(x);
  };
  EXPECT_THAT(traced_lengths(needs_eighths, 2), ElementsAre(4, 6));
}

TEST(PaddingTracer, IsNotMisledByAsManyClassesAsPaddedFrames) {
  const auto scores = [](const at::Tensor& x) {
    return x.unfold(2, 2, 2).sum(3).mT().repeat({1, 1, 8});
  };
  EXPECT_THAT(traced_lengths(scores, 1), ElementsAre(5, 12));
  EXPECT_THAT(traced_lengths(scores, 2), ElementsAre(24, 24));
  EXPECT_THAT(traced_lengths([](const at::Tensor& x) { return x.repeat({1, 2, 1}); }, 2),
              ElementsAre(10, 24));
}

TEST(PaddingTracer, GivesEachSampleItsOwnText) {
  State inputs = padded_state(numbered({3, 1, 24}), {10, 24, 24});
  inputs.set("text", Values{"one", "zero", "seventeen"});
  const auto tokens = [](const State& state) -> Value {
    int64_t most = 0;
    for (const Value& text : state.at("text").list())
      most = std::max<int64_t>(most, std::ssize(text.string()));
    return at::zeros({std::ssize(state.at("text").list()), most});
  };
  const Value result = tokens(inputs);
  const Paddings found = PaddingTracer().trace("maker", "'y'", inputs, result, tokens);
  EXPECT_THAT(elements(found.at(0).lengths_along(result.tensor(), 1)), ElementsAre(3, 4, 9));
}

TEST(PaddingTracer, RefusesAResultWhoseSamplesAreMixed) {
  EXPECT_INPUT_ERROR(traced_lengths([](const at::Tensor& x) { return x.flatten(); }, 0),
                     "first dimension has the 2 samples");
  EXPECT_INPUT_ERROR(traced_lengths([](const at::Tensor& x) { return x.movedim(2, 0); }, 0),
                     "first dimension has the 2 samples");
}

TEST(PaddedInjectors, StatisticsLeavePaddingOut) {
  const auto standardise = injector("type = 'frequency_bin_normalize', in = 'x', out = 'y'");
  // The true values are 0, and 3, 4 and 5.
  EXPECT_THAT(elements(standardise->measure(padded_state(numbered({2, 1, 3}), {1, 3}))),
              ElementsAre(4, 12, 50));
}

TEST(PaddedInjectors, AClipHasTheMelThatItHasAlone) {
  const std::string mel = "type = 'mel_spectrogram'";
  const at::Tensor x = golden_tensor("x", {2, 1, 4000}).to(at::kDouble);
  const State state = inject(mel + ", in = 'x', out = 'y'", padded_state(x, {1500, 3900}));
  for (const auto& [b, length] : {std::pair{0, 1500}, {1, 3900}}) {
    const at::Tensor alone = inject_one(mel, x.narrow(0, b, 1).narrow(2, 0, length));
    const at::Tensor own = state.padding("y").crop(state.tensor("y"), b);
    ASSERT_EQ(own.sizes(), alone.sizes());
    EXPECT_TRUE(own.allclose(alone));
  }
}

TEST(PaddedInjectors, CropsAndShiftsStayInsideTheTruePart) {
  const State clips = padded_state(numbered({1, 1, 30}).repeat({200, 1, 1}), std::vector(200, 9L));
  const State pictures =
      padded_state(numbered({1, 1, 1, 30}).repeat({200, 1, 30, 1}), std::vector(200, 9L));
  const auto largest = [](const std::string& table, const State& state) {
    return inject("in = 'x', out = 'y', " + table, state).tensor("y").max().item<double>();
  };
  EXPECT_EQ(largest("type = 'random_audio_crop', crop_size = 4", clips), 8);
  EXPECT_EQ(largest("type = 'random_crop', dim_out = 4, mode = 'nearest'", pictures), 8);
  for (const std::string fill : {"zero", "wrap", "reflect"})
    EXPECT_EQ(largest("type = 'random_shift', max_shift = 5, fill = '" + fill + "'", clips), 8);
}

TEST(PaddedInjectors, LengthsFollowTheirSamples) {
  State state = padded_state(numbered({3, 6}), {1, 2, 6});
  state.set("whole", numbered({3, 6}));
  const auto lengths = [&](const std::string& table) {
    const auto made = injector("out = 'y', " + table);
    made->run(state, {});
    return elements(state.padding("y").lengths_along(state.tensor("y"), 1));
  };
  EXPECT_THAT(lengths("type = 'batch_rotate', in = 'x'"), ElementsAre(6, 1, 2));
  const auto mixed = lengths("type = 'mix_and_label', in = ['x', 'whole'], out_labels = 'l'");
  EXPECT_EQ(mixed, elements(at::where(state.tensor("l") == 0, at::tensor({1, 2, 6}), 6)));
  const std::string join = "type = 'concatenate', dim = 1, in = ";
  EXPECT_THAT(lengths(join + "['whole', 'x']"), ElementsAre(7, 8, 12));
  EXPECT_INPUT_ERROR(lengths(join + "['x', 'whole']"), "in its middle");
}

}  // namespace
}  // namespace lockstep::testing
