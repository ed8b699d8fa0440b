// What every injector promises, checked on an example of each.

#include <set>

#include "core/tensor/noise.h"
#include "pipeline/injector_rig.h"
#include "support/device.h"

namespace lockstep::testing {
namespace {

enum class Draws : uint8_t { kNothing, kOnHost, kOnDevice };

struct InjectorExample {
  std::string type;
  std::string options;
  Draws draws = Draws::kNothing;

  std::shared_ptr<Injector> make() const { return injector("type = '" + type + "', " + options); }
};

const std::vector<InjectorExample> kInjectorExamples = {
    {"add_noise", "in = 'a', out = 'y', scale = 0.5", Draws::kOnDevice},
    {"add_noise", "in = 'a', out = 'y', scale = 'b', mode = 'uniform'", Draws::kOnDevice},
    {"audio_resample", "in = 'wave', out = 'y', input_sample_rate = 3, output_sample_rate = 2"},
    {"audio_resample",
     "in = 'wave', out = 'y', input_sample_rate = 22050, output_sample_rate = 22051"},
    {"batch_rotate", "in = 'a', out = 'y'"},
    {"characters", "in = 'text', out = 'y', alphabet = 'ab '"},
    {"concatenate", "in = ['a', 'b'], out = 'y', dim = -1"},
    {"constant", "like = 'a', out = 'y', value = 2"},
    {"ctc_decode", "in = 'scores', out = 'y', alphabet = 'a', class_dim = 1"},
    {"cutmix", "in = ['a', 'b'], out = ['y', 'z'], per_sample = true", Draws::kOnHost},
    {"decompose_dimension", "in = 'video', out = 'y', dim = 1"},
    {"denormalize", "in = 'a', out = 'y', shift = [1, 2, 3], scale = 2"},
    {"denoise", "denoiser = 'halve', in = 'a', sigma = 'levels', out = 'y'"},
    {"diffusion_noise", "in = 'a', out = 'y'", Draws::kOnDevice},
    {"direct", "in = 'a', out = 'y'"},
    {"discriminator", "discriminator = 'square', in = 'a', out = 'y'"},
    {"every_pair", "in = ['a', 'video'], out = ['y', 'z']"},
    {"for_each", "in = 'video', out = 'y', injector = {type = 'add_noise'}", Draws::kOnDevice},
    {"frequency_bin_denormalize", "in = 'wave', out = 'y', stats_file = [[1], [2]]"},
    {"frequency_bin_normalize", "in = 'wave', out = 'y', stats_file = [[1], [2]]"},
    {"generator", "generator = 'square', in = ['a', 1], args = {k = 'b'}, out = ['y']"},
    {"grey", "in = 'a', out = 'y', luma = true"},
    {"guidance_gradient", "prior = 'halve', in = 'a', out = 'y', draws = 2", Draws::kOnDevice},
    {"heun_sampler", "denoiser = 'halve', out = 'y', shape = [2, 3], churn = 1", Draws::kOnDevice},
    {"image_patch", "in = 'a', out = 'y', patch_size = 3, resize = 5"},
    {"indices_extractor", "in = 'a', out = ['y', 'g', 'z']"},
    {"interpolate", "in = 'a', out = 'y', size = [3, 4], mode = 'bicubic', antialias = true"},
    {"list_item", "in = 'a', out = 'y', index = 0"},
    {"margin_removal", "in = 'a', out = 'y', margin = 2, random_shift_max = 2", Draws::kOnHost},
    {"mel_spectrogram", "in = 'wave', out = 'y'"},
    {"mel_spectrogram", "in = 'wave', out = 'y', preset = 'hifigan'"},
    {"mel_spectrogram", "in = 'wave', out = 'y', preset = 'flowavenet'"},
    {"mix_and_label", "in = ['a', 'b'], out = 'y', out_labels = 'l'", Draws::kOnHost},
    {"mixup", "in = 'a', out = 'y', labels = 'levels', out_labels = 'l'", Draws::kOnHost},
    {"mixup", "in = 'a', out = 'y', cutmix_alpha = 1, per_sample = true", Draws::kOnHost},
    {"multi_frame_combiner", "mode = 'synthesize', in = 'a', out = 'y', frames = 2"},
    {"multi_frame_combiner", "mode = 'combine', in = 'video', out = 'y', flow = 'still'"},
    {"nearest_other", "fake = 'a', real = 'b', out = 'y'"},
    {"noise", "in = 'a', out = 'y', shape = [3]", Draws::kOnDevice},
    {"normalize", "in = 'a', out = 'y', shift = 1, scale = [1, 2, 3]"},
    {"pad", "in = 'a', out = 'y', multiple = 5"},
    {"pair_table", "in = 'a', rows = 'two', columns = 'four', out = 'y'"},
    {"random_audio_crop", "in = 'wave', out = 'y', crop_size = 100", Draws::kOnHost},
    {"random_crop", "in = 'a', out = 'y', dim_out = 3", Draws::kOnHost},
    {"random_shift", "in = 'a', out = 'y', max_shift = 2", Draws::kOnHost},
    {"recompose_dimension", "in = 'a', out = 'y', reverse_shape = 's', reverse_permute = 'p'"},
    {"scheduled_scalar", "out = 'y', scheduler = 2"},
    {"sort_channels", "in = 'a', out = 'y'"},
    {"spec_augment", "in = 'a', out = 'y', time_mask_param = 4, freq_mask_param = 3",
     Draws::kOnHost},
    {"squeeze", "in = 'wave', out = 'y', dim = 1"},
    {"sr_diffs", "mode = 'produce_diff', lq = 'a', hq = 'b', out = 'y', diff = 'd'"},
    {"step_interleave", "subinjectors = [{type = 'add_noise', in = 'a', out = 'y'}]",
     Draws::kOnDevice},
    {"stylegan2_noise", "in = 'a', out = ['y', 'z'], latent_dim = 4", Draws::kOnDevice},
    {"torch_mel_spectrogram", "in = 'wave', out = 'y'"},
};

// Makes a state with only the keys that the injector declares. `nudge` moves each tensor along its
// probe.
State declared_inputs(const Injector& injector, const at::TensorOptions& options,
                      double nudge = 0) {
  const std::map<std::string, std::vector<int64_t>> shapes = {
      {"a", {8, 3, 6, 7}},   {"b", {8, 3, 6, 7}},   {"video", {2, 3, 2, 4, 5}},
      {"wave", {2, 1, 900}}, {"two", {2, 3, 6, 7}}, {"four", {4, 3, 9, 5}},
      {"levels", {8}},       {"scores", {3, 2, 9}}};
  State state;
  for (const std::string& key : injector.inputs(0)) {
    if (key == "s" || key == "p") {
      state.set(key, key == "s" ? Values{int64_t{4}, int64_t{2}} : Values{int64_t{1}, int64_t{0}});
      continue;
    }
    if (key == "text") {
      state.set(key, Values{"ab ba", "", "b"});
      continue;
    }
    const at::Tensor probe = golden_tensor("probe:" + key, shapes.at(key)).to(at::kDouble);
    state.set(key, (golden_tensor(key, shapes.at(key), 0, 0.1) + probe * nudge).to(options));
  }
  return state;
}

Values example_network(const NetworkCall& call, Values arguments,
                       const std::map<std::string, Value>& /*named*/) {
  const at::Tensor& x = arguments.front().tensor();
  if (call.network == "halve") return {x / 2};
  return {call.network == "square" ? x.square() : at::zeros_like(x.select(1, 0))};
}

void ignore_report(const std::string& /*name*/, const Term& /*term*/) {}

// The injector that reads "scores" is ctc_decode, which refuses to run in training.
bool runs_in_training(const Injector& injector) {
  return injector.inputs(0) != std::vector<std::string>{"scores"};
}

// Returns all of the injector's outputs as one float64 vector on the CPU.
at::Tensor results_of(const Injector& injector, State state, Context context = {}) {
  context.training = runs_in_training(injector);
  context.call = example_network;
  context.report = ignore_report;
  injector.run(state, context);
  std::vector<at::Tensor> parts = {at::zeros({0}, at::kDouble)};
  for (const std::string& key : injector.outputs()) {
    for (const at::Tensor& tensor : state.at(key).tensors()) {
      EXPECT_EQ(tensor.device().type(), context.device.type()) << key;
      parts.push_back(tensor.flatten().to(at::kCPU, at::kDouble));
    }
  }
  return at::cat(parts);
}

TEST(InjectorTypes, DocumentEveryOption) {
  for (const auto& type : Injector::registry().types()) {
    for (const Option& option : type.options()) EXPECT_NE(option.doc, "") << type.name;
  }
}

TEST(InjectorExamples, CoverEveryType) {
  std::set<std::string> missing;
  for (const auto& type : Injector::registry().types()) missing.insert(type.name);
  missing.erase("python");  // It needs an interpreter: see tests/e2e/test_python_training.py.
  for (const InjectorExample& example : kInjectorExamples) missing.erase(example.type);
  EXPECT_TRUE(missing.empty()) << "kInjectorExamples has no example of "
                               << ::testing::PrintToString(missing);
}

class InjectorContract : public ::testing::TestWithParam<InjectorExample> {
 protected:
  std::shared_ptr<Injector> injector_ = GetParam().make();
};

TEST_P(InjectorContract, ReadsAndWritesWhatItDeclaresAndChangesNoInput) {
  const State before = declared_inputs(*injector_, at::kFloat);
  State state = declared_inputs(*injector_, at::kFloat);
  injector_->run(
      state,
      {.training = runs_in_training(*injector_), .call = example_network, .report = ignore_report});
  std::vector<std::string> expected = before.keys();
  for (const std::string& key : injector_->outputs()) expected.push_back(key);
  EXPECT_THAT(state.keys(), ::testing::UnorderedElementsAreArray(expected));
  for (const std::string& key : before.keys()) {
    if (before.at(key).is_tensor()) {
      EXPECT_TRUE(state.tensor(key).equal(before.tensor(key)));
    }
  }
}

// Nothing else can differ between ranks, so this is what makes a run independent of their number.
TEST_P(InjectorContract, DrawsFollowFromTheKeyAlone) {
  const State state = declared_inputs(*injector_, at::kFloat);
  seed_default_generator(Key(1), at::kCPU);
  const at::Tensor first = results_of(*injector_, state, {.key = Key(7)});
  const at::Tensor other = results_of(*injector_, state, {.key = Key(8)});
  EXPECT_EQ(first.equal(other), GetParam().draws == Draws::kNothing);
  seed_default_generator(Key(2), at::kCPU);
  EXPECT_TRUE(first.equal(results_of(*injector_, state, {.step = 5, .key = Key(7)})));
  EXPECT_TRUE(first.equal(results_of(*GetParam().make(), state, {.key = Key(7)})));
}

TEST_P(InjectorContract, GradientMatchesFiniteDifferences) {
  if (GetParam().options.find("'combine'") != std::string::npos) return;  // Its warp has none.
  if (GetParam().type == "guidance_gradient") return;                     // It gives a constant.
  const auto objective = [&](const State& state) {
    const at::Tensor results = results_of(*injector_, state);
    return (results * golden_tensor("weights", results.sizes())).sum();
  };
  constexpr double kNudge = 1e-7;
  const at::Tensor rise = objective(declared_inputs(*injector_, at::kDouble, kNudge)) -
                          objective(declared_inputs(*injector_, at::kDouble, -kNudge));
  const State state = declared_inputs(*injector_, at::kDouble);
  for (const std::string& key : state.keys()) {
    if (state.at(key).is_tensor()) state.tensor(key).requires_grad_();
  }
  if (const at::Tensor value = objective(state); value.requires_grad()) value.backward();
  double slope = 0;
  for (const std::string& key : state.keys()) {
    if (!state.at(key).is_tensor() || !state.tensor(key).grad().defined()) continue;
    const at::Tensor gradient = state.tensor(key).grad();
    slope += (gradient * golden_tensor("probe:" + key, gradient.sizes())).sum().item<double>();
  }
  EXPECT_NEAR(slope, rise.item<double>() / (2 * kNudge), 1e-5 * (1 + std::abs(slope)));
}

TEST_P(InjectorContract, TakesHalfPrecision) {
  const at::Tensor full = results_of(*injector_, declared_inputs(*injector_, at::kFloat));
  for (const at::ScalarType type : {at::kHalf, at::kBFloat16}) {
    const at::Tensor half = results_of(*injector_, declared_inputs(*injector_, type));
    EXPECT_TRUE(half.allclose(full, 0.03, 0.1)) << type;
  }
}

TEST_P(InjectorContract, RefusesAnyWrongShapeClearly) {
  const std::vector<std::vector<int64_t>> shapes = {
      {}, {1}, {2, 3}, {1, 1, 1}, {2, 1, 1, 1}, {2, 3, 1, 2, 2}, {2, 2, 2, 2, 2, 2}};
  for (const auto& shape : shapes) {
    for (const at::ScalarType type : {at::kFloat, at::kLong}) {
      State state = declared_inputs(*injector_, at::kFloat);
      if (state.keys().empty()) return;
      state.set(injector_->inputs(0).front(), at::ones(shape, type));
      std::string unclear;
      try {
        results_of(*injector_, state);
      } catch (const std::exception& error) {
        if (exit_code_of(error) != ExitCode::kBadInput) unclear = message_of(error);
      }
      EXPECT_EQ(unclear, "") << type << format_shape(shape);
    }
  }
}

std::string example_name(const ::testing::TestParamInfo<InjectorExample>& info) {
  return fmt::format("{}_{}", info.param.type, info.index);
}

INSTANTIATE_TEST_SUITE_P(Each, InjectorContract, ::testing::ValuesIn(kInjectorExamples),
                         example_name);

TEST(InjectorExamples, StayOnTheGpuAndAgreeWithTheCpu) {
  const at::Device device = test_device();
  if (device.is_cpu()) GTEST_SKIP() << "needs a GPU or the stand-in";
  for (const InjectorExample& example : kInjectorExamples) {
    SCOPED_TRACE(example.type);
    const auto made = example.make();
    const State state = declared_inputs(*made, at::TensorOptions(device).dtype(at::kFloat));
    const at::Tensor gpu = results_of(*made, state, {.device = device});
    EXPECT_TRUE(gpu.equal(results_of(*made, state, {.device = device})));
    if (example.draws == Draws::kOnDevice) continue;
    EXPECT_TRUE(gpu.allclose(results_of(*made, declared_inputs(*made, at::kFloat)), 1e-3, 1e-3));
  }
}

}  // namespace
}  // namespace lockstep::testing
