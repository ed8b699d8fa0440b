#include "tools/eval_data.h"

#include <algorithm>

#include "core/file_system.h"
#include "core/log.h"
#include "core/text.h"
#include "loader/augment/augmentation.h"
#include "recipe/classes.h"
#include "recipe/preparation.h"
#include "recipe/record.h"

namespace lockstep {
namespace {

using GivenStores = std::map<std::string, std::vector<fs::path>>;

GivenStores parse_stores(const DataTables& tables, const std::vector<std::string>& given) {
  std::vector<std::string> keys;
  for (const auto& [key, options] : tables) keys.push_back(key);
  GivenStores stores;
  for (const std::string& word : given) {
    const size_t equals = word.find('=');
    if (equals == std::string::npos || equals + 1 == word.size())
      fail_input("--data {} must be written KEY=STORE; for KEY, {}", word, suggest("", keys));
    const std::string key = word.substr(0, equals);
    if (!tables.contains(key))
      fail_input("--data: the recipe has no data table '{}'; {}", key, suggest(key, keys));
    const fs::path store = fs::weakly_canonical(fs::absolute(word.substr(equals + 1)));
    if (std::ranges::count(stores[key], store) > 0)
      fail_input("--data {} is given twice, so its items would count twice", word);
    stores[key].push_back(store);
  }
  return stores;
}

// Training's partners may well have the same names as the new items, so they never stand in.
void complete_partners(const DataTables& tables, GivenStores& stores) {
  for (const auto& [key, options] : tables) {
    const std::string& leader = options.paired_with;
    if (leader.empty() || stores.contains(key) == stores.contains(leader)) continue;
    const std::string& present = stores.contains(key) ? key : leader;
    const std::string& absent = stores.contains(key) ? leader : key;
    if (options.stores != tables.at(leader).stores) {
      fail_input("data.{} is paired with data.{}, so it needs --data {}=STORE too", absent, present,
                 absent);
    }
    stores[absent] = stores.at(present);
    return complete_partners(tables, stores);
  }
}

// Drops all that chooses among the training items.
void take_all_of(std::vector<fs::path> stores, DataOptions& options) {
  options.stores = std::move(stores);
  options.validates_all = true;
  options.validation = {};
  options.split_by.clear();
  options.exclude.clear();
  options.weights.clear();
  options.balance.clear();
  options.bucket_by_length = false;
}

bool are_their_own_numbers(const std::vector<std::string>& names) {
  for (size_t number = 0; number < names.size(); ++number) {
    if (names[number] != std::to_string(number)) return false;
  }
  return true;
}

bool trains_anything(const Recipe& recipe) {
  return std::ranges::any_of(recipe.phases,
                             [](const auto& phase) { return !phase.trains.empty(); });
}

// A recipe that trains nothing and holds nothing out describes a test set.
GivenStores stores_of_test_set(const Recipe& recipe) {
  if (trains_anything(recipe)) {
    fail_input("the recipe holds out no validation items; name a store with --data {}=STORE",
               recipe.data.begin()->first);
  }
  GivenStores stores;
  for (const auto& [key, options] : recipe.data) {
    if (!options.exclude.empty()) {
      fail_input(
          "data.{}.exclude: all of the store would be evaluated; list the wanted items in "
          "'validation' instead",
          key);
    }
    stores[key] = options.stores;
  }
  return stores;
}

void check_same_media(const TableRecord& own, const TableRecord& trained) {
  if (own.kind != trained.kind) {
    fail_input(R"(the store is of kind "{}", but the run was trained on "{}")", own.kind,
               trained.kind);
  }
  if (own.sample_rate != trained.sample_rate) {
    fail_input(
        "the store is at {0} Hz, but the run was trained at {1}; pack it with --sample-rate {1}",
        own.sample_rate, trained.sample_rate);
  }
  if (trained.channels > 0 && own.channels != trained.channels) {
    fail_input(
        "the store has {0} channel(s), but the run was trained on {1}; pack it with --channels {1}",
        own.channels, trained.channels);
  }
}

// Returns what a run of this recipe would record, or nothing if its stores cannot be opened.
TableRecords records_of_own_stores(const Recipe& recipe) {
  try {
    DataTables tables = tables_for_new_run(recipe);
    for (auto& [key, options] : tables) {
      if (!path_exists(options.validation.path)) options.validation.path.clear();
      std::erase_if(options.augment, [](const AugmentationSpec& spec) {
        return !spec.augmentation->sound_store().empty();
      });
    }
    return Dataset(tables).records();
  } catch (const InputError& error) {
    log::info("The recipe's own stores cannot number the classes: {}", error.what());
    return {};
  }
}

void check_fields_have_numbers(const std::string& key, const DataOptions& options) {
  for (const auto& [name, field] : options.fields) {
    if (!field.has_classes() || !field.names.empty()) continue;
    fail_input(
        "the field '{1}' has classes, but the weights know them only by number; list the names in "
        "that order with --set data.{0}.fields.{1}.names=[...]",
        key, name);
  }
}

// Holds another store to what the run recorded, and asks nothing of it that is never read.
void fit_to_run(const std::string& key, const TableRecords& records,
                const std::set<std::string>& read, DataOptions& options) {
  const auto is_read = [&](const std::string& column) {
    return options.has_python_transform() || read.contains(key + '_' + column);
  };
  std::erase_if(options.fields, [&](const auto& field) { return !is_read(field.first); });
  if (const auto record = records.find(key); record != records.end()) {
    check_same_media(read_table_record(options), record->second);
    if (options.class_names.empty()) options.class_names = record->second.classes;
    if (!options.trained) options.trained = record->second;
  }
  if (!options.trained) check_fields_have_numbers(key, options);
  if (!is_read("label")) {
    options.class_names.clear();
    options.classes.reset();
  } else if (options.class_names.empty() &&
             !are_their_own_numbers(read_table_record(options).classes)) {
    fail_input(
        "the store names its classes, but the weights know them only by number; list the names in "
        "that order with --set data.{}.class_names=[...]",
        key);
  }
}

}  // namespace

std::vector<std::string> choose_eval_data(Recipe& recipe,
                                          const std::optional<Checkpoint>& checkpoint,
                                          const std::vector<std::string>& given) {
  if (recipe.data.empty()) fail_input("the recipe has no [data.KEY] table, so it has no items");
  GivenStores stores = parse_stores(recipe.data, given);
  complete_partners(recipe.data, stores);
  if (stores.empty() && validated_tables(recipe).empty()) stores = stores_of_test_set(recipe);
  // Weights that record no classes were trained on those of the recipe's own stores.
  const bool follows_training = !stores.empty() && (checkpoint || trains_anything(recipe));
  TableRecords records;
  if (follows_training)
    records = checkpoint ? recorded_tables(*checkpoint) : records_of_own_stores(recipe);
  if (checkpoint) recipe.data = tables_as_trained(recipe, *checkpoint);
  for (const auto& [key, folders] : stores) take_all_of(folders, recipe.data.at(key));
  if (!checkpoint) {
    inherit_preparation(recipe);
    recipe.data = tables_for_new_run(recipe);
  }
  if (follows_training) {
    for (const auto& entry : stores) {
      const std::string& key = entry.first;
      in_data_table(key,
                    [&] { fit_to_run(key, records, recipe.keys_read(), recipe.data.at(key)); });
    }
  }
  std::vector<std::string> counted = validated_tables(recipe);
  if (!stores.empty())
    std::erase_if(counted, [&](const auto& key) { return !stores.contains(key); });
  return counted;
}

void warn_of_other_data(const Checkpoint& checkpoint, const Recipe& recipe, const Dataset& data) {
  const bool has_given = std::ranges::any_of(
      recipe.data, [](const auto& table) { return table.second.validates_all; });
  for (const auto& [key, now] : data.records()) {
    const auto then = checkpoint.progress.tables.find(key);
    if (then == checkpoint.progress.tables.end()) continue;
    const DataOptions& options = recipe.data.at(key);
    if (!options.validates_all && has_given)
      log::warning("--data does not name data.{}, which is still the run's own", key);
    if (!options.validates_all && now.validation != then->second.validation)
      log::warning("data.{} holds out other items than when the run validated", key);
    if (now.short_side == then->second.short_side) continue;
    const auto side = [](int64_t pixels) {
      return pixels > 0 ? fmt::format("--short-side {}", pixels) : "no --short-side";
    };
    log::warning("data.{} was packed with {}, but the pictures that the run validated with {}", key,
                 side(now.short_side), side(then->second.short_side));
  }
}

}  // namespace lockstep
