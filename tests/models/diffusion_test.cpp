#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>
#include <c10/core/GradMode.h>

#include "core/tensor/noise.h"
#include "kernels/kernel_choice.h"
#include "media/array.h"
#include "media/image.h"
#include "models/diffusion/dit.h"
#include "support/device.h"
#include "support/files.h"
#include "support/golden.h"

namespace lockstep::diffusion_tests {
namespace {

using testing::Golden;
using testing::golden_tensor;
using testing::relative_error;

std::unique_ptr<Network> network_of(const std::string& keys,
                                    const at::TensorOptions& options = at::kFloat) {
  using Named = std::map<std::string, std::shared_ptr<Architecture>>;
  return from_toml<Named>("n = {" + keys + "}").at("n")->build({Key(1), options});
}

at::Tensor named(const NamedTensors& tensors, const std::string& name) {
  const auto found = std::ranges::find(tensors, name, &NamedTensor::name);
  return found == tensors.end() ? at::Tensor() : found->tensor;
}

/// A preconditioning, a type, and a choice of kernels.
class DitGolden
    : public ::testing::TestWithParam<std::tuple<std::string, at::ScalarType, const char*>> {
 protected:
  DitGolden() {
    golden.fill(network->parameters());
    if (kind == "iddpm") named(network->buffers(), "u").copy_(golden.input("u"));
  }

  at::Tensor option(const std::string& name, const std::string& key) const {
    const std::vector<double> values = golden.at_case(name)["options"][key];
    return at::tensor(values, at::kDouble).to(golden.options());
  }

  void expect_heun(const std::string& name, const at::Tensor& table) {
    HeunSampler sampler{.steps = 6};
    for (int64_t j = 0; j + 1 < table.numel(); ++j) {
      sampler.known_levels.push_back(table[j].item<double>());
    }
    for (int i = 0; const double level : sampler.levels()) {
      golden.expect_value(name, "sigma", level, i++);
    }
    golden.expect_tensor(name, "sample", sampler(denoiser, golden.input("latent"), nullptr));
  }

  std::string kind = std::get<0>(GetParam());
  KernelOverride kernels{std::get<2>(GetParam())};
  Golden golden{"diffusion", std::get<1>(GetParam()), testing::test_device()};
  std::unique_ptr<Network> network = network_of(
      "type = 'dit', input_size = 10, patch = 5, width = 64, depth = 2, heads = 4, "
      "preconditioning = '" +
          kind + "'",
      golden.options());
  Denoiser denoiser = [this](const at::Tensor& x, const at::Tensor& sigma) {
    return network->call("forward", {x, sigma})[0].tensor();
  };
};

TEST_P(DitGolden, Denoises) {
  const std::string name = kind + "_denoise";
  const at::Tensor sigma = option(name, "sigma");
  golden.expect_tensor("pos_embed", "model.pos_embed",
                       named(network->buffers(), "model.pos_embed"));
  golden.expect_tensor(name, "denoised", denoiser(golden.input("x"), sigma));

  const auto bare = [&](const at::Tensor& x, const at::Tensor& c_noise) {
    for (int i = 0; i < 3; ++i) golden.expect_value(name, "c_noise", c_noise[i].item<double>(), i);
    at::Tensor output = network->call("raw", {x, c_noise})[0].tensor();
    golden.expect_tensor(name, "network_output", output);
    return output;
  };
  const at::Tensor levels = network->call("noise_levels", {})[0].tensor();
  golden.expect_tensor(name, "denoised",
                       Preconditioning{kind}.denoise(bare, golden.input("x"), sigma, levels));
}

TEST_P(DitGolden, LossAndGradients) {
  const std::string name = kind + "_loss";
  const NoiseLevels levels{.kind = kind == "edm" ? "edm" : "vp"};
  const at::Tensor sigma = levels.sigma(kind == "edm" ? option(name, "normal_draw")
                                                      : (option(name, "t") - 1e-5) / (1 - 1e-5));
  const at::Tensor x = golden.input("x");
  const DenoisingError error{.weighting = levels.kind, .reduction = "sum"};
  const at::Tensor losses =
      error(denoiser(x + per_sample(sigma, x) * golden.input("noise"), sigma), x, sigma);
  for (int i = 0; i < 3; ++i) golden.expect_value(name, "per_sample", losses[i].item<double>(), i);
  golden.expect_value(name, "loss", losses.mean().item<double>());
  losses.mean().backward();
  NamedTensors gradients = {{"model.pos_embed", at::Tensor()}};
  for (const auto& [key, tensor] : network->parameters()) gradients.push_back({key, tensor.grad()});
  golden.expect_gradients(name, gradients);
}

TEST_P(DitGolden, Samples) {
  const c10::NoGradGuard no_grad;
  expect_heun(kind + "_heun", network->call("noise_levels", {})[0].tensor());
  if (kind != "iddpm") return;
  expect_heun("iddpm_heun_float64_table", named(network->buffers(), "u").copy_(iddpm_levels()));
}

TEST_P(DitGolden, Guides) {
  for (const bool shared : {true, false}) {
    const std::string name = kind + (shared ? "_guidance_shared" : "_guidance_independent");
    const Guidance guidance =
        guidance_gradient(denoiser, golden.input("guided"), option(name, "sigma").unsqueeze(0),
                          golden.input(shared ? "shared_noise" : "draw_noise").unsqueeze(0));
    const double scale = golden.at_case(name)["options"]["grad_scale"];
    golden.expect_tensor(name, "gradient", guidance.gradient * scale);
    golden.expect_tensor(name, "denoised", guidance.denoised[0]);
  }
}

INSTANTIATE_TEST_SUITE_P(All, DitGolden,
                         ::testing::Combine(::testing::Values("edm", "iddpm"),
                                            ::testing::Values(at::kFloat, at::kDouble),
                                            ::testing::Values("auto", "aten", "cuda")),
                         [](const auto& info) {
                           return fmt::format("{}_{}_{}", std::get<0>(info.param),
                                              c10::toString(std::get<1>(info.param)),
                                              std::get<2>(info.param));
                         });

constexpr const char* kTinyDit =
    "type = 'dit', input_size = [4, 6], channels = 2, patch = 2, width = 8, depth = 1, heads = 2";

std::unique_ptr<Network> random_dit(const std::string& more = "") {
  auto network = network_of(kTinyDit + more);
  for (const auto& [name, tensor] : network->parameters()) {
    tensor.detach().copy_(golden_tensor(name, tensor.sizes(), 0, 0.3));
  }
  return network;
}

TEST(Dit, PublishedPriorHasItsParametersAndStartsAsTheIdentity) {
  const auto network =
      network_of("type = 'dit', input_size = 30, patch = 5, preconditioning = 'iddpm'");
  int64_t count = 0;
  for (const auto& [name, tensor] : network->parameters()) count += tensor.numel();
  EXPECT_EQ(count, 32'481'433);
  EXPECT_EQ(named(network->buffers(), "model.pos_embed").numel(), 13'824);
  const at::Tensor fc1 = named(network->parameters(), "model.blocks.11.mlp.fc1.weight");
  EXPECT_NEAR(fc1.std().item<double>(), std::sqrt(2.0 / (384 + 1536)), 2e-4);
  const at::Tensor x = golden_tensor("x", {1, 1, 30, 30});
  EXPECT_TRUE(network->call("forward", {x, 3.0})[0].tensor().equal(x));
}

TEST(Dit, VePreconditioningFollowsItsFormula) {
  const auto network = random_dit(", preconditioning = 've'");
  const at::Tensor x = golden_tensor("x", {2, 2, 4, 6});
  const at::Tensor bare = network->call("raw", {x, std::log(1.5)})[0].tensor();
  EXPECT_LT(relative_error(network->call("forward", {x, 3.0})[0].tensor(), x + 3 * bare), 1e-6);
}

TEST(Dit, DropsLabelsInTrainingOnly) {
  const auto network = random_dit(", classes = 3, label_dropout = 0.25");
  const at::Tensor x = golden_tensor("x", {1, 2, 4, 6}).expand({400, -1, -1, -1});
  const auto run = [&](const Value& labels) {
    return network->call("forward", {x, 1.0, labels})[0].tensor();
  };
  const at::Tensor unlabelled = run({});
  const auto share_unlabelled = [&](int64_t label) {
    const at::Tensor gap = (run(at::full({400}, label, at::kLong)) - unlabelled).abs();
    return gap.flatten(1).amax(1).lt(1e-5).to(at::kDouble).mean().item<double>();
  };
  seed_default_generator(Key(1), at::kCPU);
  EXPECT_NEAR(share_unlabelled(2), 0.25, 0.07);
  network->set_training(false);
  EXPECT_EQ(share_unlabelled(2), 0);
  EXPECT_EQ(share_unlabelled(-1), 1);
}

TEST(Dit, RunsUnderAutocast) {
  const auto network = random_dit();
  const at::Tensor x = golden_tensor("x", {2, 2, 4, 6});
  const at::Tensor exact = network->call("forward", {x, 1.0})[0].tensor();
  at::autocast::set_autocast_enabled(at::kCPU, true);
  const at::Tensor rough = network->call("forward", {x, 1.0})[0].tensor();
  at::autocast::set_autocast_enabled(at::kCPU, false);
  at::autocast::clear_cache();
  EXPECT_EQ(rough.scalar_type(), at::kFloat);
  EXPECT_THAT(relative_error(rough, exact),
              ::testing::AllOf(::testing::Gt(0), ::testing::Lt(0.05)));
}

TEST(Dit, RefusesWhatDoesNotFit) {
  EXPECT_INPUT_ERROR(network_of("type = 'dit', input_size = 28, patch = 5"),
                     "must divide 'input_size' (28), but is 5");
  EXPECT_INPUT_ERROR(network_of("type = 'dit', input_size = 28, width = 64"),
                     "must divide 'width' (64), but is 6");
  const at::Tensor x = at::zeros({2, 2, 4, 6});
  const at::Tensor labels = at::tensor({0, 3}, at::kLong);
  const auto forward = [](const std::string& more, const Values& arguments) {
    random_dit(more)->call("forward", arguments);
  };
  EXPECT_INPUT_ERROR(forward("", {x.transpose(2, 3), 1.0}), "made for samples of shape [2, 4, 6]");
  EXPECT_INPUT_ERROR(forward("", {x, at::ones({3})}), "one for each of the 2 samples");
  EXPECT_INPUT_ERROR(forward("", {x}), "takes x, sigma");
  EXPECT_INPUT_ERROR(forward("", {x, 1.0, labels}), "has no classes");
  EXPECT_INPUT_ERROR(forward(", classes = 3", {x, 1.0, labels}), "-1 to 2, but it got 3");
  EXPECT_INPUT_ERROR(forward(", classes = 4, label_dropout = 0", {x, 1.0}), "got no labels");
}

std::unique_ptr<Network> canvas_from(const fs::path& file, const std::string& keys) {
  auto canvas = network_of(fmt::format("type = 'canvas', start = '{}', {}", file.string(), keys));
  EXPECT_TRUE(canvas->initializes_from_data());
  canvas->initialize("forward", {Values()}, nullptr, {});
  return canvas;
}

TEST(Canvas, StartsFromAValueAndNoise) {
  const auto canvas =
      network_of("type = 'canvas', shape = [50, 50], count = 2, fill = 3, noise = 2");
  const at::Tensor value = canvas->call("forward", {})[0].tensor();
  EXPECT_EQ(value.sizes(), at::IntArrayRef({2, 50, 50}));
  EXPECT_TRUE(value.requires_grad());
  EXPECT_NEAR(value.mean().item<double>(), 3, 0.1);
  EXPECT_NEAR(value.std().item<double>(), 2, 0.1);
}

TEST(Canvas, StartsFromAPictureOrAnArray) {
  const testing::TemporaryFolder folder;
  write_file(folder / "a.png", encode_png({2, 1, {0, 0, 0, 255, 255, 255}}));
  write_file(folder / "a.npy", encode_npy({ElementType::kUInt8, {1, 2}, std::string("\0\xff", 2)}));
  const at::Tensor expected = at::tensor({-1.0F, 1.0F}).expand({2, 1, 1, 2});
  for (const char* name : {"a.png", "a.npy"}) {
    const std::string keys = "shape = [1, 1, 2], count = 2, range = [-1, 1], fill = 5, noise = ";
    EXPECT_TRUE(canvas_from(folder / name, keys + "0")->parameters()[0].tensor.allclose(expected));
    const auto noisy = canvas_from(folder / name, keys + "0.1");
    EXPECT_TRUE(noisy->call("start", {})[0].tensor().allclose(expected));
    EXPECT_FALSE(noisy->call("forward", {})[0].tensor().allclose(expected));
    EXPECT_INPUT_ERROR(canvas_from(folder / name, "shape = [1, 2, 2]"), "'shape' is [1, 2, 2]");
  }
  EXPECT_INPUT_ERROR(canvas_from(folder / "absent.png", "shape = 2"), "absent.png");
}

}  // namespace
}  // namespace lockstep::diffusion_tests
