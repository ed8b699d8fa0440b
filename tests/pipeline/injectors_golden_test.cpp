// Every case of tests/golden/injectors.json, which holds DL-Art-School's own results.

#include <fmt/ranges.h>

#include "pipeline/injector_rig.h"

namespace lockstep::testing {
namespace {

std::string json_as_toml(const nlohmann::json& value) {
  if (!value.is_object()) return value.dump();
  std::vector<std::string> entries;
  for (const auto& [key, item] : value.items()) entries.push_back(key + " = " + json_as_toml(item));
  return fmt::format("{{{}}}", fmt::join(entries, ", "));
}

class InjectorGolden : public ::testing::TestWithParam<at::ScalarType> {
 protected:
  // The case's options, in our spelling where it differs.
  std::shared_ptr<Injector> injector_of(const std::string& name) const {
    nlohmann::json options = golden_.at_case(name)["options"];
    const auto rename = [&](const char* old_name, const char* new_name, nlohmann::json value) {
      options.erase(old_name);
      options[new_name] = std::move(value);
    };
    if (options.contains("subtype")) rename("subtype", "injector", {{"type", options["subtype"]}});
    if (options.contains("constant_type")) rename("constant_type", "value", 0);
    if (options["type"] == "multi_frame_combiner") rename("dim", "frames", options["dim"]);
    const fs::path file = folder_ / (name + ".safetensors");
    if (options.contains("mel_norm_file")) {
      write_safetensors(file, {{"norm", golden_.input(options["mel_norm_file"])}});
      options["mel_norm_file"] = file.string();
    }
    if (options.contains("stats_file")) {
      write_safetensors(file, {{"shift", golden_.input(options["stats_file"][0])},
                               {"scale", golden_.input(options["stats_file"][1])}});
      options["stats_file"] = file.string();
    }
    const std::string table = json_as_toml(options);
    return injector(table.substr(1, table.size() - 2));
  }

  State inputs() const {
    State state;
    for (const auto& entry : golden_.json()["inputs"]) {
      state.set(entry["name"], golden_.input(entry["name"]).requires_grad_());
    }
    state.set("burst", golden_.input("burst").view({1, 1, -1}));
    return state;
  }

  void expect_schedule(const std::string& name, const nlohmann::json& steps) const {
    for (int i = 0; i < std::ssize(steps); ++i) {
      State state;
      injector_of(name)->run(state, {.step = steps[i]});
      golden_.expect_value(name, "y", state.at("y").number(), i);
    }
  }

  void expect_tensors(const std::string& name, const nlohmann::json& expected) const {
    State state = inputs();
    const Context context{.training = expected.value("training", true)};
    if (expected.contains("after")) injector_of(expected["after"])->run(state, context);
    injector_of(name)->run(state, context);
    if (expected["tensors"].contains("input_gradient")) {
      const at::Tensor y = state.tensor("y");
      (y * golden_tensor("probe:y", y.sizes())).sum().backward();
      state.set("input_gradient", state.tensor(expected["options"]["in"]).grad());
    }
    for (const auto& [key, shape] : expected["tensors"].items()) {
      EXPECT_EQ(state.tensor(key).scalar_type(), GetParam()) << key;
      golden_.expect_tensor(name, key, state.tensor(key).detach());
    }
    if (!expected.contains("exact")) return;
    for (const auto& [key, numbers] : expected["exact"].items()) {
      std::vector<int64_t> found;
      for (const Value& item : state.at(key).list()) found.push_back(item.integer());
      EXPECT_EQ(found, numbers.get<std::vector<int64_t>>()) << key;
    }
  }

  Golden golden_{"injectors", GetParam()};
  TemporaryFolder folder_;
};

TEST_P(InjectorGolden, EveryCaseMatches) {
  ASSERT_EQ(golden_.json()["cases"].size(), 45);
  for (const auto& [name, expected] : golden_.json()["cases"].items()) {
    SCOPED_TRACE(name);
    if (expected.contains("at")) {
      expect_schedule(name, expected["at"]);
    } else {
      expect_tensors(name, expected);
    }
  }
}

TEST_P(InjectorGolden, FloWaveNetPresetMatchesItsPreprocessing) {
  const Golden vocoder("flowavenet", GetParam());
  const at::Tensor burst = vocoder.input("burst").view({1, 1, -1});
  const at::Tensor mel = inject_one("type = 'mel_spectrogram', preset = 'flowavenet'",
                                    burst / burst.abs().max() * 0.999);
  vocoder.expect_tensor("log_mel", "mel", mel[0]);
}

INSTANTIATE_TEST_SUITE_P(BothTypes, InjectorGolden, ::testing::Values(at::kFloat, at::kDouble));

}  // namespace
}  // namespace lockstep::testing
