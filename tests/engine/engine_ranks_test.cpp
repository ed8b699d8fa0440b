// The engine's rules, on a network small enough that the right answers can be worked out by hand.
#include "engine/engine.h"

#include <ATen/ATen.h>

#include "recipe/flow.h"
#include "support/files.h"
#include "support/host_reads.h"
#include "support/ranks.h"

namespace lockstep {
namespace {

// y = gain * x + bias. In training mode it adds x to `seen`; `drop` applies dropout. With
// `from_data`, the bias starts as the sum of the first inputs.
class Probe final : public NativeNetwork {
 public:
  Probe(const Init& init, bool from_data) : NativeNetwork(init), from_data_(from_data) {
    gain_ = Scope(*this).constant("gain", {1}, 2);
    bias_ = Scope(*this).constant("bias", {1}, 0);
    seen_ = Scope(*this).buffer("seen", at::zeros({1}));
  }
  std::vector<std::string> methods() const override {
    return {"forward", "seen", "drop", "linear"};
  }
  Values call(const std::string& method, const Values& arguments) override {
    const at::Tensor& x = arguments.at(0).tensor();
    if (method == "seen") return {seen_.clone()};
    if (method == "drop") return {at::dropout(x.expand({64}), 0.5, training()) * gain_};
    if (method == "linear") return {at::linear(x.view({1, 1}), gain_.view({1, 1}), bias_)};
    if (training()) seen_.add_(x.detach());
    return {(x * gain_) + bias_};
  }
  bool initializes_from_data() const override { return from_data_; }
  void initialize(const std::string& /*method*/, const std::vector<Values>& arguments,
                  const SumOverMicroBatches& sum,
                  const std::vector<std::string>& /*loaded*/) override {
    std::vector<at::Tensor> inputs;
    for (const Values& given : arguments) inputs.push_back(given[0].tensor().to(at::kDouble));
    bias_.copy_(sum(inputs));
  }

 private:
  bool from_data_;
  at::Tensor gain_;
  at::Tensor bias_;
  at::Tensor seen_;
};

template <bool kFromData>
struct ProbeType final : Architecture {
  void declare(Options& /*options*/) override {}
  std::unique_ptr<Network> build(const Init& init) const override {
    return std::make_unique<Probe>(init, kFromData);
  }
};

Recipe probe_recipe(const std::string& text, const std::string& run) {
  static const bool registered =
      (Architecture::registry_to_extend().add<ProbeType<false>>("probe", ""),
       Architecture::registry_to_extend().add<ProbeType<true>>("probe_from_data", ""), true);
  EXPECT_TRUE(registered);
  return read_recipe(
      parse_toml("run = { steps = 9, batch = 4, micro_batch = 1, " + run + " }\n" + text));
}

struct ProbeRun {
  explicit ProbeRun(const std::string& text, const std::string& run = "exact = true")
      : ProbeRun(probe_recipe(text, run)) {}
  explicit ProbeRun(Recipe its_recipe)
      : recipe(std::move(its_recipe)),
        engine(recipe, data, testing::world(), check_data_flow(recipe, {"x"}, false), {}) {}

  // Micro-batch i holds x = values[i].
  void advance(const std::vector<double>& values = {1, 2, 3, 4}) {
    std::vector<MicroBatch> batches;
    for (int64_t i = engine.own_micro_batches().begin; i < engine.own_micro_batches().end; ++i) {
      batches.push_back({.tensors = {{"x", at::full({1}, values[i])}},
                         .items = {fmt::format("item {}", i)},
                         .samples = 1});
    }
    engine.advance(batches);
  }
  StepResult step(const std::vector<double>& values = {1, 2, 3, 4}) {
    engine.progress().unlogged.clear();
    advance(values);
    return engine.flush();
  }
  double metric(const std::string& name) { return engine.progress().unlogged.at(name).value(); }
  double saved(const std::string& file, const std::string& name) const {
    const NamedTensors tensors = engine.state_files().at(file);
    const auto found = std::ranges::find(tensors, name, &NamedTensor::name);
    return found == tensors.end() ? NAN : found->tensor.item<double>();
  }

  Recipe recipe;
  Dataset data{DataTables()};
  Engine engine;
};

constexpr const char* kOnePhase = R"(
networks.a = { type = "probe", ema = { rate = 0.5, warmup = false } }
[[phases]]
name = "p"
trains = ["a"]
optimizer = { type = "adam", lr = 0.25 }
injectors = [{ type = "generator", generator = "a", method = "seen", in = "x", out = "before" },
             { type = "generator", generator = "a", in = "x", out = "y" }]
losses = [{ type = "direct", key = "y" }, { type = "direct", key = "before", weight = 0 }]
)";

TEST(Engine, EveryMicroBatchStartsFromThePhasesBuffersAndTheFirstsAreKept) {
  ProbeRun run(kOnePhase);
  run.step();
  EXPECT_EQ(run.metric("loss"), 5);
  EXPECT_EQ(run.metric("p/loss/before"), 0);
  EXPECT_NEAR(run.metric("p/grad_norm"), std::hypot(2.5, 1), 1e-6);
  EXPECT_EQ(run.saved(network_file_name("a"), "seen"), 1);
  EXPECT_EQ(run.saved(ema_file_name("a"), "seen"), 1);
  EXPECT_NEAR(run.saved(ema_file_name("a"), "gain"), 1.875, 1e-6);
  run.step();
  EXPECT_EQ(run.metric("p/loss/before"), 1);
  run.engine.check_replicas();
}

TEST(Engine, OneBadMicroBatchSkipsTheUpdateEverywhereAndChangesNothing) {
  ProbeRun run(kOnePhase);
  const StepResult result = run.step({1, 2, 3, INFINITY});
  ASSERT_EQ(result.skips.size(), 1U);
  EXPECT_THAT(result.skips[0].cause, ::testing::HasSubstr("p/loss/y is inf in micro-batch 3"));
  EXPECT_THAT(result.skips[0].items, ::testing::ElementsAre("item 3"));
  EXPECT_EQ(run.engine.progress().step, 1);
  EXPECT_EQ(run.saved(network_file_name("a"), "gain"), 2);
  EXPECT_EQ(run.saved(network_file_name("a"), "seen"), 0);
  EXPECT_EQ(run.saved(optimizer_file_name("p"), "a.gain.step"), 0);
  EXPECT_EQ(run.saved(kEngineFileName, "ema_updates.a"), 0);
  EXPECT_TRUE(run.step().skips.empty());
  EXPECT_TRUE(run.engine.progress().skips_in_a_row.empty());
}

TEST(Engine, StepsReadNothingAndFlushLaterAsTheyWouldHaveAtOnce) {
  const std::vector<std::vector<double>> steps = {
      {0.1, 0.2, 0.3, 0.7}, {NAN, 2, 3, 4}, {1, 2, 3, INFINITY}, {0.3, 0.1, 5, 1}, {1, NAN, 1, 1}};
  Recipe recipe = probe_recipe(kOnePhase, "precision = 'fp16', shard_optimizer = true");
  recipe.phases[0].optimizer->use_aten = true;
  ProbeRun late(std::move(recipe));
  {
    const testing::HostReads reads;
    for (const auto& values : steps) late.advance(values);
    EXPECT_EQ(reads.count(), 0);
    late.saved(network_file_name("a"), "gain");
    EXPECT_EQ(reads.count(), 1);
  }
  const StepResult result = late.engine.flush();
  EXPECT_EQ(result.steps, 5);
  std::vector<std::pair<int64_t, int64_t>> skips;
  for (const Skip& skip : result.skips) skips.emplace_back(skip.step, skip.in_a_row);
  EXPECT_EQ(skips, (decltype(skips){{2, 1}, {3, 2}, {5, 1}}));
  EXPECT_THAT(result.skips.at(2).items, ::testing::ElementsAre("item 1"));
  EXPECT_EQ(late.saved(optimizer_file_name("p"), "a.gain.step"), 2);

  ProbeRun once(kOnePhase);
  ProbeRun each(kOnePhase);
  for (int i = 1; i < 9; ++i) {
    for (ProbeRun* run : {&once, &each}) run->advance({0.1 * i, 1e-9, 1e7 / i, -0.7});
    each.engine.flush();
  }
  once.engine.flush();
  for (const char* name : {"loss", "p/loss/before", "p/grad_norm"})
    EXPECT_EQ(once.metric(name), each.metric(name)) << name;
}

TEST(Engine, AnOverflowOnOneRankHalvesTheLossScaleOnAllAndIsNoSkip) {
  ProbeRun run(R"(
networks.a = { type = "probe" }
[[phases]]
name = "p"
trains = ["a"]
optimizer = { type = "sgd", lr = 0.125 }
injectors = [{ type = "generator", generator = "a", method = "linear", in = "x", out = "y" }]
losses = [{ type = "direct", key = "y" }]
)",
               "exact = true, precision = 'fp16'");
  // Float16 ends at 65,504, so the last micro-batch's gradient fits from a scale of 2^12 down.
  for (const double scale : {32768, 16384, 8192, 4096}) {
    const StepResult result = run.step({1, 1, 1, 9});
    EXPECT_TRUE(result.skips.empty());
    EXPECT_EQ(result.rates.at("p/loss_scale"), scale);
    EXPECT_EQ(run.saved(network_file_name("a"), "gain"), 2);
  }
  run.step({1, 1, 1, 9});
  EXPECT_EQ(run.saved(network_file_name("a"), "gain"), 2 - (0.125 * 3));
  EXPECT_DOUBLE_EQ(run.metric("p/grad_norm"), std::hypot(3, 1));
  EXPECT_EQ(run.saved(optimizer_file_name("p"), "loss_scale"), 4096);
}

TEST(Engine, GradientsPassThroughWhatAPhaseDoesNotTrain) {
  ProbeRun run(R"(
networks.a = { type = "probe", freeze = ["bias"], ema = true }
networks.b = { type = "probe" }
networks.fixed = { type = "probe", weights = "random" }
[[phases]]
name = "first"
trains = ["a"]
optimizer = { type = "adam", lr = 0.25 }
injectors = [{ type = "generator", generator = "a", in = "x", out = "y" },
             { type = "generator", generator = "b", in = "y", out = "z" },
             { type = "generator", generator = "fixed", in = "z", out = "w" }]
losses = [{ type = "direct", key = "w" }]
[[phases]]
name = "second"
after = 1
trains = ["b"]
optimizer = { type = "adam", lr = 0.25 }
injectors = [{ type = "generator", generator = "b", in = "y", out = "z" }]
losses = [{ type = "direct", key = "z" }]
)");
  run.step();
  EXPECT_EQ(run.metric("first/grad_norm"), 10);  // mean(x) through two gains of 2; no bias.
  EXPECT_EQ(run.saved(network_file_name("b"), "gain"), 2);
  EXPECT_EQ(run.saved(network_file_name("fixed"), "seen"), 0);  // In eval mode.
  run.step();
  EXPECT_NEAR(run.metric("second/grad_norm"), std::hypot(2.5 * 1.75, 1), 1e-5);  // y is detached.
  EXPECT_NEAR(run.saved(network_file_name("b"), "gain"), 1.75, 1e-6);
  EXPECT_EQ(run.saved(network_file_name("a"), "bias"), 0);
  EXPECT_EQ(run.saved(kEngineFileName, "ema_updates.a"), 2);  // Once an update, not once a phase.
}

TEST(Engine, InitializationFromDataSeesTheRawWeightsOfOtherNetworks) {
  ProbeRun run(R"(
networks.a = { type = "probe", ema = { rate = 0.5, warmup = false } }
networks.b = { type = "probe_from_data" }
[[phases]]
name = "first"
before = 1
trains = ["a"]
optimizer = { type = "sgd", lr = 0.25 }
injectors = [{ type = "generator", generator = "a", in = "x", out = "y" }]
losses = [{ type = "direct", key = "y" }]
[[phases]]
name = "second"
after = 1
trains = ["b"]
optimizer = { type = "adam", lr = 0 }
injectors = [{ type = "generator", generator = "a", in = "x", out = "u" },
             { type = "generator", generator = "b", in = "u", out = "z" }]
losses = [{ type = "direct", key = "z" }]
)");
  run.recipe.networks.at("a").ema.delivered = true;
  run.step();
  ASSERT_EQ(run.saved(network_file_name("a"), "gain"), 1.375);
  ASSERT_NE(run.saved(ema_file_name("a"), "gain"), 1.375);
  run.step();
  EXPECT_EQ(run.saved(network_file_name("b"), "bias"), (1.375 * 10) - (0.25 * 4));
}

TEST(Engine, DropoutFollowsTheStepAndNotTheGeneratorsState) {
  const std::string text = R"(
networks.a = { type = "probe" }
[[phases]]
name = "p"
trains = ["a"]
optimizer = { type = "adam", lr = 0 }
injectors = [{ type = "generator", generator = "a", method = "drop", in = "x", out = "y" }]
losses = [{ type = "direct", key = "y" }]
)";
  ProbeRun run(text);
  ProbeRun again(text);
  run.step();
  at::rand({100});
  again.step();
  EXPECT_EQ(run.metric("loss"), again.metric("loss"));
  run.step();
  EXPECT_NE(run.metric("loss"), again.metric("loss"));
}

TEST(Engine, AReplicaThatDiffersIsNamed) {
  ProbeRun run(kOnePhase);
  const int last = testing::world().size() - 1;
  if (last == 0) GTEST_SKIP() << "one rank has no replica";
  if (testing::world().rank() == last)
    run.engine.networks().at("a").network().parameters()[0].tensor.detach().add_(1e-6);
  EXPECT_THAT([&] { run.engine.check_replicas(); },
              ::testing::ThrowsMessage<Error>(
                  ::testing::HasSubstr(fmt::format("rank 0 and rank {} on", last))));
}

}  // namespace
}  // namespace lockstep
