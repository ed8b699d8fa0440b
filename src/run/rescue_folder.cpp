#include "run/rescue_folder.h"

#include <algorithm>
#include <random>
#include <thread>

#include "core/checksum.h"
#include "core/file_system.h"
#include "run/clock.h"

namespace lockstep {
namespace {

constexpr std::string_view kRescuePrefix = ".writing-rescue-";
constexpr std::string_view kCommonFiles = "common";

}  // namespace

fs::path RescueFolder::make(const RunFolder& run, const std::string& recipe) {
  const fs::path folder = fs::absolute(run.path()) / "checkpoints" /
                          fmt::format("{}{:08x}", kRescuePrefix, std::random_device()());
  make_folder(folder / kCommonFiles);
  write_file(folder / kCommonFiles / "recipe.toml", recipe);
  for (const auto& [name, bytes] : run.kept_files())
    write_file(folder / kCommonFiles / name, bytes);
  return folder;
}

void RescueFolder::remove_all(const fs::path& run) {
  std::error_code absent;
  std::vector<fs::path> folders;
  for (const auto& entry : fs::directory_iterator(run / "checkpoints", absent)) {
    if (entry.path().filename().string().starts_with(kRescuePrefix))
      folders.push_back(entry.path());
  }
  for (const fs::path& folder : folders) {
    // It is renamed first, so that no survivor can publish a folder that is half removed.
    const fs::path doomed = folder.string() + "-";
    rename_file(folder, doomed);
    fs::remove_all(doomed, absent);
  }
}

bool RescueFolder::has_checkpoint(int64_t step) const {
  return path_exists(checkpoint_folder(run(), step));
}

bool RescueFolder::save(const Progress& progress,
                        const std::function<void(Checkpoint&)>& write_tensors) const {
  Checkpoint checkpoint{folder_ / step_name(progress.step), progress};
  std::error_code ignored;
  if (!fs::create_directory(checkpoint.folder, ignored)) return false;
  try {
    // Another survivor's claim vanishes as its checkpoint appears.
    if (has_checkpoint(progress.step)) {
      fs::remove(checkpoint.folder, ignored);
      return false;
    }
    for (const std::string& name : names_in_folder(folder_ / kCommonFiles)) {
      const std::string bytes = read_file(folder_ / kCommonFiles / name);
      write_file(checkpoint.folder / name, bytes);
      checkpoint.files[name] = {bytes.size(), checksum(bytes.data(), bytes.size())};
    }
    write_tensors(checkpoint);
    write_file(checkpoint.folder / "manifest.json", checkpoint.manifest());
    rename_file(checkpoint.folder, checkpoint_folder(run(), progress.step));
  } catch (...) {
    fs::remove_all(checkpoint.folder, ignored);
    throw;
  }
  sync_path(folder_.parent_path());
  return true;
}

void RescueFolder::await_others(double seconds) const {
  const auto is_claim = [](const fs::directory_entry& entry) {
    return entry.path().filename() != kCommonFiles;
  };
  std::error_code absent;
  for (const Stopwatch watch;
       watch.seconds() < seconds &&
       std::ranges::any_of(fs::directory_iterator(folder_, absent), is_claim);)
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
}

}  // namespace lockstep
