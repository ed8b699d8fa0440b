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
using ClassLists = std::map<std::string, ClassList>;  // Each data table's classes.

// Trained weights, and the classes that they were trained on.
struct TrainedClasses {
  std::string source;
  ClassLists lists;
  const WeightsSpec* weights = nullptr;  // It is null for a whole checkpoint.
  SafetensorsHeader header;
};

ClassLists class_lists_of(const TableRecords& records) {
  ClassLists lists;
  for (const auto& [key, record] : records) {
    if (!record.classes.empty()) lists[key] = record.classes;
  }
  return lists;
}

ClassLists class_lists_of_export(const SafetensorsHeader& header) {
  constexpr std::string_view kLabels = "labels.";
  ClassLists lists;
  if (!header.metadata.contains("lockstep_export")) return lists;
  for (const auto& [key, text] : header.metadata) {
    if (!key.starts_with(kLabels)) continue;
    Node document = parse_toml("names = " + text);
    Problems problems;
    read_option(*document.find("names"), Place{problems, key}, lists[key.substr(kLabels.size())]);
    problems.throw_if_any();
  }
  return lists;
}

std::vector<TrainedClasses> find_trained_classes(const Recipe& recipe,
                                                 const std::optional<Checkpoint>& from) {
  std::vector<TrainedClasses> found;
  if (from) found.push_back({from->folder, class_lists_of(recorded_tables(*from))});
  for (const auto& [name, spec] : recipe.networks) {
    if (!spec.loads_weights() || (from && from->has(network_file_name(name)))) continue;
    const fs::path& source = spec.weights->from;
    try {
      SafetensorsHeader header =
          SafetensorsSet(weights_path(name, *spec.weights, Verify::kManifest)).header();
      ClassLists lists =
          weights_name_a_run(source)
              ? class_lists_of(recorded_tables(find_checkpoint(source, Verify::kManifest)))
              : class_lists_of_export(header);
      found.push_back({source, std::move(lists), &*spec.weights, std::move(header)});
    } catch (const InputError&) {
      continue;  // Loading the weights says what is wrong with them.
    }
  }
  return found;
}

// Reads the store's own classes for each table whose labels are read; bare numbers give none.
ClassLists stored_classes_in_use(const Recipe& recipe) {
  std::set<std::string> read;
  for (const PhaseSpec& phase : recipe.phases) {
    for (const auto& [entry, operation] : phase.operations()) {
      for (int64_t step = 0; step < operation->period(); ++step) {
        for (const std::string& key : operation->inputs(step)) read.insert(key);
      }
    }
  }
  ClassLists lists;
  for (const auto& [key, options] : recipe.data) {
    if (!read.contains(key + "_label") || !options.class_names.empty()) continue;
    try {
      lists.emplace(key, read_table_record(options).classes);
    } catch (const InputError&) {
      continue;  // Opening the store says what is wrong with it.
    }
  }
  return lists;
}

[[noreturn]] void fail_to_number(const std::string& key, const std::string& cause) {
  fail_input(
      "data.{0}: {1}. To choose the numbers, list all classes in order in data.{0}.class_names. To "
      "start the last layer afresh, name its tensors in the network's weights.skip",
      key, cause);
}

// Whether the tensors that stand for the classes are loaded: those with a row for each class.
bool loads_class_layer(const Recipe& recipe, const std::string& key, const TrainedClasses& trained,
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

// Folders named 1, 2 and 10 are the classes 0, 2 and 1, but a table's numbers are taken as written.
bool are_renumbered(const ClassList& names) {
  if (!std::ranges::all_of(names, is_all_digits)) return false;
  for (int64_t number = 0; number < std::ssize(names); ++number) {
    if (as_whole_number(names[number]) != number) return true;
  }
  return false;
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
const ClassList* classes_to_follow(const Recipe& recipe, const std::string& key,
                                   const ClassLists& stored, const TrainedClasses& trained) {
  auto list = trained.lists.find(key);
  if (list == trained.lists.end() && trained.lists.size() == 1 &&
      !stored.contains(trained.lists.begin()->first))
    list = trained.lists.begin();  // The table has another name in this recipe.
  const ClassList& own = stored.at(key);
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
        key, trained.source, fmt::join(known, ", "));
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
                                    recipe.data.at(key).stores.front().string(), trained.source, *added));
  }
  return &known;
}

}  // namespace

DataTables tables_as_trained(const Recipe& recipe, const Checkpoint& checkpoint) {
  DataTables tables = recipe.data;
  for (auto& [key, options] : tables) {
    const auto record = checkpoint.progress.tables.find(key);
    if (record == checkpoint.progress.tables.end() || !options.class_names.empty()) continue;
    options.class_names = record->second.classes;
  }
  return tables;
}

DataTables tables_for_new_run(const Recipe& recipe, const std::optional<Checkpoint>& from) {
  DataTables tables = recipe.data;
  const ClassLists stored = stored_classes_in_use(recipe);
  if (stored.empty()) return tables;
  std::map<std::string, std::string> sources;
  for (const TrainedClasses& trained : find_trained_classes(recipe, from)) {
    for (const auto& [key, own] : stored) {
      const ClassList* known = classes_to_follow(recipe, key, stored, trained);
      if (known == nullptr) continue;
      ClassList& chosen = tables.at(key).class_names;
      if (!chosen.empty() && chosen != *known) {
        fail_to_number(key, fmt::format("{} and {} number its classes differently", sources.at(key),
                                        trained.source));
      }
      if (chosen.empty() && *known != own) {
        log::info("data.{}: its {} classes keep their numbers among the {} of {}", key, own.size(),
                  known->size(), trained.source);
      }
      chosen = *known;
      sources[key] = trained.source;
    }
  }
  return tables;
}

}  // namespace lockstep
