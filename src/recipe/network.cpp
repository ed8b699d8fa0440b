#include "recipe/network.h"

#include "run/checkpoints.h"

namespace lockstep {
namespace {

// Returns the table that the network has in the run that its weights name, if they name one.
std::optional<Node> network_table_in_run(const std::string& name, const Node& weights) {
  Node copy = weights;
  WeightsSpec source;
  Problems reported_later;
  read_option(copy, Place{reported_later, ""}, source);
  if (reported_later.count() > 0 || source.random || !weights_name_a_run(source.from))
    return std::nullopt;
  try {
    const Checkpoint checkpoint = find_checkpoint(source.from, Verify::kManifest);
    const fs::path file = checkpoint.recipe_file();
    const Node recipe = parse_toml(read_file(file), file.string(), checkpoint.folder);
    const Node* networks = recipe.find("networks");
    const Node* table =
        networks ? networks->find(checkpoint.choose_network(source.network, name)) : nullptr;
    return table != nullptr ? std::optional(*table) : std::nullopt;
  } catch (const InputError&) {
    // A resumed run no longer needs the source, and a new run reports this when it loads weights.
    return std::nullopt;
  }
}

}  // namespace

void WeightsSpec::declare(Options& options) {
  options
      .add("from", from,
           "A safetensors file, an index of shards or its folder; a run, RUN@best, RUN@STEP or a "
           "checkpoint.")
      .required();
  options.add("network", network,
              "Which of the run's networks. By default its only one, or that of the same name.");
  options.add("ema", ema,
              "Takes the run's averaged weights. By default it does if the run validated those.");
  options.add("prefix", prefix, "Takes only the keys that start with this, and strips it.");
  options.add("skip", skip, "Patterns of keys that are not loaded, such as \"head.*\".");
}

void WeightsSpec::read(Node& node, const Place& place) {
  const auto* text = node.as<std::string>();
  if (text == nullptr) {
    read_table(node, place, *this);
  } else if (*text == "random") {
    random = true;
  } else {
    OptionType<fs::path>::read(node, place, from);
  }
}

bool weights_name_a_run(const fs::path& from) {
  if (!names_a_run(from)) return false;
  return !fs::exists(from) || fs::exists(from / "recipe.toml") || !checkpoint_steps(from).empty();
}

void EmaSpec::declare(Options& options) {
  EmaOptions::declare(options);
  options.add("deliver", deliver,
              "Validation, samples, `infer` and `export` take the average. By default they do, "
              "unless validation calls the network both with and without `ema`.");
}

void EmaSpec::read(Node& node, const Place& place) {
  if (const auto* flag = node.as<bool>()) {
    enabled = *flag;
  } else {
    enabled = true;
    read_table(node, place, *this);
  }
}

void NetworkSpec::declare(Options& options) {
  options.add("weights", weights, "Its first weights; read at step 0 only.")
      .on_resume(OnResume::kFree);
  options.add("freeze", freeze, "Patterns of parameters that are never updated.")
      .on_resume(OnResume::kAccept);
  options.add("ema", ema, "Keeps an exponential moving average of its weights.")
      .on_resume(OnResume::kAccept);
  options
      .add("recompute", recompute,
           "Works its activations out again in the backward pass instead of keeping them.")
      .on_resume(OnResume::kFree);
}

void NetworkSpec::read(Node& node, const Place& place) {
  where = fmt::format("{}: {}", node.origin.place, place.path);
  architecture = Architecture::registry().read(node, place, [&](Options& o) { declare(o); });
}

void inherit_network_options(Node& tree) {
  Node* networks = tree.find("networks");
  if (networks == nullptr || networks->as<Node::Table>() == nullptr) return;
  for (auto& [name, table] : *networks->as<Node::Table>()) {
    const Node* weights = table.find("weights");
    const auto theirs = weights != nullptr ? network_table_in_run(name, *weights) : std::nullopt;
    if (!theirs || theirs->find("type") == nullptr) continue;
    const Node* type = table.find("type");
    if (type != nullptr && type->text() != theirs->find("type")->text()) continue;
    for (const auto& [key, value] : *theirs->as<Node::Table>()) {
      const bool of_that_run =
          key == "freeze" || key == "ema" || key == "recompute" || key == "given";
      if (!of_that_run && table.find(key) == nullptr) table.set(key, value);
    }
  }
}

}  // namespace lockstep
