#include "recipe/record.h"

#include "loader/dataset.h"

namespace lockstep {
namespace {

// Only the training store decides a table's identity, so a lost validation store is done without.
DataTables table_with_partners(const DataTables& tables, const std::string& leader) {
  DataTables group;
  for (const auto& [key, options] : tables) {
    if (key != leader && options.paired_with != leader) continue;
    DataOptions& copy = group[key] = options;
    if (!copy.validation.path.empty() && !fs::exists(copy.validation.path)) copy.validation = {};
  }
  return group;
}

}  // namespace

TableRecords recorded_tables(const Checkpoint& checkpoint) {
  const Progress& progress = checkpoint.progress;
  if (!progress.tables.empty() || progress.stores.empty()) return progress.tables;
  const DataTables tables = load_recipe(checkpoint.recipe_file()).data;
  TableRecords records;
  for (const auto& [leader, options] : tables) {
    if (!options.paired_with.empty()) continue;
    try {
      const DataSet data(table_with_partners(tables, leader));
      for (const auto& [key, identity] : data.identities()) {
        const auto trained = progress.stores.find(key);
        if (trained != progress.stores.end() && trained->second == identity)
          records[key] = data.records().at(key);
      }
    } catch (const InputError&) {
      continue;  // The store is gone, or no longer fits the recipe.
    }
  }
  return records;
}

bool delivers_average(const Checkpoint& checkpoint, const std::string& network) {
  if (!checkpoint.has(ema_file_name(network))) return false;
  const auto& recorded = checkpoint.progress.validates_average;
  if (const auto found = recorded.find(network); found != recorded.end()) return found->second;
  // The first release validated the raw weights wherever a call did not ask for the average.
  const Recipe recipe = load_recipe(checkpoint.recipe_file());
  return !recipe.validates() || !recipe.validation_calls(network).plain;
}

fs::path weights_path(const std::string& name, const WeightsSpec& spec, Verify verify) {
  if (weights_name_a_run(spec.from)) {
    const Checkpoint checkpoint = find_checkpoint(spec.from, verify);
    const std::string network = checkpoint.choose_network(spec.network, name);
    return checkpoint.weights_file(network,
                                   spec.ema ? *spec.ema : delivers_average(checkpoint, network));
  }
  if (!spec.network.empty() || spec.ema) {
    fail_input("'network' and 'ema' choose among a run's weights, but {} is no run",
               spec.from.string());
  }
  return spec.from;
}

}  // namespace lockstep
