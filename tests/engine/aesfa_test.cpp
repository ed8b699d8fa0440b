// The shipped recipe against the original implementation's results.

#include <ATen/ATen.h>

#include "engine/runner.h"
#include "kernels/kernel_choice.h"
#include "models/pictures.h"
#include "support/device.h"
#include "support/files.h"
#include "support/golden.h"

namespace lockstep::testing {
namespace {

struct AesfaSetting {
  at::ScalarType type;
  bool fused;
  bool on_gpu = false;

  at::Device device() const { return on_gpu ? test_device() : at::kCPU; }
};

class AesfaGolden : public ::testing::TestWithParam<AesfaSetting> {
 protected:
  void SetUp() override {
    if (GetParam().on_gpu && test_device().is_cpu()) GTEST_SKIP() << "needs a GPU or the stand-in";
    if (!GetParam().fused) plain_.emplace(nullptr);
    recipe_ =
        load_recipe(source_folder() / "configs" / "aesfa.toml",
                    {"networks.features.weights=random",
                     GetParam().type == at::kDouble ? "run.precision=fp64" : "run.precision=fp32",
                     "phases.transfer.injectors.negatives.distances=distances",
                     "infer.bands.injectors.mixed.args.high_gain=1.5",
                     "infer.bands.injectors.mixed.args.low_gain=0.25"});
    networks_ = build_networks(recipe_, GetParam().device(), false);
    golden_.fill(parameters());
  }

  NamedTensors parameters() const {
    NamedTensors all;
    for (const auto& [network, managed] : networks_) {
      for (const auto& [key, tensor] : managed.network().parameters()) {
        all.push_back({(network == "features" ? "vgg" : network) + '.' + key, tensor});
      }
    }
    return all;
  }

  // The original takes and gives normalised pictures.
  at::Tensor picture(const std::string& name) const {
    return runner_.to_device(scale_.restore(golden_.input(name).to(at::kDouble)));
  }
  void expect_picture(const std::string& name, const std::string& key, const at::Tensor& x) const {
    golden_.expect_tensor(name, key, scale_.normalize(x.to(at::kCPU, at::kDouble)));
  }

  State batch() const {
    State state;
    state.set("content", picture("content"));
    state.set("style", at::cat({picture("style0"), picture("style1"), picture("style2")}));
    return state;
  }
  State run_task(const std::string& name, State state) const {
    runner_.inject(name, recipe_.tasks.at(name).injectors, state, {});
    return state;
  }

  Golden golden_{"aesfa", GetParam().type};
  ImageNetScale scale_{at::kDouble};
  std::optional<KernelOverride> plain_;
  Recipe recipe_;
  Networks networks_;
  Runner runner_{networks_, GetParam().device(), GetParam().type};
};

TEST_P(AesfaGolden, Pictures) {
  const State plain = run_task("stylize", batch());
  expect_picture("stylise", "output", plain.tensor("stylized"));
  for (const int band : {0, 1}) {
    const std::string name = band == 0 ? "high" : "low";
    golden_.expect_tensor("stylise", "content_code_" + name,
                          plain.at("content_code").list()[band].tensor().narrow(0, 0, 1).cpu());
    golden_.expect_tensor("stylise", "style_code_" + name,
                          plain.at("style_code").list()[band].tensor().cpu());
  }
  const State bands = run_task("bands", batch());
  expect_picture("stylise", "high", bands.tensor("high"));
  expect_picture("stylise", "low", bands.tensor("low"));

  State state;
  state.set("content", picture("content").narrow(0, 0, 1));
  state.set("high_style", picture("style1"));
  state.set("low_style", picture("style2"));
  expect_picture("blend", "output", run_task("blend", state).tensor("blended"));

  state.set("content", picture("wide_content"));
  state.set("style", picture("tall_style"));
  expect_picture("rectangular", "output", run_task("bands", state).tensor("mixed"));
}

TEST_P(AesfaGolden, LossesAndGradients) {
  const PhaseSpec& phase = recipe_.phases.at(0);
  learn_only(networks_, phase.trains);
  std::map<std::string, double> metrics;
  State state = batch();
  const PhaseResult result = runner_.run_phase(phase, state, {.when = {0, true}, .samples = 3});
  for (const auto& metric : result.metrics) metrics[metric.name] = metric.term.mean.item<double>();
  const at::Tensor& total = result.total;
  total.backward();

  golden_.expect_value("loss", "total", total.item<double>());
  for (const std::string name : {"content", "style", "contrast"}) {
    golden_.expect_value("loss", name, metrics.at("transfer/loss/" + name));
  }
  for (int tap = 0; tap < 4; ++tap) {
    const at::Tensor difference = state.at("stylized_sorted").list()[tap].tensor() -
                                  state.at("style_sorted").list()[tap].tensor();
    golden_.expect_value("loss", "style_per_tap", difference.square().mean().item<double>(), tap);
  }
  for (int a = 0, pair = 0; a < 3; ++a) {
    EXPECT_EQ(state.tensor("negatives")[a].item<int>(),
              golden_.at_case("loss")["exact"]["negatives"][a]);
    for (int b = 0; b < 3; ++b) {
      if (a == b) continue;
      golden_.expect_value("loss", "pair_distances", state.tensor("distances")[a][b].item<double>(),
                           pair++);
    }
  }
  NamedTensors gradients = parameters();
  int64_t count = 0;
  for (NamedTensor& entry : gradients) {
    entry.tensor = entry.tensor.grad();
    if (entry.tensor.defined()) count += entry.tensor.numel();
  }
  EXPECT_EQ(count, 3'220'835);
  golden_.expect_gradients("loss", gradients);
}

INSTANTIATE_TEST_SUITE_P(
    Each, AesfaGolden,
    ::testing::Values(AesfaSetting{at::kFloat, true}, AesfaSetting{at::kDouble, true},
                      AesfaSetting{at::kFloat, false}, AesfaSetting{at::kDouble, false},
                      AesfaSetting{at::kFloat, false, true}),
    [](const auto& info) {
      return fmt::format("{}{}{}", info.param.fused ? "Fused" : "Plain",
                         c10::toString(info.param.type), info.param.on_gpu ? "OnGpu" : "");
    });

}  // namespace
}  // namespace lockstep::testing
