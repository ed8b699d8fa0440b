#include "recipe/classes.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <set>

#include "core/log.h"
#include "core/tensor/safetensors_set.h"
#include "core/text.h"
#include "loader/dataset.h"
#include "recipe/record.h"
#include "store/table/spelling.h"

namespace lockstep {
namespace {

using ClassList = std::vector<std::string>;

// A table's labels, or one of its fields.
struct ClassKey {
  std::string table;
  std::string field;

  std::string in_state() const { return table + "_" + (field.empty() ? "label" : field); }
  std::string place() const { return "data." + table + (field.empty() ? "" : ".fields." + field); }
  std::string option() const { return place() + (field.empty() ? ".class_names" : ".names"); }
  ClassList& stated(DataTables& tables) const {
    return field.empty() ? tables.at(table).class_names : tables.at(table).fields.at(field).names;
  }
};

// Trained weights, and the classes that they were trained on.
struct TrainedClasses {
  std::string source;
  ClassLists lists;
  const WeightsSpec* weights = nullptr;  // It is null for a whole checkpoint.
  SafetensorsHeader header;
};

ClassLists class_lists_of_export(const SafetensorsHeader& header) {
  constexpr std::string_view kLabels = "labels.";
  constexpr std::string_view kClasses = "classes.";
  ClassLists lists;
  if (!header.metadata.contains("lockstep_export")) return lists;
  for (const auto& [key, text] : header.metadata) {
    if (!key.starts_with(kLabels) && !key.starts_with(kClasses)) continue;
    const std::string name = key.starts_with(kLabels) ? key.substr(kLabels.size()) + "_label"
                                                      : key.substr(kClasses.size());
    Node document = parse_toml("names = " + text);
    Problems problems;
    read_option(*document.find("names"), Place{problems, key}, lists[name]);
    problems.throw_if_any();
  }
  return lists;
}

std::vector<TrainedClasses> find_trained_classes(const Recipe& recipe,
                                                 const std::optional<Checkpoint>& from) {
  std::vector<TrainedClasses> found;
  if (from) found.push_back({from->folder, class_lists(recorded_tables(*from))});
  for (const auto& [name, spec] : recipe.networks) {
    if (!spec.loads_weights() || (from && from->has(network_file_name(name)))) continue;
    const fs::path& source = spec.weights->from;
    try {
      SafetensorsHeader header =
          SafetensorsSet(weights_path(name, *spec.weights, Verify::kManifest)).header();
      ClassLists lists =
          weights_name_a_run(source)
              ? class_lists(recorded_tables(find_checkpoint(source, Verify::kManifest)))
              : class_lists_of_export(header);
      found.push_back({source, std::move(lists), &*spec.weights, std::move(header)});
    } catch (const InputError&) {
      continue;  // Loading the weights says what is wrong with them.
    }
  }
  return found;
}

// Lists the labels and fields that the phases read, and whose numbers the recipe leaves open.
std::vector<ClassKey> class_keys_in_use(const Recipe& recipe) {
  const std::set<std::string> read = recipe.keys_read();
  std::vector<ClassKey> keys;
  for (const auto& [table, options] : recipe.data) {
    if (options.class_names.empty()) keys.push_back({table});
    for (const auto& [name, field] : options.fields) {
      if (field.has_classes() && field.names.empty()) keys.push_back({table, name});
    }
  }
  std::erase_if(keys, [&](const ClassKey& key) { return !read.contains(key.in_state()); });
  return keys;
}

// Reads the stores' own classes; bare numbers give none. Only fields need more than the manifests.
ClassLists stored_classes(const DataTables& tables, const std::vector<ClassKey>& keys) {
  ClassLists lists;
  std::optional<Dataset> data;
  for (const ClassKey& key : keys) {
    try {
      if (!key.field.empty() && !data) data.emplace(tables);
      lists.emplace(key.in_state(), key.field.empty()
                                        ? read_table_record(tables.at(key.table)).classes
                                        : data->class_names(key.in_state()));
    } catch (const InputError&) {
      continue;  // Opening the store says what is wrong with it.
    }
  }
  return lists;
}

[[noreturn]] void fail_to_number(const ClassKey& key, const std::string& cause) {
  fail_input(
      "{}: {}. To choose the numbers, list all classes in order in {}. To "
      "start the last layer afresh, name its tensors in the network's weights.skip",
      key.place(), cause, key.option());
}

// Whether the tensors that stand for the classes are loaded: those with a row for each class.
bool loads_class_layer(const Recipe& recipe, const ClassKey& key, const TrainedClasses& trained,
                       const ClassList& known) {
  if (trained.weights == nullptr) return true;
  const WeightsSpec& spec = *trained.weights;
  std::array<std::string, 2> example;  // A tensor that is left out, and one that is loaded.
  for (const auto& [name, entry] : trained.header.tensors) {
    if (entry.shape.empty() || entry.shape[0] != std::ssize(known)) continue;
    const bool loaded =
        name.starts_with(spec.prefix) && !matches_any(spec.skip, name.substr(spec.prefix.size()));
    example[loaded ? 1 : 0] = name;
  }
  if (!example[0].empty() && !example[1].empty()) {
    fail_to_number(key, fmt::format("the classes of {} may lie in {}, which is loaded, or in {}, "
                                    "which is not",
                                    trained.source, example[1], example[0]));
  }
  if (!example[0].empty() || !example[1].empty()) return example[0].empty();
  // A single logit or spare outputs have no such tensor, and neither has a backbone for a new head.
  return spec.skip.empty() && spec.prefix.empty() &&
         std::ranges::all_of(recipe.networks, [&](const auto& network) {
           return network.second.loads_weights() || !recipe.trains(network.first);
         });
}

bool is_from_lockstep(const TrainedClasses& trained) {
  return trained.weights == nullptr || weights_name_a_run(trained.source) ||
         trained.header.metadata.contains("lockstep_export");
}

ClassList spelling_keys_of(ClassList names) {
  for (std::string& name : names) name = spelling_key(name);
  return names;
}

// Returns the trained classes if the table must follow them, and otherwise null.
const ClassList* classes_to_follow(const Recipe& recipe, const ClassKey& key,
                                   const ClassLists& stored, const TrainedClasses& trained) {
  auto list = trained.lists.find(key.in_state());
  if (list == trained.lists.end() && trained.lists.size() == 1 &&
      !stored.contains(trained.lists.begin()->first))
    list = trained.lists.begin();  // The table has another name in this recipe.
  const ClassList& own = stored.at(key.in_state());
  if (trained.lists.empty() && are_renumbered(own) && is_from_lockstep(trained) &&
      loads_class_layer(recipe, key, trained, own)) {
    fail_to_number(key, fmt::format("its classes are named by numbers but numbered by their order, "
                                    "and {} records no names",
                                    trained.source));
  }
  if (list == trained.lists.end()) return nullptr;
  const ClassList& known = list->second;
  if (known == own) return &known;
  if (own.empty() && are_renumbered(known) && loads_class_layer(recipe, key, trained, known)) {
    fail_input(
        "data.{}: its labels are bare numbers, but {} numbered the classes {} by their order. Pack "
        "it with --labels folders, or name the last layer's tensors in the network's weights.skip",
        key.table, trained.source, fmt::join(known, ", "));
  }
  // Classes that are only spelt in another way are not new ones.
  const ClassList known_keys = spelling_keys_of(known);
  const ClassList own_keys = spelling_keys_of(own);
  const bool shares = std::ranges::find_first_of(own_keys, known_keys) != own_keys.end();
  const std::set<std::string> names(known.begin(), known.end());
  const auto is_known = [&](const std::string& name) { return names.contains(name); };
  const bool is_respelt = own_keys == known_keys && !std::ranges::all_of(own, is_known);
  if (!shares || is_respelt || !loads_class_layer(recipe, key, trained, known)) return nullptr;
  if (const auto added = std::ranges::find_if_not(own, is_known); added != own.end()) {
    fail_to_number(key, fmt::format("{} shares classes with {}, but also has '{}', which could "
                                    "take a new number or that of a class that is gone",
                                    recipe.data.at(key.table).stores.front().string(),
                                    trained.source, *added));
  }
  return &known;
}

DataTables tables_in_steps(const Recipe& recipe) {
  DataTables tables = recipe.data;
  for (auto& [key, options] : tables) {
    options.step_samples = recipe.run.batch;
    options.replaces_damaged = !recipe.run.exact && recipe.run.max_bad_blocks > 0;
  }
  return tables;
}

}  // namespace

DataTables tables_as_trained(const Recipe& recipe, const Checkpoint& checkpoint) {
  DataTables tables = tables_in_steps(recipe);
  for (auto& [key, options] : tables) {
    const auto record = checkpoint.progress.tables.find(key);
    if (record != checkpoint.progress.tables.end()) {
      options.trained = record->second;
      if (options.class_names.empty()) options.class_names = record->second.classes;
    } else if (checkpoint.progress.stores.contains(key)) {
      options.trained.emplace();  // The first release kept no record.
    }
  }
  return tables;
}

DataTables tables_for_new_run(const Recipe& recipe, const std::optional<Checkpoint>& from) {
  DataTables tables = tables_in_steps(recipe);
  const std::vector<ClassKey> keys = class_keys_in_use(recipe);
  if (keys.empty()) return tables;
  const std::vector<TrainedClasses> sources = find_trained_classes(recipe, from);
  if (sources.empty()) return tables;
  const ClassLists stored = stored_classes(tables, keys);
  for (const ClassKey& key : keys) {
    if (!stored.contains(key.in_state())) continue;
    const ClassList& own = stored.at(key.in_state());
    ClassList& chosen = key.stated(tables);
    std::string chooser;
    for (const TrainedClasses& trained : sources) {
      const ClassList* known = classes_to_follow(recipe, key, stored, trained);
      if (known == nullptr) continue;
      if (!chosen.empty() && chosen != *known)
        fail_to_number(
            key, fmt::format("{} and {} number its classes differently", chooser, trained.source));
      if (chosen.empty() && *known != own) {
        log::info("{}: its {} classes keep their numbers among the {} of {}", key.place(),
                  own.size(), known->size(), trained.source);
      }
      chosen = *known;
      chooser = trained.source;
    }
  }
  return tables;
}

}  // namespace lockstep
