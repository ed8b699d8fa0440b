// However a batch is cut into micro-batches and ranks, and however those are padded, each loss has
// the value and the gradient of one plain pass over the whole batch.
#include <ATen/ATen.h>

#include "core/tensor/noise.h"
#include "engine/engine.h"
#include "recipe/flow.h"
#include "support/files.h"
#include "support/host_reads.h"
#include "support/ranks.h"

namespace lockstep::loss_cuts {
namespace {

constexpr int64_t kBatch = 12;
constexpr int64_t kChannels = 3;

// `forward` acts on each position alone. `judge` gives a strided map and a pooled one. `mean` is a
// loss of its own over the true positions, with their number.
class Tiny final : public NativeNetwork {
 public:
  explicit Tiny(const Init& init) : NativeNetwork(init) {
    mix_ = Scope(*this).constant("mix", {kChannels, kChannels, 1}, 0);
    taps_ = Scope(*this).constant("taps", {2, kChannels, 4}, 0);
    for (const at::Tensor& weight : {mix_, taps_})
      weight.detach().copy_(normal_noise(Key(weight.numel()), weight.sizes(), at::kDouble) / 2);
  }
  std::vector<std::string> methods() const override {
    return {"forward", "judge", "mean", "embed"};
  }
  Values call(const std::string& method, const Values& arguments) override {
    ++calls;
    const at::Tensor& x = arguments.at(0).tensor();
    if (method == "judge") {
      const at::Tensor maps = at::conv1d(x, taps_, {}, 3, 1).sin();
      return {maps, at::conv1d(x, taps_.narrow(2, 0, 1)).sum(2).repeat({1, 4}).tanh()};
    }
    const at::Tensor y = at::conv1d(x, mix_).tanh() + 0.25;
    if (method == "forward") return {y};
    if (method == "embed") return {y.select(2, 0), y.select(2, 1)};
    const at::Tensor counted = at::arange(x.size(2)) < arguments.at(1).tensor().unsqueeze(1) - 20;
    return {(y.select(1, 0) * counted).sum() / counted.sum(), counted.sum()};
  }

  static inline int calls = 0;

 private:
  at::Tensor mix_;
  at::Tensor taps_;
};

struct TinyType final : Architecture {
  void declare(Options& /*options*/) override {}
  std::unique_ptr<Network> build(const Init& init) const override {
    return std::make_unique<Tiny>(init);
  }
};

// Its count is a tensor, as on a GPU those are that the host cannot know.
struct CountedOnDevice final : Loss {
  void declare(Options& /*options*/) override {}
  std::vector<std::string> inputs(int64_t /*step*/) const override { return {"y"}; }
  Terms compute(const State& state, const Context& /*context*/) const override {
    const at::Tensor y = state.padding("y").fill(state.tensor("y"));
    const Count count{.on_device = y.gt(1.15).sum().to(at::kDouble)};
    return {{count.divide((y * y.gt(1.15)).sum()), count}};
  }
};

void register_test_types() {
  static const bool registered = [] {
    Architecture::registry_to_extend().add<TinyType>("tiny", "");
    return true;
  }();
  EXPECT_TRUE(registered);
}

struct Case {
  std::string type;
  std::string options;
  std::string injectors;  // These follow the injector that makes y of x.
  // It is documented as a statistic of its micro-batch, so only the ranks may not change it.
  bool couples_samples = false;
};

std::vector<Case> cases() {
  const std::string pair = "fake = 'y', real = 'target'";
  const std::string maps = pair + ", network = 'net', method = 'judge'";
  const std::string spectrum =
      "sampling_rate = 8000, filter_length = 16, win_length = 16, hop_length = 5, "
      "n_mel_channels = 3, mel_fmax = 4000";
  const std::string call = "{ type = 'generator', generator = 'net', ";
  const std::string mono = "{ type = 'indices_extractor', in = 'y', out = ['a', 'b', 'c'] }, ";
  std::vector<Case> all = {
      {"counted_on_device", "key = 'y'"},
      {"direct", "key = 'y'"},
      {"direct", "key = 'seen'", call + "method = 'judge', in = 'blank', out = 'seen' }"},
      {"direct", "key = 'own', count = 'n'",
       call + "method = 'mean', in = ['x', 'x_length'], out = ['own', 'n'] }"},
      {"direct", "key = 'z'", "{ type = 'pad', in = 'y', out = 'z', multiple = 16 }"},
      {"direct", "key = 'z'", "{ type = 'concatenate', in = ['y', 'x'], out = 'z', dim = 1 }"},
      {"direct", "key = 'z'", "{ type = 'concatenate', in = ['y', 'x'], out = 'z', dim = 0 }"},
      {"direct", "key = 'z'", "{ type = 'decompose_dimension', in = 'y', out = 'z', dim = 1 }"},
      {"direct", "key = 'back'",
       "{ type = 'decompose_dimension', in = 'y', out = 'z', dim = 2 }, { type = "
       "'recompose_dimension', in = 'z', out = 'back', reverse_shape = 'z_reverse_shape', "
       "reverse_permute = 'z_reverse_permute' }"},
      {"direct", "key = 'z'",
       "{ type = 'interpolate', in = 'y', out = 'z', scale_factor = 2, mode = 'nearest' }"},
      {"direct", "key = 'z'",
       "{ type = 'audio_resample', in = 'y', out = 'z', input_sample_rate = 3, "
       "output_sample_rate = 2 }"},
      {"direct", "key = 'z'",
       mono + "{ type = 'mel_spectrogram', in = 'a', out = 'z', " + spectrum + " }"},
      {"pixel", pair},
      {"pixel", pair + ", criterion = 'charbonnier'"},
      {"psnr", pair + ", low = -2, high = 2"},
      {"total_variation", "key = 'y', criterion = 'l2'"},
      {"cross_entropy", "logits = 'y', labels = 'labels'"},
      {"cross_entropy", "logits = 'y', labels = 'labels', label_smoothing = 0.1"},
      {"cross_entropy", "logits = 'y', labels = 'shares', label_smoothing = 0.1"},
      {"binary_cross_entropy", "logits = 'y', labels = 'shares', pos_weight = [1, 2, 3]"},
      {"binary_cross_entropy", "logits = 'a', labels = 'flags'", mono},
      {"ctc", "logits = 'y', labels = 'ids', class_dim = 1"},
      {"ctc", "logits = 'y', labels = 'ids', class_dim = 1, reduction = 'per_label'"},
      {"info_nce", "a = 'p', b = 'q'", call + "method = 'embed', in = 'x', out = ['p', 'q'] }"},
      {"feature", maps + ", map_weights = [1, 3]"},
      {"feature_matching", pair},
      {"gram", maps + ", results = 0"},
      {"distribution", maps + ", results = 0"},
      {"distribution", "fake = 'p', real = 'q', sorted = true",
       "{ type = 'sort_channels', in = 'y', out = 'p' }, "
       "{ type = 'sort_channels', in = 'target', out = 'q' }"},
      {"contrast", pair + ", negatives = 'others'",
       "{ type = 'nearest_other', fake = 'y', real = 'target', out = 'others' }", true},
      {"mel", pair + ", " + spectrum},
      {"mel", pair + ", framing = 'same', pad_mode = 'zeros', " + spectrum},
      {"mel", pair + ", framing = 'valid', " + spectrum},
      {"multi_resolution_stft",
       pair + ", filter_lengths = [16, 8], hop_lengths = [5, 2], win_lengths = [12, 8]"},
      {"r1_penalty", "real = 'x', network = 'net', method = 'judge'"},
      // Both ends are one point, since each micro-batch draws its own shares.
      {"gradient_penalty", "fake = 'x', real = 'x', network = 'net', method = 'judge'"},
      {"denoising", pair},
      {"denoising", pair + ", reduction = 'sum'"},
      {"score_distillation", "in = 'y', gradient = 'target'"}};
  for (const std::string variant :
       {"non_saturating", "least_squares", "hinge", "wasserstein", "relativistic"}) {
    for (const char* type : {"generator_gan", "discriminator_gan"})
      all.push_back({type, maps + ", variant = '" + variant + "'", "", variant == "relativistic"});
  }
  return all;
}

// The second loss counts samples, and so differs in its counts from nearly every case's.
Recipe recipe_of(const Case& c, int64_t micro_batch, bool exact) {
  register_test_types();
  // The registry has no such loss, so it takes the place of one that reads the same key.
  const bool own_loss = c.type == "counted_on_device";
  Recipe recipe = read_recipe(parse_toml(fmt::format(R"(
run = {{ steps = 9, batch = {}, micro_batch = {}, exact = {}, precision = "fp64" }}
networks.net = {{ type = "tiny" }}
[[phases]]
name = "p"
trains = ["net"]
optimizer = {{ type = "sgd", lr = 1 }}
injectors = [{{ type = "generator", generator = "net", in = "x", out = "y" }}, {}]
losses = [{{ name = "it", type = "{}", {} }},
          {{ type = "psnr", fake = "y", real = "x", low = -2, high = 2, weight = 0.01 }}]
)",
                                                     kBatch, micro_batch, exact, c.injectors,
                                                     own_loss ? "direct" : c.type, c.options)));
  if (own_loss) recipe.phases[0].losses[0].loss = std::make_shared<CountedOnDevice>();
  return recipe;
}

// Returns samples `first` and on of the seed's batch, padded a little further than need be, with
// rubbish.
MicroBatch micro_batch_of(int64_t seed, int64_t first, int64_t samples, bool ragged) {
  std::vector<int64_t> lengths;
  for (int64_t b = first; b < first + samples; ++b)
    lengths.push_back(ragged ? Random(Key(seed).fold(b)).integer(17, 40) : 24);
  const Key cut = Key(seed).fold(first).fold(samples);
  const int64_t size = std::ranges::max(lengths) + (ragged ? Random(cut).integer(0, 2) : 0);
  const auto padded = [&](const std::string& key) {
    at::Tensor all = normal_noise(cut, {samples, kChannels, size}, at::kDouble) * 3;
    for (int64_t b = 0; b < samples; ++b) {
      all[b].narrow(1, 0, lengths[b]) =
          normal_noise(Key(seed).fold(key).fold(first + b), {kChannels, lengths[b]}, at::kDouble);
    }
    return all;
  };
  const at::Tensor x = padded("x");
  const at::Tensor beyond = at::arange(size) >= at::tensor(lengths).unsqueeze(1);
  at::Tensor labels = padded("labels").argmax(1).masked_fill(x.select(1, 0) > 0.5, -100);
  if (first < 2) labels.narrow(0, 0, std::min(samples, 2 - first)).fill_(-100);
  // Each sample has up to six ids, of 1 and 2.
  const at::Tensor ids =
      (x.select(1, 1).narrow(1, 0, 6).gt(0) + 1)
          .masked_fill(at::arange(6) >= at::tensor(lengths).unsqueeze(1) % 7, -100);

  MicroBatch batch{{{"x", x},
                    {"ids", ids},
                    {"flags", labels.clamp_max(1)},
                    {"x_length", at::tensor(lengths)},
                    {"blank", x.masked_fill(beyond.unsqueeze(1), 0)},
                    {"target", padded("target")},
                    {"shares", padded("shares").softmax(1)},
                    {"labels", labels.masked_fill(beyond, 1)},
                    {"sigma", 1 + x.select(2, 0).select(1, 0).abs()}}};
  batch.samples = samples;
  for (const char* key : {"x", "blank", "target", "shares"}) batch.true_lengths[key][2] = lengths;
  for (const char* key : {"labels", "flags"}) batch.true_lengths[key][1] = lengths;
  return batch;
}

at::Tensor weights_of(const Networks& networks) {
  std::vector<at::Tensor> flat;
  for (const auto& [name, tensor] : networks.at("net").network().parameters())
    flat.push_back(tensor.detach().flatten());
  return at::cat(flat);
}

struct Result {
  std::map<std::string, double> metrics;
  at::Tensor gradient;
};

// Uses plain autograd for the mean of passes over `samples` samples at a time.
Result plain_passes(const Case& c, int64_t seed, int64_t samples) {
  const Recipe recipe = recipe_of(c, samples, false);
  Networks networks = build_networks(recipe, at::kCPU, false);
  learn_only(networks, {"net"});
  const Runner runner(networks, at::kCPU, at::kDouble);
  const double share = static_cast<double>(samples) / kBatch;
  Result result;
  for (int64_t first = 0; first < kBatch; first += samples) {
    State state = runner.state_of(micro_batch_of(seed, first, samples, !c.couples_samples));
    const PhaseResult pass = runner.run_phase(recipe.phases[0], state, {.samples = samples});
    for (const auto& metric : pass.metrics)
      result.metrics[metric.name] += metric.term.mean.item<double>() * share;
    result.metrics["loss"] += pass.total.item<double>() * share;
    (pass.total * share).backward();
  }
  std::vector<at::Tensor> flat;
  for (const auto& [name, tensor] : networks.at("net").network().parameters())
    flat.push_back((tensor.grad().defined() ? tensor.grad() : at::zeros_like(tensor)).flatten());
  result.gradient = at::cat(flat);
  result.metrics["p/grad_norm"] = result.gradient.norm().item<double>();
  return result;
}

struct CutRun {
  CutRun(const Case& c, int64_t micro_batch, bool exact)
      : recipe(recipe_of(c, micro_batch, exact)),
        engine(recipe, data, testing::world(), {{0, true}}, {}) {}

  std::vector<MicroBatch> batches(int64_t seed, bool ragged) const {
    std::vector<MicroBatch> mine;
    const int64_t size = recipe.run.micro_batch;
    for (int64_t i = engine.own_micro_batches().begin; i < engine.own_micro_batches().end; ++i)
      mine.push_back(micro_batch_of(seed, i * size, size, ragged));
    return mine;
  }

  // Leaves the weights as they were.
  Result step(const std::vector<MicroBatch>& mine) {
    const at::Tensor before = weights_of(engine.networks());
    std::vector<at::Tensor> saved;
    const NamedTensors parameters = engine.networks().at("net").network().parameters();
    for (const auto& [name, tensor] : parameters) saved.push_back(tensor.detach().clone());
    engine.progress().unlogged.clear();
    EXPECT_TRUE(engine.step(mine).skips.empty());
    Result result{{}, before - weights_of(engine.networks())};
    for (const auto& [name, mean] : engine.progress().unlogged) result.metrics[name] = mean.value();
    for (size_t i = 0; i < saved.size(); ++i) parameters[i].tensor.detach().copy_(saved[i]);
    return result;
  }

  Recipe recipe;
  Dataset data{DataTables()};
  Engine engine;
};

TEST(LossCuts, EveryLossHasACase) {
  std::set<std::string> missing;
  for (const auto& type : Loss::registry().types()) missing.insert(type.name);
  missing.erase("python");  // It needs an interpreter: see tests/e2e/test_python_training.py.
  for (const Case& c : cases()) missing.erase(c.type);
  EXPECT_TRUE(missing.empty()) << "cases() has none of " << ::testing::PrintToString(missing);
}

TEST(LossCuts, EachCutGivesTheLossAndGradientOfOnePlainPass) {
  int64_t seed = 0;
  for (const Case& c : cases()) {
    for (const int64_t micro_batch : {1, 2, 3, 4, 6}) {
      ++seed;
      if (kBatch / micro_batch < testing::world().size()) continue;
      if (c.couples_samples && micro_batch == 1) continue;
      SCOPED_TRACE(fmt::format("{}, {}; {}; seed {}, micro_batch {}", c.type, c.options,
                               c.injectors, seed, micro_batch));
      const Result plain = plain_passes(c, seed, c.couples_samples ? micro_batch : kBatch);
      CutRun run(c, micro_batch, /*exact=*/seed % 2 == 0);
      const std::vector<MicroBatch> mine = run.batches(seed, !c.couples_samples);
      const Result cut = run.step(mine);
      for (const auto& [name, value] : plain.metrics) {
        // The accuracy is a float32.
        const double tolerance = name == "p/accuracy" ? 1e-6 : 1e-10;
        EXPECT_NEAR(cut.metrics.at(name), value, tolerance * (1 + std::abs(value))) << name;
      }
      EXPECT_TRUE(cut.gradient.allclose(plain.gradient, 1e-9, 1e-11));

      // By now the engine knows which losses are uneven. A resumed one does not.
      const Result again = run.step(mine);
      EXPECT_EQ(again.metrics.at("loss"), cut.metrics.at("loss"));
      EXPECT_TRUE(again.gradient.allclose(cut.gradient, 0, run.recipe.run.exact ? 0 : 1e-13));
    }
  }
}

const Case& labelled_case() {
  static const Case labelled{"cross_entropy", "logits = 'y', labels = 'labels'"};
  return labelled;
}

TEST(LossCuts, AStepWithNothingToCountIsZero) {
  CutRun run(labelled_case(), 3, false);
  std::vector<MicroBatch> mine = run.batches(1, true);
  for (MicroBatch& batch : mine)
    std::ranges::find(batch.tensors, "labels", &NamedTensor::name)->tensor.fill_(-100);
  run.step(run.batches(1, true));
  const Result result = run.step(mine);
  EXPECT_EQ(result.metrics.at("p/loss/it"), 0);
  EXPECT_EQ(result.metrics.at("p/accuracy"), 0);
  EXPECT_TRUE(result.gradient.isfinite().all().item<bool>());
}

TEST(LossCuts, CountingLabelsRunsNoNetworkAndNoCountIsWaitedFor) {
  for (const Case& c : {labelled_case(), Case{"counted_on_device", "key = 'y'"}}) {
    CutRun run(c, 3, false);
    const std::vector<MicroBatch> mine = run.batches(1, true);
    run.step(mine);
    Tiny::calls = 0;
    const testing::HostReads reads;
    run.engine.advance(mine);
    EXPECT_EQ(reads.count(), 0);
    // Any other count takes a pass over all but the rank's first micro-batch.
    EXPECT_EQ(Tiny::calls, c.type == "cross_entropy" ? mine.size() : (2 * mine.size()) - 1);
  }
}

TEST(LossCuts, EvenCountsTakeOnePass) {
  CutRun run({"direct", "key = 'y'"}, 3, true);
  const std::vector<MicroBatch> mine = run.batches(1, false);
  Tiny::calls = 0;
  run.step(mine);
  EXPECT_EQ(Tiny::calls, mine.size());
}

TEST(LossCuts, ARefusalOnTheDeviceEndsTheRunWhenMetricsAreRead) {
  Meter meter;
  std::map<std::string, Mean> means;
  meter.refuse_if(at::zeros({}, at::kBool), "sound");
  meter.refuse_if(at::ones({}, at::kBool), "a wrong label");
  EXPECT_INPUT_ERROR(meter.gather_into(testing::world(), means), "a wrong label");
}

}  // namespace
}  // namespace lockstep::loss_cuts
