#include "models/flowavenet/flowavenet.h"

#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>
#include <c10/core/GradMode.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "core/tensor/gradient_buffer.h"
#include "core/tensor/noise.h"
#include "kernels/kernel_choice.h"
#include "models/architecture.h"
#include "optim/optimizer.h"
#include "support/device.h"
#include "support/golden.h"

namespace lockstep::flowavenet {
namespace {

using testing::Golden;
using testing::golden_tensor;
using ::testing::HasSubstr;
using testing::relative_error;
using ::testing::ThrowsMessage;

at::Tensor loss_of(const Values& outputs) {
  return -(outputs[0].tensor() + outputs[1].tensor());
}

at::Tensor sum_locally(const std::vector<at::Tensor>& parts) {
  return at::stack(parts).sum(0);
}

/// Takes the gradients that autograd left, through the derived weights as the engine does.
NamedTensors take_gradients(const Network& network) {
  const c10::NoGradGuard no_grad;
  for (DerivedWeight* weight : network.derived_weights()) {
    if (!weight->value.grad().defined()) continue;
    const auto parts = weight->backward(std::exchange(weight->value.mutable_grad(), {}));
    for (size_t i = 0; i < parts.size(); ++i) weight->sources[i].mutable_grad() = parts[i];
  }
  NamedTensors gradients;
  for (const auto& [name, tensor] : network.parameters()) {
    gradients.push_back({name, std::exchange(tensor.mutable_grad(), {})});
  }
  return gradients;
}

class FloWaveNetGolden : public ::testing::TestWithParam<std::tuple<at::ScalarType, const char*>> {
 protected:
  FloWaveNetGolden() {
    golden.fill(network.parameters());
    refresh_derived_weights(network);
  }

  KernelOverride kernels{std::get<1>(GetParam())};
  Golden golden{"flowavenet", std::get<0>(GetParam()), testing::test_device()};
  FloWaveNet network{{.blocks = 3, .flows = 2, .split_every = 2}, {Key(1), golden.options()}};
  at::Tensor audio = golden.input("audio");
  at::Tensor mel = golden.input("mel");
};

TEST_P(FloWaveNetGolden, LossAndGradients) {
  const Values outputs = network.call("forward", {audio, mel});
  golden.expect_value("loss", "log_p", outputs[0].tensor().item<double>());
  golden.expect_value("loss", "logdet", outputs[1].tensor().item<double>());
  loss_of(outputs).backward();
  golden.expect_gradients("loss", take_gradients(network));

  Encoding state = network.start(audio, mel);
  golden.expect_tensor("loss", "upsampled_first_bands",
                       state.condition[0].narrow(0, 0, 1).narrow(2, 0, 4).transpose(1, 2));
  for (size_t i = 0; i < network.blocks().size(); ++i) {
    network.blocks()[i].forward(state);
    golden.expect_tensor("loss", fmt::format("block{}", i), state.x);
  }
}

TEST_P(FloWaveNetGolden, Reverse) {
  const c10::NoGradGuard no_grad;
  golden.expect_tensor("reverse", "audio",
                       network.call("decode", {golden.input("z"), mel})[0].tensor());
}

TEST_P(FloWaveNetGolden, ActNormStartsFromUnequalMicroBatches) {
  const c10::NoGradGuard no_grad;
  const Values whole{golden.input("init_audio"), golden.input("init_mel")};
  const auto items = [&](int64_t begin, int64_t end) {
    return Values{whole[0].tensor().slice(0, begin, end), whole[1].tensor().slice(0, begin, end)};
  };
  network.initialize("forward", {items(0, 1), items(1, 4)}, sum_locally, {});
  for (const auto& [name, tensor] : network.parameters()) {
    if (name.find("actnorm") != std::string::npos)
      golden.expect_tensor("actnorm_init", name, tensor);
  }
  const Values outputs = network.call("forward", whole);
  golden.expect_value("actnorm_init", "log_p", outputs[0].tensor().item<double>());
  golden.expect_value("actnorm_init", "logdet", outputs[1].tensor().item<double>());
}

TEST_P(FloWaveNetGolden, FiveAdamUpdates) {
  const auto adam = from_toml<std::shared_ptr<OptimizerType>>("type = 'adam'\nlr = 1e-4")
                        ->build(network.parameters());
  for (int step = 0; step < 5; ++step) {
    const at::Tensor loss = loss_of(network.call("forward", {audio, mel}));
    golden.expect_value("adam", "loss", loss.item<double>(), step);
    loss.backward();
    const c10::NoGradGuard no_grad;
    std::vector<at::Tensor> gradients;
    for (const NamedTensor& gradient : take_gradients(network))
      gradients.push_back(gradient.tensor);
    const GradientCheck gate = check_gradients(gradients, 1.0, audio.device());
    golden.expect_value("adam_gradient_norm", "gradient_norm", gate.norm.item<double>(), step);
    adam->step(gradients, 1, gate);
    refresh_derived_weights(network);
  }
  golden.expect_value("adam", "final_loss",
                      loss_of(network.call("forward", {audio, mel})).item<double>());
}

// On a GPU, "auto" is ATen's composition.
INSTANTIATE_TEST_SUITE_P(All, FloWaveNetGolden,
                         ::testing::Values(std::tuple{at::kFloat, "auto"},
                                           std::tuple{at::kDouble, "auto"},
                                           std::tuple{at::kFloat, "cuda"}),
                         [](const auto& info) {
                           return fmt::format("{}_{}", c10::toString(std::get<0>(info.param)),
                                              std::get<1>(info.param));
                         });

/// Sizes that fill no vector, and every option away from its default.
const std::vector<Config> kOddConfigs = {
    {.blocks = 3,
     .flows = 3,
     .layers = 3,
     .width = 5,
     .split_every = 1,
     .mel_bands = 6,
     .upsample = {3, 4}},
    {.blocks = 2,
     .flows = 2,
     .layers = 1,
     .width = 19,
     .split_every = 0,
     .mel_bands = 22,
     .affine = false,
     .upsample = {12}},
    {.blocks = 3,
     .flows = 1,
     .layers = 6,
     .width = 8,
     .split_every = 2,
     .mel_bands = 2,
     .upsample = {2, 1, 6}},
};

/// A network whose heads are not zero, so that everything has an effect, and a batch for it.
struct Randomised {
  explicit Randomised(const Config& config, at::ScalarType type = at::kDouble, int64_t frames = 6)
      : network(config, {Key(1), type}),
        audio(golden_tensor("audio", {2, 1, frames * config.hop()}).to(type)),
        mel(golden_tensor("mel", {2, config.mel_bands, frames}).to(type)) {
    for (const auto& [name, tensor] : network.parameters()) {
      tensor.detach().add_(golden_tensor(name, tensor.sizes(), 0, 0.2));
    }
    refresh_derived_weights(network);
  }

  at::Tensor call(const std::string& method, const Values& arguments) {
    const c10::NoGradGuard no_grad;
    return network.call(method, arguments)[0].tensor();
  }

  /// The loss, and the gradients of the parameters and inputs.
  NamedTensors results() {
    const at::Tensor x = audio.detach().requires_grad_();
    const at::Tensor c = mel.detach().requires_grad_();
    const at::Tensor loss = loss_of(network.call("forward", {x, c}));
    loss.backward();
    NamedTensors all = take_gradients(network);
    all.insert(all.end(), {{"audio", x.grad()}, {"mel", c.grad()}, {"loss", loss}});
    return all;
  }

  FloWaveNet network;
  at::Tensor audio;
  at::Tensor mel;
};

void expect_same_results(const NamedTensors& actual, const NamedTensors& expected, double within) {
  for (size_t i = 0; i < expected.size(); ++i) {
    ASSERT_EQ(actual[i].tensor.defined(), expected[i].tensor.defined()) << expected[i].name;
    if (!expected[i].tensor.defined()) continue;
    EXPECT_LE(relative_error(actual[i].tensor, expected[i].tensor), within) << expected[i].name;
  }
}

TEST(FloWaveNet, FusedKernelsEqualTheCompositionThatGpusRun) {
  for (const Config& config : kOddConfigs) {
    const auto results_with = [&](const kernels::KernelSet* set) {
      const KernelOverride choice(set);
      return Randomised(config).results();
    };
    const NamedTensors expected = results_with(nullptr);
    for (const kernels::KernelSet* set : usable_kernel_sets()) {
      SCOPED_TRACE(set->name);
      expect_same_results(results_with(set), expected, 1e-10);
    }
    const KernelOverride stand_in("cuda");
    expect_same_results(Randomised(config).results(), expected, 1e-10);
  }
}

TEST(FloWaveNet, WritesIntoOfferedBuffersOfAnyAlignment) {
  Randomised model(kOddConfigs[0], at::kFloat);
  const NamedTensors expected = model.results();
  at::Tensor last;
  for (const DerivedWeight* weight : model.network.derived_weights()) {
    last = at::full({weight->value.numel() + 1}, std::nan("")).slice(0, 1);
    offer_gradient_buffer(weight->value, last.view(weight->value.sizes()));
  }
  expect_same_results(model.results(), expected, 0);
  withdraw_gradient_buffers();
  EXPECT_TRUE(last.isfinite().all().item<bool>());
}

TEST(FloWaveNet, GradientsPassThroughFrozenParts) {
  const NamedTensors expected = Randomised(kOddConfigs[0]).results();
  for (const char* trained : {"upsample_conv", "blocks.1."}) {
    Randomised model(kOddConfigs[0]);
    for (const auto& [name, tensor] : model.network.parameters()) {
      tensor.requires_grad_(name.starts_with(trained));
    }
    refresh_derived_weights(model.network);
    loss_of(model.network.call("forward", {model.audio, model.mel})).backward();
    NamedTensors remaining(expected.begin(), expected.end() - 3);
    for (auto& [name, gradient] : remaining) {
      if (!name.starts_with(trained)) gradient = at::Tensor();
    }
    expect_same_results(take_gradients(model.network), remaining, 0);
  }
}

TEST(FloWaveNet, TrainsUnderAutocastWithAFullPrecisionLoss) {
  Randomised model(kOddConfigs[1], at::kFloat);
  const at::Tensor expected = model.results().back().tensor;
  at::autocast::set_autocast_enabled(at::kCPU, true);
  const at::Tensor loss = loss_of(model.network.call("forward", {model.audio, model.mel}));
  at::autocast::set_autocast_enabled(at::kCPU, false);
  at::autocast::clear_cache();
  loss.backward();
  EXPECT_EQ(loss.scalar_type(), at::kFloat);
  EXPECT_FALSE(loss.equal(expected));
  EXPECT_LT(relative_error(loss, expected), 0.02);
}

TEST(FloWaveNet, DecodingInvertsEncodingForOddAndEvenFlowCounts) {
  for (const Config& config : kOddConfigs) {
    Randomised model(config);
    const at::Tensor z = model.call("encode", {model.audio, model.mel});
    EXPECT_GT(relative_error(z, model.audio), 0.1);
    EXPECT_LT(relative_error(model.call("decode", {z, model.mel}), model.audio), 1e-11);
  }
}

TEST(FloWaveNet, LikelihoodFollowsTheJacobian) {
  Randomised model(kOddConfigs[0], at::kDouble, 2);
  const at::Tensor x = model.audio.slice(0, 0, 1).clone().requires_grad_();
  const Values inputs{x, model.mel.slice(0, 0, 1)};
  const at::Tensor z = model.network.call("encode", inputs)[0].tensor().flatten();
  std::vector<at::Tensor> rows;
  for (int64_t i = 0; i < z.numel(); ++i) {
    z[i].backward({}, /*retain_graph=*/true);
    rows.push_back(std::exchange(x.mutable_grad(), {}).flatten());
  }
  const at::Tensor logdet = std::get<1>(at::stack(rows).slogdet());
  const at::Tensor expected = (z.square() + std::log(2 * M_PI)).mean() / 2 - logdet / z.numel();
  EXPECT_LT(relative_error(loss_of(model.network.call("forward", inputs)), expected), 1e-10);
}

TEST(FloWaveNet, DecodingInWindowsEqualsDecodingAtOnce) {
  const c10::NoGradGuard no_grad;
  for (const Config& config : kOddConfigs) {
    const Randomised model(config, at::kDouble, 600);
    EXPECT_LT(relative_error(model.network.decode(model.audio, model.mel, /*window=*/1),
                             model.network.decode(model.audio, model.mel)),
              1e-12);
  }
}

TEST(FloWaveNet, SynthesisDrawsFromTheDefaultGeneratorAndCutsToLength) {
  Randomised model(kOddConfigs[0]);
  const auto synthesize = [&](const Values& arguments) {
    seed_default_generator(Key(5), at::kCPU);
    return model.call("synthesize", arguments);
  };
  seed_default_generator(Key(5), at::kCPU);
  const at::Tensor z = at::randn({2, 1, 72}, at::kDouble);
  const at::Tensor whole = synthesize({model.mel});
  EXPECT_TRUE(whole.equal(model.call("decode", {z * 0.8, model.mel})));
  EXPECT_TRUE(synthesize({model.mel, 0.5}).equal(model.call("decode", {z * 0.5, model.mel})));
  EXPECT_TRUE(synthesize({model.mel, Value(), int64_t{61}}).equal(whole.slice(2, 0, 61)));

  const at::Tensor expected = whole.slice(2, 0, 70).clone();
  expected[0].slice(1, 50).zero_();
  EXPECT_TRUE(synthesize({model.mel, 0.8, at::tensor({50, 70}, at::kLong)}).equal(expected));
  // Five frames are 60 samples, which three squeezes do not divide.
  EXPECT_EQ(synthesize({model.mel.slice(2, 0, 5)}).sizes(), (at::IntArrayRef{2, 1, 60}));
}

TEST(FloWaveNet, DropsTheLastFrameOfACentredSpectrogram) {
  Randomised model(kOddConfigs[0]);
  const at::Tensor longer = at::cat({model.mel, at::ones({2, 6, 1})}, 2);
  EXPECT_TRUE(model.call("forward", {model.audio, longer})
                  .equal(model.call("forward", {model.audio, model.mel})));
}

TEST(FloWaveNet, ExplainsWrongArguments) {
  Randomised model(kOddConfigs[0]);
  const auto refuses = [&](const char* method, const Values& arguments, const char* message) {
    EXPECT_THAT([&] { model.call(method, arguments); },
                ThrowsMessage<InputError>(HasSubstr(message)));
  };
  const at::Tensor& audio = model.audio;
  const at::Tensor& mel = model.mel;
  refuses("forward", {audio.slice(2, 0, 64), mel},
          "multiple of the hop (12) and of 2^blocks (8), but is 64; use a crop such as 48");
  refuses("forward", {audio.slice(2, 0, 60), mel}, "but is 60");
  refuses("forward", {audio, mel.slice(2, 0, 3)}, "mel must be [2, 6, 6 or 7], but is [2, 6, 3]");
  refuses("forward", {audio, mel.slice(1, 0, 4)}, "mel_bands = 6");
  refuses("forward", {mel, audio}, "audio must be floating-point [batch, 1, samples]");
  refuses("forward", {audio}, "takes 2 arguments (audio, mel), but got 1");
  refuses("sample", {mel}, "it has forward, synthesize, encode, decode");
  refuses("synthesize", {}, "1 to 3 arguments");
  refuses("synthesize", {mel.slice(2, 0, 0)}, "but is float64 [2, 6, 0]");
  refuses("synthesize", {mel, -1.0}, "temperature must be a number that is 0 or more");
  refuses("synthesize", {mel, 0.8, int64_t{73}}, "from 1 to the 72 samples");
  refuses("synthesize", {mel, 0.8, at::ones({3})}, "one for each of 2 items");
}

TEST(FloWaveNet, ReadsItsOptions) {
  const auto read = [](const std::string& options) {
    return from_toml<std::shared_ptr<Architecture>>("type = 'flowavenet'\n" + options);
  };
  const auto small = read("blocks = 4\nflows = 4\nwidth = 32\nsplit_every = 0");
  int64_t count = 0;
  for (const auto& parameter : small->build({Key(1), at::kFloat})->parameters()) {
    count += parameter.tensor.numel();
  }
  EXPECT_EQ(count, 917'540);
  EXPECT_THAT([&] { read("mel_bands = 81"); }, ThrowsMessage<InputError>(HasSubstr("even")));
  EXPECT_THAT([&] { read("upsample = []"); }, ThrowsMessage<InputError>(HasSubstr("one factor")));
  EXPECT_THAT([&] { read("upsample = [512, 512]"); },
              ThrowsMessage<InputError>(HasSubstr("hop of at most")));
}

}  // namespace
}  // namespace lockstep::flowavenet
