#include "recipe/preparation.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "core/log.h"
#include "loader/dataset.h"
#include "recipe/record.h"

namespace lockstep {
namespace {

using TableNames = std::set<std::string>;

// Returns the options that change a table's values, as a recipe would state them.
Node preparation_of(const DataOptions& options) {
  using Numbers = OptionType<std::vector<double>>;
  Node table;
  if (options.peak) table.set("peak", Node(*options.peak));
  if (options.scale.value != 1) table.set("scale", Node(options.scale.value));
  if (options.normalize) {
    Node& normalize = table.set("normalize", Node());
    normalize.set("mean", *Numbers::show(options.normalize->mean));
    normalize.set("std", *Numbers::show(options.normalize->std));
  }
  return table;
}

bool states_preparation(const Recipe& recipe, const std::string& key) {
  return recipe.data.at(key).changes_values() ||
         !recipe.tree.find("data")->find(key)->find("scale")->is_default;
}

// Finds the tables whose values reach the network without passing through any network first.
TableNames tables_feeding(const Recipe& recipe, const std::string& network) {
  std::map<std::string, TableNames> origins;
  for (const auto& [key, options] : recipe.data) origins[key] = {key};
  TableNames feeding;
  for (const InjectorSpec* spec : recipe.all_injectors()) {
    TableNames read;
    for (int64_t step = 0; step < spec->injector->period(); ++step) {
      for (const std::string& key : spec->injector->inputs(step))
        read.merge(TableNames(origins[key]));
    }
    for (const NetworkCall& call : spec->injector->calls()) {
      if (call.network == network) feeding.insert(read.begin(), read.end());
    }
    if (!spec->injector->calls().empty()) continue;
    for (const std::string& key : spec->injector->outputs())
      origins[key].insert(read.begin(), read.end());
  }
  return feeding;
}

bool holds_another_kind(const DataOptions& options, const TrainedTables& trained,
                        const std::string& name) {
  const auto record = trained.records.find(name);
  // An export of the first release may name no kind.
  if (record == trained.records.end() || record->second.kind.empty()) return false;
  try {
    return record->second.kind != read_table_record(options).kind;
  } catch (const InputError&) {
    return false;  // Inference needs no store, and training reports a missing one.
  }
}

[[noreturn]] void fail_to_prepare(const std::string& key, const std::string& cause) {
  fail_input(
      "data.{}: {}. State its `peak`, `scale` or `normalize`; scale = 1 takes the values as they "
      "are",
      key, cause);
}

// Finds the trained table that `key` stands for: that of its name, or the one that was renamed.
const DataOptions* trained_table(const Recipe& recipe, const std::string& key,
                                 const TableNames& feeding, const TrainedTables& trained,
                                 const std::string& source) {
  const DataOptions& own = recipe.data.at(key);
  if (trained.options.contains(key))
    return holds_another_kind(own, trained, key) ? nullptr : &trained.options.at(key);
  if (!feeding.contains(key)) return nullptr;
  std::vector<std::string> renamed;
  bool changes_values = false;
  for (const auto& [name, options] : trained.options) {
    if (feeding.contains(name) || holds_another_kind(own, trained, name)) continue;
    renamed.push_back(name);
    changes_values |= options.changes_values();
  }
  if (!changes_values) return nullptr;
  const auto is_new = [&](const std::string& name) { return !trained.options.contains(name); };
  if (renamed.size() == 1 && std::ranges::count_if(feeding, is_new) == 1)
    return &trained.options.at(renamed[0]);
  fail_to_prepare(
      key, fmt::format(
               "{} has no table of this name, so it may or may not be prepared like data.{} there",
               source, fmt::join(renamed, " or data.")));
}

}  // namespace

void inherit_preparation(Recipe& recipe, const std::optional<Checkpoint>& start) {
  std::map<std::string, std::pair<DataOptions, std::string>> chosen;  // Options and their source.
  for (const auto& [name, spec] : recipe.networks) {
    if (!spec.loads_weights()) continue;
    const TableNames feeding = tables_feeding(recipe, name);
    // A target must keep the scale of the input that it is paired with.
    TableNames unstated = feeding;
    for (const auto& [key, options] : recipe.data) {
      if (feeding.contains(options.paired_with)) unstated.insert(key);
      if (feeding.contains(key) && recipe.data.contains(options.paired_with))
        unstated.insert(options.paired_with);
    }
    std::erase_if(unstated,
                  [&](const std::string& key) { return states_preparation(recipe, key); });
    if (unstated.empty()) continue;

    const bool resumes = start && start->has(network_file_name(name));
    const WeightsSpec weights = resumes ? WeightsSpec{.from = start->folder} : *spec.weights;
    const std::string source = weights.from;
    const TrainedTables trained = trained_tables(weights);
    for (const std::string& key : unstated) {
      const DataOptions* table = trained_table(recipe, key, feeding, trained, source);
      if (table == nullptr) continue;
      const auto& [first, first_source] = chosen.try_emplace(key, *table, source).first->second;
      if (preparation_of(first).text() != preparation_of(*table).text())
        fail_to_prepare(key,
                        fmt::format("{} and {} prepared it differently", first_source, source));
    }
  }
  for (const auto& [key, choice] : chosen) {
    const auto& [trained, source] = choice;
    if (!trained.changes_values()) continue;
    DataOptions& options = recipe.data.at(key);
    options.peak = trained.peak;
    options.scale = trained.scale;
    options.normalize = trained.normalize;
    in_data_table(key, [&] { options.validate(); });
    const Node stated = preparation_of(trained);
    for (const auto& [option, value] : *stated.as<Node::Table>())
      recipe.tree.find("data")->find(key)->set(option, value);
    log::info("data.{} takes {} from {}; scale = 1 would take its values as they are", key,
              stated.text(), source);
  }
}

}  // namespace lockstep
