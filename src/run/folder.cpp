#include "run/folder.h"

#include "config/node.h"
#include "core/checksum.h"
#include "core/file_system.h"
#include "core/log.h"
#include "core/text.h"

namespace lockstep {
namespace {

constexpr std::string_view kRecipeHeading = "# The resolved recipe of a lockstep run.\n\n";

// Whether a run would replace or delete this entry of a folder that is no run's yet.
bool is_in_a_runs_way(const fs::directory_entry& entry) {
  const std::string name = entry.path().filename();
  if (matches_any({"checkpoints", "samples", "worst", "tracking"}, name)) {
    return entry.exists() && (!entry.is_directory() || !fs::is_empty(entry));
  }
  if (name == "lock") return !is_run_lock(entry.path());
  return matches_any({"recipe.toml", "manifest.json", "metrics.jsonl", "model.*.pt", "code.json",
                      "code.*.py", "frozen.*.safetensors"},
                     name);
}

fs::path usable_run_folder(const fs::path& path) {
  // A run that has lost its recipe.toml is still known by its checkpoints.
  if (fs::is_directory(path) && !is_run_folder(path) && !peek_at_checkpoint(path)) {
    for (const auto& entry : fs::directory_iterator(path)) {
      if (!is_in_a_runs_way(entry)) continue;
      fail_input("{} holds {}, but is no run folder; use another --run", path.string(),
                 entry.path().filename().string());
    }
  }
  if (const fs::path link = path / "checkpoints"; fs::is_symlink(link) && !fs::exists(link)) {
    fail("{} leads to {}, which is not there; is its disk mounted?", link.string(),
         fs::read_symlink(link).string());
  }
  make_folder(path);
  return path;
}

void remove_half_written(const fs::path& folder) {
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(folder, ignored)) {
    if (entry.path().filename().string().starts_with(".writing-"))
      fs::remove_all(entry.path(), ignored);
  }
}

void remove_worst_items_after(const fs::path& run, int64_t step) {
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(run / "worst", absent)) {
    const std::string stem = entry.path().stem();
    const auto its_step = parse_step(std::string_view(stem).substr(stem.find('-') + 1));
    if (its_step && *its_step > step && entry.path() == worst_items_file(run, *its_step))
      remove_file(entry.path());
  }
}

}  // namespace

std::vector<int64_t> steps_to_remove(const std::vector<int64_t>& steps,
                                     const Retention& retention) {
  std::vector<int64_t> unwanted;
  for (int64_t i = 0; i + retention.newest < std::ssize(steps); ++i) {
    const bool milestone = retention.every > 0 && steps[i] % retention.every == 0;
    if (milestone || steps[i] == retention.best || retention.kept.contains(steps[i])) continue;
    unwanted.push_back(steps[i]);
  }
  return unwanted;
}

std::set<int64_t> milestones_of(const fs::path& run) {
  std::set<int64_t> milestones;
  for (const int64_t step : checkpoint_steps(run)) {
    try {
      const Node recipe = parse_toml(read_file(checkpoint_folder(run, step) / "recipe.toml"));
      const Node* table = recipe.find("checkpoint");
      const Node* every = table != nullptr ? table->find("keep_every") : nullptr;
      const int64_t* period = every != nullptr ? every->as<int64_t>() : nullptr;
      if (period != nullptr && *period > 0 && step % *period == 0) milestones.insert(step);
    } catch (const Error&) {
      milestones.insert(step);  // A checkpoint whose recipe cannot be read may be a milestone.
    }
  }
  return milestones;
}

std::string model_file_name(const std::string& network) {
  return "model." + network + ".pt";
}

fs::path worst_items_file(const fs::path& run, int64_t step) {
  return run / "worst" / (step_name(step) + ".json");
}

bool is_run_folder(const fs::path& folder) {
  if (type_of_path(folder / "recipe.toml") != fs::file_type::regular) return false;
  return !checkpoint_steps(folder).empty() ||
         read_file(folder / "recipe.toml").starts_with(kRecipeHeading);
}

RunFolder::RunFolder(const fs::path& path)
    : path_(usable_run_folder(path)), lock_(path), metrics_(path) {}

void RunFolder::keep_file(const std::string& name, std::string bytes) {
  kept_[name] = std::move(bytes);
}

void RunFolder::begin(int64_t step, const std::string& recipe, bool unreported) const {
  remove_half_written(path_);
  remove_half_written(path_ / "checkpoints");
  // The recipe is written first, since it marks the folder as a run's.
  write_file(path_ / "recipe.toml", std::string(kRecipeHeading) + recipe);
  for (const auto& [name, bytes] : kept_) write_file(path_ / name, bytes);
  log::copy_to(path_ / "train.log");
  for (const int64_t later : checkpoint_steps(path_)) {
    if (later <= step) continue;
    log::warning("the damaged checkpoint of step {} is now {}, and may be deleted", later,
                 set_aside(later, "damaged").string());
  }
  metrics_.rewind_to(unreported ? step - 1 : step, /*keeps_events=*/unreported);
  remove_worst_items_after(path_, step);
}

fs::path RunFolder::set_aside(int64_t step, std::string_view reason) const {
  fs::path aside = path_ / "checkpoints" / fmt::format("{}-{}", reason, step_name(step));
  while (fs::exists(aside)) aside += "+";
  retry_in_run_folder([&] { fs::rename(checkpoint_folder(path_, step), aside); });
  return aside;
}

fs::path RunFolder::stage_checkpoint() const {
  fs::path staging = path_ / "checkpoints" / ".writing-checkpoint";
  retry_in_run_folder([&] {
    fs::remove_all(staging);
    fs::create_directories(staging);
  });
  return staging;
}

void RunFolder::publish_checkpoint(Checkpoint checkpoint, const std::string& recipe,
                                   const Retention& retention) const {
  const auto add = [&](const std::string& name, const std::string& bytes) {
    write_file(checkpoint.folder / name, bytes);
    checkpoint.files[name] = {bytes.size(), checksum(bytes.data(), bytes.size())};
  };
  const int64_t step = checkpoint.progress.step;
  const fs::path target = checkpoint_folder(path_, step);
  // An earlier attempt may have failed after its rename, with these staged files or with others.
  if (path_exists(checkpoint.folder) || !path_exists(target)) {
    add(checkpoint.recipe_file().filename(), recipe);
    for (const auto& [name, bytes] : kept_) add(name, bytes);
    write_file(checkpoint.folder / "manifest.json", checkpoint.manifest());
    metrics_.sync();
    check_held();
    if (path_exists(target)) remove_checkpoint(step);
    rename_file(checkpoint.folder, target);
  }
  sync_path(path_ / "checkpoints");
  sync_path(path_);
  try {
    for (const int64_t old : steps_to_remove(checkpoint_steps(path_), retention))
      remove_checkpoint(old);
  } catch (const Error& error) {
    log::warning("an old checkpoint stays until the next save: {}", error.what());
  }
}

void RunFolder::amend_checkpoint(const Progress& progress) const {
  Checkpoint checkpoint =
      open_checkpoint(checkpoint_folder(path_, progress.step), Verify::kManifest);
  checkpoint.progress = progress;
  metrics_.sync();
  write_file(checkpoint.folder / "manifest.json", checkpoint.manifest());
}

void RunFolder::remove_checkpoint(int64_t step) const {
  // It is renamed first, so that a kill cannot leave half of it under a checkpoint's name.
  const fs::path doomed = path_ / "checkpoints" / (".writing-" + step_name(step));
  rename_file(checkpoint_folder(path_, step), doomed);
  std::error_code left_for_next_start;
  fs::remove_all(doomed, left_for_next_start);
}

}  // namespace lockstep
