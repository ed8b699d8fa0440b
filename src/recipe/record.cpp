#include "recipe/record.h"

#include "core/file_system.h"
#include "core/tensor/safetensors_set.h"
#include "loader/dataset.h"

namespace lockstep {
namespace {

// Only the training store decides a table's identity, so a lost validation store is done without.
DataTables table_with_partners(const DataTables& tables, const std::string& leader) {
  DataTables group;
  for (const auto& [key, options] : tables) {
    if (key != leader && options.paired_with != leader) continue;
    DataOptions& copy = group[key] = options;
    copy.trained.emplace();
    if (!copy.validation.path.empty() && !path_exists(copy.validation.path)) copy.validation = {};
  }
  return group;
}

// The rest of the recipe is not read, since it may use types that this program lacks.
DataTables tables_of_recipe(const Checkpoint& checkpoint) {
  const fs::path file = checkpoint.recipe_file();
  Node recipe = parse_toml(read_file(file), file.string(), checkpoint.folder);
  DataTables tables;
  Problems problems;
  if (Node* data = recipe.find("data")) read_option(*data, Place{problems, "data"}, tables);
  problems.throw_if_any();
  return tables;
}

// Reads back the "data.KEY" that export_metadata.cpp writes.
TrainedTables tables_of_export(const SafetensorsHeader& header) {
  constexpr std::string_view kData = "data.";
  TrainedTables tables;
  if (!header.metadata.contains("lockstep_export")) return tables;
  for (const auto& [name, text] : header.metadata) {
    if (!name.starts_with(kData)) continue;
    Node table = *parse_toml("table = " + text).find("table");
    if (table.as<Node::Table>() == nullptr) fail_type(table, "a table");
    Problems problems;
    TableRecord record;
    if (Node* side = table.find("stored_short_side"))
      read_option(*side, Place{problems, name}, record.short_side);
    if (Node* channels = table.find("stored_channels"))
      read_option(*channels, Place{problems, name}, record.channels);
    table.erase("stored_short_side");
    table.erase("stored_channels");
    table.set("store", Node(std::string(".")));  // A store is required, but never opened.
    DataOptions options;
    read_option(table, Place{problems, name}, options);
    problems.throw_if_any();
    record.kind = options.kind;
    record.sample_rate = options.sample_rate.value_or(0);
    tables.records.try_emplace(name.substr(kData.size()), std::move(record));
    tables.options.try_emplace(name.substr(kData.size()), std::move(options));
  }
  return tables;
}

}  // namespace

TableRecords recorded_tables(const Checkpoint& checkpoint) {
  const Progress& progress = checkpoint.progress;
  if (!progress.tables.empty() || progress.stores.empty()) return progress.tables;
  const DataTables tables = tables_of_recipe(checkpoint);
  TableRecords records;
  for (const auto& [leader, options] : tables) {
    if (!options.paired_with.empty()) continue;
    try {
      const Dataset data(table_with_partners(tables, leader));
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

TrainedTables trained_tables(const WeightsSpec& weights) {
  std::optional<Checkpoint> checkpoint;
  SafetensorsHeader header;
  try {
    if (weights_name_a_run(weights.from)) {
      checkpoint = find_checkpoint(weights.from, Verify::kManifest);
    } else {
      header = SafetensorsSet(weights.from).header();
    }
  } catch (const InputError&) {
    return {};
  }
  if (!checkpoint) return tables_of_export(header);
  return {tables_of_recipe(*checkpoint), recorded_tables(*checkpoint)};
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
