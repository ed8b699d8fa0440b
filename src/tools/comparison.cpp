#include "tools/comparison.h"

#include <algorithm>
#include <map>
#include <set>

#include "core/text.h"
#include "recipe/recipe.h"
#include "run/folder.h"
#include "tools/summary.h"

namespace lockstep {
namespace {

constexpr size_t kMostComparedRuns = 1000;

void check_are_runs(const std::vector<fs::path>& folders) {
  if (folders.size() > kMostComparedRuns)
    fail_input("at most {} runs can be compared, but {} are named", kMostComparedRuns,
               folders.size());
  std::map<fs::path, fs::path> named;
  for (const fs::path& folder : folders) {
    if (!is_run_folder(folder)) {
      fail_input("{} {}; name the folders that `train --run` was given", folder.string(),
                 names_a_run(folder) || fs::exists(folder) ? "is not the folder of a run"
                                                           : "does not exist");
    }
    const auto [first, is_new] = named.emplace(fs::canonical(folder), folder);
    if (!is_new) fail_input("{} and {} are the same run", first->second.string(), folder.string());
  }
}

// Drops the leading folders that all paths have in common. Links keep the names that they were
// given.
std::vector<std::string> names_of_runs(const std::vector<fs::path>& folders) {
  std::vector<fs::path> rests;
  for (const fs::path& folder : folders) {
    const fs::path whole = fs::absolute(folder).lexically_normal();
    rests.push_back(whole.has_filename() ? whole : whole.parent_path());
  }
  std::vector<std::string> names(rests.size());
  for (bool more = true; more;) {
    more = false;
    for (size_t i = 0; i < rests.size(); ++i) {
      if (!rests[i].has_filename()) continue;
      names[i] = rests[i].filename().string() + (names[i].empty() ? "" : '/' + names[i]);
      rests[i] = rests[i].parent_path();
      more = true;
    }
    if (std::set(names.begin(), names.end()).size() == names.size()) break;
  }
  return names;
}

// Either all recipes get their defaults or none does, or each default would count as a difference.
void fill_in_defaults(std::vector<ComparedRun>& runs) {
  std::vector<Node> typed;
  try {
    for (const ComparedRun& run : runs) typed.push_back(read_recipe(run.recipe).tree);
  } catch (const InputError&) {
    return;  // The run may be that of a program with components of its own.
  }
  for (size_t i = 0; i < runs.size(); ++i) runs[i].recipe = std::move(typed[i]);
}

// A user's own arguments may hold an address with a password, and a report is passed around.
std::string without_credentials(std::string text) {
  for (size_t at = text.find("://"); at != std::string::npos; at = text.find("://", at + 1)) {
    const size_t start = at + 3;
    const std::string address = text.substr(start, text.find_first_of(" \n", start) - start);
    if (const size_t query = address.find('?'); query != std::string::npos)
      text.replace(start + query + 1, address.size() - query - 1, "***");
    const size_t user_end = address.substr(0, address.find_first_of("/?")).rfind('@');
    if (user_end != std::string::npos) text.replace(start, user_end, "***");
  }
  return text;
}

template <class Change>
void change_texts(Node& node, const Change& change) {
  if (auto* text = node.as<std::string>()) *text = change(*text);
  if (auto* items = node.as<Node::Array>()) {
    for (Node& item : *items) change_texts(item, change);
  }
  if (auto* entries = node.as<Node::Table>()) {
    for (auto& [key, value] : *entries) change_texts(value, change);
  }
}

using FlatRecipe = std::vector<std::pair<std::string, Node>>;

// Keys are those that --set takes. A list of tables also gives the order of its elements' names.
void flatten_recipe(const Node& node, const std::string& key, bool is_default, FlatRecipe& flat) {
  is_default = is_default || node.is_default;
  const std::string prefix = key.empty() ? "" : key + '.';
  const auto* items = node.as<Node::Array>();
  if (const auto* entries = node.as<Node::Table>(); entries != nullptr && !entries->empty()) {
    for (const auto& [name, value] : *entries)
      flatten_recipe(value, prefix + name, is_default, flat);
  } else if (items != nullptr && !items->empty() && items->front().as<Node::Table>() != nullptr) {
    std::set<std::string> taken;
    Node::Array names;
    for (const Node& item : *items) {
      const std::string name = element_name(item, names.size());
      names.push_back(Node(taken.insert(name).second ? name : std::to_string(names.size())));
    }
    flat.emplace_back(key, Node(names));
    for (size_t i = 0; i < names.size(); ++i)
      flatten_recipe((*items)[i], prefix + *names[i].as<std::string>(), is_default, flat);
  } else if (key != "run.epoch_items") {  // The run notes that itself.
    // A lone value and a list of one mean the same.
    flat.emplace_back(key, items != nullptr && items->size() == 1 ? items->front() : node);
    flat.back().second.is_default = is_default;
  }
}

// Returns the place after the innermost table of `key` that has settings already.
size_t place_for_key(const std::vector<ComparedSetting>& settings, std::string key) {
  while (key.find('.') != std::string::npos) {
    key.resize(key.rfind('.'));
    for (size_t end = settings.size(); end > 0; --end) {
      const std::string& other = settings[end - 1].key;
      if (other.starts_with(key) && (other == key || other[key.size()] == '.')) return end;
    }
  }
  return settings.size();
}

std::vector<ComparedSetting> settings_of_runs(const std::vector<ComparedRun>& runs) {
  std::vector<ComparedSetting> settings;
  for (size_t i = 0; i < runs.size(); ++i) {
    Node recipe = runs[i].recipe;
    const std::string own = fs::absolute(runs[i].folder).lexically_normal() / "model.";
    change_texts(recipe, [&](const std::string& text) {
      // Each run has its own copy of a model's file.
      return text.starts_with(own) ? fs::path(text).filename().string() : text;
    });
    FlatRecipe flat;
    flatten_recipe(recipe, "", false, flat);
    for (auto& [key, value] : flat) {
      auto found = std::ranges::find(settings, key, &ComparedSetting::key);
      if (found == settings.end()) {
        found =
            settings.insert(settings.begin() + static_cast<int64_t>(place_for_key(settings, key)),
                            {key, std::vector<std::optional<Node>>(runs.size())});
      }
      found->values[i] = std::move(value);
    }
  }
  return settings;
}

bool same_setting(const Node& left, const Node& right) {
  const auto* real = left.as<double>() != nullptr ? left.as<double>() : right.as<double>();
  const auto* whole = left.as<int64_t>() != nullptr ? left.as<int64_t>() : right.as<int64_t>();
  if (real != nullptr && whole != nullptr) return *real == static_cast<double>(*whole);
  return left.text() == right.text();
}

void sort_settings(Comparison& comparison) {
  for (ComparedSetting& setting : settings_of_runs(comparison.runs)) {
    const Node* first = nullptr;
    bool differs = false;
    bool is_set = false;
    bool is_lacking = false;
    for (const std::optional<Node>& value : setting.values) {
      is_lacking = is_lacking || !value;
      if (!value) continue;
      if (first == nullptr) first = &*value;
      differs = differs || !same_setting(*first, *value);
      is_set = is_set || !value->is_default;
    }
    // The defaults of a table that only some runs have would bury what was set in it.
    if (!differs && !is_set) continue;
    for (std::optional<Node>& value : setting.values) {
      if (value) change_texts(*value, without_credentials);
    }
    (differs || is_lacking ? comparison.differences : comparison.shared)
        .push_back(std::move(setting));
  }
}

}  // namespace

Comparison compare_runs(const std::vector<fs::path>& folders, bool verify,
                        const std::function<void(size_t, const MetricLine&)>& watch) {
  check_are_runs(folders);
  const std::vector<std::string> names = names_of_runs(folders);
  Comparison comparison;
  for (size_t i = 0; i < folders.size(); ++i) {
    const fs::path file = folders[i] / "recipe.toml";
    History history;
    const auto watch_this = [&](const MetricLine& line) {
      if (watch) watch(i, line);
    };
    comparison.runs.push_back(
        {folders[i], names[i], summary_of_run(folders[i], verify, history, watch_this),
         parse_toml(read_file(file), file.string(), fs::absolute(folders[i]).lexically_normal())});
  }
  fill_in_defaults(comparison.runs);
  sort_settings(comparison);
  return comparison;
}

}  // namespace lockstep
