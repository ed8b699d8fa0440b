#include "optim/optimizer.h"

#include <ATen/ATen.h>
#include <rapidcheck.h>
#include <torch/csrc/autograd/autograd.h>

#include "core/tensor/noise.h"
#include "core/tensor/safetensors.h"
#include "optim/loss_scale.h"
#include "optim/schedule.h"
#include "support/files.h"
#include "support/golden.h"
#include "support/host_reads.h"

namespace lockstep {
namespace {

using TensorsByName = std::map<std::string, at::Tensor>;

std::shared_ptr<OptimizerType> optimizer_type(const std::string& table) {
  return from_toml<std::map<std::string, std::shared_ptr<OptimizerType>>>("optimizer = " + table)
      .at("optimizer");
}

TensorsByName copy_of_state(const Optimizer& optimizer) {
  TensorsByName state;
  for (const auto& [name, tensor] : optimizer.state()) state[name] = tensor.clone();
  return state;
}

void plain_step(Optimizer& optimizer, const std::vector<at::Tensor>& gradients, double factor = 1) {
  optimizer.step(gradients, factor, check_gradients(gradients, {}, at::kCPU));
}

TEST(Optimizer, TakesOnlyTheStateOfItsOwnRuleFromACheckpoint) {
  const std::vector<std::pair<std::string, std::string>> rules = {
      {"sgd", "{type='sgd', momentum=0.9}"},
      {"rmsprop", "{type='rmsprop', momentum=0.9}"},
      {"adagrad", "{type='adagrad'}"},
      {"adam", "{type='adam'}"},
      {"adam", "{type='adamw'}"},
      {"muon", "{type='muon'}"}};
  const testing::TemporaryFolder folder;
  const at::Tensor w = at::ones({2, 3});
  for (const auto& [former_rule, former_table] : rules) {
    const auto former = optimizer_type(former_table)->build({{"w", w}});
    for (int step = 0; step < 3; ++step) plain_step(*former, {w.clone()});
    write_safetensors(folder / "state", former->state());
    for (const auto& [rule, table] : rules) {
      const auto optimizer = optimizer_type(table)->build({{"w", w}});
      const TensorsByName expected = copy_of_state(rule == former_rule ? *former : *optimizer);
      optimizer->load(SafetensorsFile(folder / "state"), StateSource::kCheckpoint);
      for (const auto& [name, tensor] : optimizer->state())
        EXPECT_TRUE(tensor.equal(expected.at(name))) << former_table << table << name;
    }
  }
}

TEST(Optimizer, TellsPyTorchsSgdFromItsMuonThoughTheirStateHasOneName) {
  const testing::TemporaryFolder folder;
  const at::Tensor w = at::ones({2, 3});
  const std::map<std::string, std::string> tables = {{"SGD", "{type='sgd', momentum=0.9}"},
                                                     {"Muon", "{type='muon'}"}};
  for (const std::string former : {"SGD", "Muon", "Lars"}) {
    const std::string structure = fmt::format(R"({{"class": "{}", "other": {}}})", former,
                                              former == "Lars" ? "Infinity" : "0");
    const at::Tensor bytes = at::tensor(std::vector<uint8_t>(structure.begin(), structure.end()));
    write_safetensors(folder / "state", {{"w.momentum_buffer", w}, {"python/structure", bytes}});
    for (const auto& [rule, table] : tables) {
      const auto optimizer = optimizer_type(table)->build({{"w", w}});
      optimizer->load(SafetensorsFile(folder / "state"), StateSource::kCheckpoint);
      EXPECT_EQ(copy_of_state(*optimizer).at("w.momentum_buffer").any().item<bool>(),
                rule == former)
          << former << " to " << rule;
    }
  }
}

// Five steps on (w1^2 + 2 w2^2 + 3 w3^2) / 2; the values are those of the authors' 2022 package.
TEST(Tower, MatchesTheAuthorsCode) {
  struct Case {
    const char* table;
    std::array<double, 3> weights;
    std::map<std::string, double> learned;
  };
  const Case cases[] = {
      {"{type='sgd', lr=0.1, tuned_by={type='sgd', lr=1e-3}}",
       {0.5257421988, -0.5019936938, 0.0525508476},
       {{"0/lr", 0.1330591014}}},
      {"{type='sgd', lr=0.1, tuned_by={type='sgd', lr=1e-3, tuned_by={type='sgd', lr=1e-6}}}",
       {0.5217587589, -0.4930751444, 0.0508585209},
       {{"0/lr", 0.1359953202}, {"1/lr", 0.0012087665}}},
      {"{type='sgd', lr=0.1, momentum=0.5, tuned_by={type='sgd', lr=1e-3}}",
       {0.2504932062, 0.2089009172, -0.1018246163},
       {{"0/lr", 0.1322887647}, {"0/momentum", 0.5017276939}}},
      {"{type='adam', lr=0.1, initial_square=1e-8, tuned_by={type='sgd', lr=1e-3}}",
       {0.4572714030, -1.4508066644, -0.0163603074},
       {{"0/lr", 0.1196211701}, {"0/beta1", 0.9002918879}, {"0/beta2", 0.9989979361}}},
      {"{type='adam', lr=0.1, initial_square=1e-8, tuned_by={type='adam', lr=1e-3, "
       "initial_square=1e-8}}",
       {0.4992669322, -1.4940775164, 0.0200201478},
       {{"0/lr", 0.1034118889}, {"0/beta1", 0.9004087711}, {"0/beta2", 0.9989954411}}}};
  for (const auto& [table, weights, learned] : cases) {
    const at::Tensor w = at::tensor({1.0, -2.0, 0.5});
    const auto optimizer = optimizer_type(table)->build({{"w", w}});
    for (int step = 0; step < 5; ++step) plain_step(*optimizer, {w * at::tensor({1.0, 2.0, 3.0})});
    for (int i = 0; i < 3; ++i) EXPECT_NEAR(w[i].item<double>(), weights[i], 1e-9) << table;
    EXPECT_EQ(optimizer->learned().size(), learned.size()) << table;
    for (const auto& [name, value] : learned)
      EXPECT_NEAR(optimizer->learned().at("tower/" + name), value, 1e-9) << table;
  }
}

// One update as the textbooks write it, from the raw hyperparameters, for autograd to follow.
at::Tensor textbook_update(const OptimizerType& type, const TensorsByName& raw,
                           const TensorsByName& before, const at::Tensor& w, at::Tensor g,
                           double factor) {
  const auto hyper = [&](const char* name) {
    return raw.contains(name) ? raw.at(name) : at::zeros({}, at::kDouble);
  };
  const auto old = [&](const std::string& name) {
    return before.contains("w." + name) ? before.at("w." + name) : at::zeros_like(w);
  };
  const auto squashed = [&](const char* name) { return (hyper(name).tanh() + 1) / 2; };
  const at::Tensor lr = hyper("lr") * factor;
  const at::Tensor eps = at::pow(10.0, hyper("eps"));
  const double t = before.at("w.step").item<double>() + 1;
  if (!type.decoupled) g = g + type.weight_decay * w;
  if (type.settings.rule == Rule::kSgd) {
    const at::Tensor u =
        t == 1 ? g + 0 * hyper("momentum")
               : hyper("momentum") * old("momentum_buffer") + (1 - type.settings.dampening) * g;
    return w - lr * (type.settings.nesterov ? g + hyper("momentum") * u : u);
  }
  if (type.settings.rule == Rule::kAdaGrad) return w - lr * g / ((old("sum") + g * g).sqrt() + eps);
  if (type.settings.rule == Rule::kRmsProp) {
    const at::Tensor square =
        squashed("alpha") * old("square_avg") + (1 - squashed("alpha")) * g * g;
    return w - lr * (hyper("momentum") * old("momentum_buffer") + g / (square.sqrt() + eps));
  }
  const at::Tensor b1 = squashed("beta1");
  const at::Tensor b2 = squashed("beta2");
  const at::Tensor mean = (b1 * old("exp_avg") + (1 - b1) * g) / (1 - b1.pow(t));
  const at::Tensor square = (b2 * old("exp_avg_sq") + (1 - b2) * g * g) / (1 - b2.pow(t));
  return w * (1 - lr * (type.decoupled ? type.weight_decay : 0)) -
         lr * mean / (square.sqrt() + eps);
}

const std::vector<std::string> kTunedTypes = {
    "type='sgd'",
    "type='sgd', momentum=0.7, dampening=0.2",
    "type='sgd', momentum=0.7, nesterov=true",
    "type='adam', eps=0.01, learn=['lr', 'eps']",
    "type='adam', eps=0.01, betas=[0.8, 0.9], learn=['lr', 'beta1', 'beta2', 'eps']",
    "type='adamw', eps=0.01, betas=[0.8, 0.9], learn=['lr', 'beta1', 'beta2', 'eps']",
    "type='rmsprop', eps=0.01, alpha=0.9, learn=['lr', 'alpha', 'eps']",
    "type='rmsprop', eps=0.01, momentum=0.5, learn=['lr', 'momentum', 'alpha', 'eps']",
    "type='adagrad', eps=0.01, initial_square=0.1, learn=['lr', 'eps']"};

// With plain SGD on top, a raw value's move shows its hypergradient.
void expect_hypergradients(const std::string& options, Key key, int64_t steps) {
  const auto type = optimizer_type("{lr=0.05, weight_decay=0.1, tuned_by={type='sgd', lr=1e-3}, " +
                                   options + "}");
  const auto noise = [&](int64_t i) { return normal_noise(key.fold(i), {7}, at::kDouble); };
  const at::Tensor w = noise(-1);
  const auto optimizer = type->build({{"w", w}});
  for (int64_t step = 1; step < steps; ++step) plain_step(*optimizer, {noise(step)});
  const TensorsByName before = copy_of_state(*optimizer);
  const at::Tensor w_before = w.clone();
  plain_step(*optimizer, {noise(steps)}, 0.6);

  const TensorsByName between = copy_of_state(*optimizer);
  TensorsByName raw = {{"beta1", at::scalar_tensor(std::atanh(0.8), at::kDouble)},
                       {"beta2", at::scalar_tensor(std::atanh(0.998), at::kDouble)}};
  for (const std::string& name : type->hyper_names) {
    if (between.contains("tower/" + name)) raw[name] = between.at("tower/" + name).requires_grad_();
  }
  const at::Tensor expected_w = textbook_update(*type, raw, before, w_before, noise(steps), 0.6);
  RC_ASSERT(testing::relative_error(w, expected_w) < 1e-11);

  const GradientCheck clipped = check_gradients({noise(0)}, 0.5, at::kCPU);
  optimizer->step({noise(0)}, 1, clipped);
  const TensorsByName after = copy_of_state(*optimizer);
  for (const auto& [name, value] : raw) {
    if (!value.requires_grad()) continue;
    const at::Tensor next_loss = (expected_w * noise(0) * clipped.scale).sum();
    const auto expected = torch::autograd::grad({next_loss}, {value}, {}, true)[0].item<double>();
    const double found = (value - after.at("tower/" + name)).item<double>() / 1e-3;
    RC_ASSERT(std::abs(found - expected) < 1e-9);
  }
}

TEST(Tower, EveryClosedFormEqualsAutograd) {
  EXPECT_TRUE(rc::check([](int64_t seed) {
    const auto steps = *rc::gen::resize(100, rc::gen::inRange<int64_t>(1, 7));
    for (const std::string& options : kTunedTypes) expect_hypergradients(options, Key(seed), steps);
  }));
}

// Five clipped steps, of which the third is not finite; "rare" has a gradient in two of them.
TensorsByName run_mixed_steps(const OptimizerType& type, at::ScalarType scalar) {
  const auto noise = [&](int64_t seed, int64_t size) {
    return normal_noise(Key(seed), {size}, scalar);
  };
  const NamedTensors weights = {{"large", noise(1, 66'001)}, {"rare", noise(2, 5)}};
  const auto optimizer = type.build(weights);
  for (int64_t step = 0; step < 5; ++step) {
    const std::vector gradients = {noise(10 + step, 66'001),
                                   step % 2 == 1 ? noise(20 + step, 5) : at::Tensor()};
    if (step == 2) gradients[0][66'000] = INFINITY;
    optimizer->step(gradients, 0.5, check_gradients(gradients, 2.0, at::kCPU));
  }
  TensorsByName all = copy_of_state(*optimizer);
  for (const auto& [name, tensor] : weights) all[name] = tensor;
  return all;
}

TEST(Optimizer, ThePathOfOtherDevicesEqualsTheKernels) {
  std::vector<std::string> tables = {"{type='adam', weight_decay=0.1, rates={rare=0.1}}",
                                     "{type='adamw', no_decay='rare'}", "{type='sgd'}"};
  for (const std::string& options : kTunedTypes)
    tables.push_back("{tuned_by={type='sgd', lr=1e-6}, " + options + "}");
  for (const std::string& table : tables) {
    const auto type = optimizer_type(table);
    const TensorsByName ours = run_mixed_steps(*type, at::kFloat);
    EXPECT_EQ(ours.at("large.step").item<float>(), 4);
    EXPECT_EQ(ours.at("rare.step").item<float>(), 2);
    type->use_aten = true;
    for (const auto& [name, theirs] : run_mixed_steps(*type, at::kFloat)) {
      EXPECT_LT(testing::relative_error(ours.at(name).nan_to_num(), theirs.nan_to_num()), 1e-3)
          << table << name;
    }
  }
}

TEST(Optimizer, ThePathOfOtherDevicesIsExactInRunsOfAnySizeAndReadsNothing) {
  for (const char* table :
       {"{type='sgd', lr=0.1, momentum=0.5, rates={rare=0.3}, height=3, bounds={lr=[0, 0.1001]}}",
        "{type='adamw', no_decay='rare', rates={rare=0.1}, tuned_by={type='rmsprop', lr=1e-4}}",
        "{type='adagrad', tuned_by={type='adam', lr=1e-4, height=1}}"}) {
    const auto type = optimizer_type(table);
    const TensorsByName ours = run_mixed_steps(*type, at::kDouble);
    type->use_aten = true;
    for (const int64_t run_elements : {1, 1 << 20}) {
      type->run_elements = run_elements;
      const testing::HostReads reads;
      const TensorsByName theirs = run_mixed_steps(*type, at::kDouble);
      EXPECT_EQ(reads.count(), 0) << table;
      for (const auto& [name, tensor] : theirs) {
        EXPECT_TRUE(at::allclose(ours.at(name), tensor, 1e-8, 1e-14, true)) << table << name;
      }
    }
  }
}

TEST(LossScale, HalvesOnOverflowDoublesAfterItsPatienceAndLeavesNoTraceInTheGradientCheck) {
  LossScale scale(at::kCPU);
  const auto after = [&](int64_t updates, bool skip) {
    for (int64_t i = 0; i < updates; ++i) scale.follow(at::scalar_tensor(skip, at::kBool));
    return scale.value().item<double>();
  };
  EXPECT_EQ(after(LossScale::kPatience - 1, false), LossScale::kStart);
  EXPECT_EQ(after(1, true), LossScale::kStart / 2);
  EXPECT_EQ(after(LossScale::kPatience - 1, false), LossScale::kStart / 2);
  EXPECT_EQ(after(1, false), LossScale::kStart);

  const at::Tensor gradient = normal_noise(Key(1), {9}, at::kFloat);
  const GradientCheck plain = check_gradients({gradient}, 0.5, at::kCPU);
  const GradientCheck scaled =
      check_gradients({gradient * scale.value()}, 0.5, at::kCPU, scale.value());
  EXPECT_TRUE(scaled.norm.equal(plain.norm));
  EXPECT_TRUE((scaled.scale * scale.value()).equal(plain.scale));
  EXPECT_EQ(after(40, true), LossScale::kLeast);
}

TEST(Tower, RatesByNameBoundsAndHeight) {
  const auto learned = [](const std::string& table) {
    const at::Tensor w = at::ones({3}, at::kDouble);
    const auto optimizer = optimizer_type(table)->build({{"w", w}});
    for (int step = 0; step < 4; ++step) plain_step(*optimizer, {w.clone()});
    return optimizer->learned();
  };
  const auto by_name = learned(
      "{type='sgd', lr=0.1, momentum=0.5, tuned_by={type='sgd', lr=0.01, rates={momentum=0}}}");
  EXPECT_GT(by_name.at("tower/0/lr"), 0.11);
  EXPECT_EQ(by_name.at("tower/0/momentum"), 0.5);
  EXPECT_EQ(learned("{type='sgd', lr=0.1, height=1, bounds={lr=[0, 0.11]}}").at("tower/0/lr"),
            0.11);
  EXPECT_EQ(
      learned("{type='sgd', lr=0.01, height=2}"),
      learned(
          "{type='sgd', lr=0.01, tuned_by={type='sgd', lr=0.01, tuned_by={type='sgd', lr=0.01}}}"));
  EXPECT_FALSE(learned("{type='adam', betas=[0, 0.99], height=1}").contains("tower/0/beta1"));
}

TEST(Optimizer, MistakesAreNamed) {
  EXPECT_INPUT_ERROR(optimizer_type("{type='adam', betas=[0, 0.99], height=1, learn='beta1'}"),
                     "'beta1' cannot be learned from 0");
  EXPECT_INPUT_ERROR(optimizer_type("{type='adam', betas=[0.9, 1], height=1, learn='beta2'}"),
                     "below 1");
  EXPECT_INPUT_ERROR(optimizer_type("{type='sgd', height=1, learn='beta1'}"),
                     "this optimiser has no 'beta1'");
  EXPECT_INPUT_ERROR(optimizer_type("{type='sgd', learn='lr'}"), "needs a tower");
  EXPECT_INPUT_ERROR(optimizer_type("{type='sgd', nesterov=true}"), "needs a 'momentum'");
  EXPECT_INPUT_ERROR(
      optimizer_type("{type='sgd', no_decay='bais'}")->build({{"bias", at::ones({1})}}),
      "matches nothing");
}

TEST(GradientCheck, ClipsTheWholeGradientAndSkipsOnAnyBadValue) {
  const std::vector gradients = {at::full({9}, 1.0), at::Tensor(), at::full({4}, 2.0)};
  const GradientCheck check = check_gradients(gradients, 1.0, at::kCPU);
  EXPECT_DOUBLE_EQ(check.norm.item<double>(), 5);
  EXPECT_NEAR(check.scale.item<double>(), 0.2, 1e-6);
  EXPECT_FALSE(check.skip.item<bool>());
  EXPECT_EQ(check_gradients(gradients, 10.0, at::kCPU).scale.item<double>(), 1);
  gradients[2][3] = NAN;
  EXPECT_TRUE(check_gradients(gradients, {}, at::kCPU).skip.item<bool>());
}

TEST(Plateau, DropsAfterItsPatienceAndThenRests) {
  const auto schedule = from_toml<std::shared_ptr<Schedule>>(
      "type = 'plateau'\npatience = 1\nfactor = 0.5\nthreshold = 0.1\ncooldown = 1\nmin_factor = "
      "0.2");
  PlateauState state;
  std::vector<double> factors;
  for (const double value :
       {-2.0, -2.1, -3.0, -3.1, double{NAN}, -3.0, -3.0, -3.0, -3.0, -3.0, -3.0}) {
    schedule->follow(value, state);
    factors.push_back(state.factor);
  }
  EXPECT_THAT(factors, ::testing::ElementsAre(1, 1, 1, 1, 0.5, 0.5, 0.5, 0.25, 0.25, 0.25, 0.2));
}

}  // namespace
}  // namespace lockstep
