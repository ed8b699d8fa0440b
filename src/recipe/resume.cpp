#include "recipe/resume.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/checksum.h"
#include "recipe/changes.h"

namespace lockstep {
namespace {

// Whether other weights are meant, and not just the same ones in another place.
bool names_other_weights(const std::optional<WeightsSpec>& before, const WeightsSpec& now) {
  const bool had_some = before && !before->random;
  if (now.random || !had_some) return now.random == had_some;
  if (now.network != before->network || now.ema != before->ema || now.prefix != before->prefix ||
      now.skip != before->skip)
    return true;
  if (now.from == before->from || (!fs::exists(now.from) && !names_a_run(now.from))) return false;
  if (now.from.filename() != before->from.filename()) return true;
  return fs::is_regular_file(now.from) && fs::is_regular_file(before->from) &&
         checksum_of_file(now.from) != checksum_of_file(before->from);
}

void refuse_unread_weights(const Checkpoint& checkpoint, const Recipe& before,
                           const Recipe& recipe) {
  for (const auto& [name, spec] : recipe.networks) {
    const auto old = before.networks.find(name);
    if (!spec.weights || old == before.networks.end() ||
        !names_other_weights(old->second.weights, *spec.weights))
      continue;
    fail_input(
        "{}.weights has changed, but would not be read: the network goes on from {}. Undo the "
        "change, or start from those weights in another folder, without --from",
        spec.where, checkpoint.folder.string());
  }
}

// A schedule that ends with the run is stretched by a longer run, and its rate jumps back up.
void add_lifted_rates(const Checkpoint& checkpoint, const Recipe& before, const Recipe& recipe,
                      std::vector<RecipeChange>& changes) {
  const int64_t step = checkpoint.progress.step;
  if (step >= recipe.run.steps) return;
  for (const PhaseSpec& phase : recipe.phases) {
    if (!phase.schedule || step >= phase.condition.before.value_or(INT64_MAX)) continue;
    const double old = phase.schedule->share_in_run_of(before.run.steps, step);
    const double now = phase.schedule->share_in_run_of(recipe.run.steps, step);
    if (!(now > old)) continue;
    const bool has_cooldown = phase.schedule->steps_before_cooldown().has_value();
    if (has_cooldown && phase.schedule->share_in_run_of(before.run.steps, step - 1) ==
                            phase.schedule->share_in_run_of(recipe.run.steps, step - 1))
      continue;  // No step has had a lowered rate yet.
    const std::string advice =
        has_cooldown
            ? "; to extend the run, start another --from its checkpoint before the cooldown"
            : "";
    changes.push_back(
        {fmt::format("the share of its rate that phase {} has after step {}", phase.name, step),
         fmt::format("{:.3g}", old),
         fmt::format("{:.3g}, since its schedule ends with the run and {} is {}, not {}{}", now,
                     recipe.run.length_key(), recipe.run.length_text(), before.run.length_text(),
                     advice)});
  }
}

void add_table_changes(const Checkpoint& checkpoint, const TableRecords& tables,
                       std::vector<RecipeChange>& changes) {
  for (const auto& [key, now] : tables) {
    const auto old = checkpoint.progress.tables.find(key);
    if (old == checkpoint.progress.tables.end()) continue;
    if (old->second.classes != now.classes) {
      changes.push_back({fmt::format("the order of data.{}'s classes", key),
                         fmt::format("[{}]", fmt::join(old->second.classes, ", ")),
                         fmt::format("[{}]", fmt::join(now.classes, ", ")), OnResume::kRefuse});
    }
    if (old->second.validation != now.validation) {
      const auto shown = [](const std::string& hash) { return hash.empty() ? "unset" : hash; };
      changes.push_back({fmt::format("the identity of data.{}'s validation items", key),
                         shown(old->second.validation), shown(now.validation)});
    }
  }
}

}  // namespace

bool holds_out_other_items(const Checkpoint& checkpoint, const TableRecords& tables) {
  return std::ranges::any_of(checkpoint.progress.tables, [&](const auto& old) {
    const auto now = tables.find(old.first);
    return now != tables.end() && now->second.validation != old.second.validation;
  });
}

std::vector<std::string> retention_left_out(const Recipe& recipe, const fs::path& run) {
  const fs::path file = run / "recipe.toml";
  const Node before = parse_toml(read_file(file), file.string());
  std::vector<std::string> settings;
  for (const std::string key : {"keep", "keep_every", "best"}) {
    const auto stated = [&](const Node& tree) -> const Node* {
      const Node* table = tree.find("checkpoint");
      const Node* value = table != nullptr ? table->find(key) : nullptr;
      return value != nullptr && !value->is_default ? value : nullptr;
    };
    const Node* old = stated(before);
    if (old == nullptr || stated(recipe.tree) != nullptr || (key == "best" && !recipe.validates()))
      continue;
    settings.push_back(fmt::format("checkpoint.{}={}", key, old->text()));
  }
  return settings;
}

std::vector<std::string> check_changes(const Checkpoint& checkpoint, const Recipe& recipe,
                                       const ModelFiles& models,
                                       const std::map<std::string, std::string>& stores,
                                       Continuation how, const TableRecords& tables) {
  const Recipe before = load_recipe(checkpoint.recipe_file());
  refuse_unread_weights(checkpoint, before, recipe);
  std::vector<RecipeChange> changes = recipe_changes(before.tree, recipe.tree);
  add_lifted_rates(checkpoint, before, recipe, changes);
  add_table_changes(checkpoint, tables, changes);
  for (const auto& [table, identity] : stores) {
    const auto old = checkpoint.progress.stores.find(table);
    if (old == checkpoint.progress.stores.end() || old->second == identity) continue;
    changes.push_back(
        {fmt::format("the identity of the contents and split of data.{}'s store", table),
         old->second, identity, OnResume::kRefuse});
  }
  for (RecipeChange& change : models.changes_since(checkpoint))
    changes.push_back(std::move(change));

  std::vector<std::string> refused;
  std::vector<std::string> taken;
  for (const RecipeChange& change : changes) {
    if (change.rule == OnResume::kFree) continue;
    const bool architecture =
        change.key.starts_with("networks.") && std::ranges::count(change.key, '.') > 1;
    const bool refuse =
        change.rule == OnResume::kRefuse && (how != Continuation::kFromAnotherRun || architecture);
    (refuse ? refused : taken).push_back(change.describe());
  }
  if (!refused.empty()) {
    fail_input(
        "a run cannot go on from {} with these changes:\n  {}\nUndo them, or start a new run in "
        "another folder{}",
        checkpoint.folder.string(), fmt::join(refused, "\n  "),
        how == Continuation::kFromAnotherRun ? " without --from" : ", if need be with --from");
  }
  if (!taken.empty() && how == Continuation::kResume) {
    fail_input(
        "the recipe differs from that of {}:\n  {}\nAdd --accept-changes to go on with the new "
        "values",
        checkpoint.folder.string(), fmt::join(taken, "\n  "));
  }
  return taken;
}

}  // namespace lockstep
