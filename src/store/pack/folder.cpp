#include "store/pack/folder.h"

#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <chrono>
#include <set>

#include "core/file_system.h"
#include "core/log.h"
#include "store/pack/additions.h"
#include "store/shard.h"

namespace lockstep {
namespace {

constexpr std::string_view kStagedPrefix = ".next-";
constexpr std::string_view kRecordName = ".sources";
constexpr std::string_view kStagedRecordName = ".next-sources";

std::string staged_name(int64_t shard) {
  return std::string(kStagedPrefix) + shard_name(shard);
}

// The numbers of the files that are named exactly as shards, after `prefix`.
std::set<int64_t> shard_numbers(const fs::path& folder, std::string_view prefix = "") {
  const std::string start = std::string(prefix) + "shard-";
  std::set<int64_t> numbers;
  for (const std::string& name : names_in_folder(folder)) {
    if (!name.starts_with(start)) continue;
    int64_t number = -1;
    std::from_chars(name.data() + start.size(), name.data() + name.size(), number);
    if (number >= 0 && name.substr(prefix.size()) == shard_name(number)) numbers.insert(number);
  }
  return numbers;
}

[[noreturn]] void refuse_foreign(const fs::path& file) {
  fail_input(
      "{} has a {} that is not a store's; name a new folder, or remove the file if it is damaged",
      file.parent_path().string(), file.filename().string());
}

// Returns the source record in `file`, or "" if there is none.
std::string read_record(const fs::path& file) {
  std::string text = path_exists(file) ? read_file(file) : "";
  if (!text.empty() && !is_source_record(text)) refuse_foreign(file);
  return text;
}

// A shard that has lost its seal is known by its place in the record.
bool is_own_shard(const fs::path& folder, int64_t shard, int64_t recorded) {
  return shard < recorded || has_shard_seal(folder / shard_name(shard));
}

// Returns nothing if the manifest is damaged or of a newer version.
std::optional<Manifest> read_own_manifest(const fs::path& folder) {
  try {
    return read_manifest(folder);
  } catch (const InputError&) {
    const std::string text = read_file(folder / kManifestName);
    const bool is_ours = text.find("\"lockstep-store\"") != std::string::npos;
    if (!is_ours && !text.empty()) refuse_foreign(folder / kManifestName);
    return std::nullopt;
  }
}

bool lists_staged_shards(const Manifest& manifest) {
  return std::ranges::any_of(
      manifest.shards, [](const auto& shard) { return shard.file.starts_with(kStagedPrefix); });
}

// Removes the files that a killed pack was writing. A recent one may be another array task's.
void remove_leftovers(const fs::path& folder, bool others_may_write) {
  const auto limit = fs::file_time_type::clock::now() - std::chrono::hours(1);
  for (const std::string& name : names_in_folder(folder)) {
    if (!name.starts_with(".writing-") ||
        name.find_last_not_of("0123456789abcdef") != name.rfind('-')) {
      continue;
    }
    std::error_code gone;
    if (others_may_write && (fs::last_write_time(folder / name, gone) >= limit || gone)) continue;
    fs::remove(folder / name, gone);
  }
}

void remove_staged(const fs::path& folder) {
  for (const int64_t shard : shard_numbers(folder, kStagedPrefix)) {
    remove_file(folder / staged_name(shard));
  }
  remove_file(folder / kStagedRecordName);
}

// Keeps what an earlier attempt staged from the same source.
void begin_staging(const fs::path& folder, const std::string& record) {
  const std::string is_current = matching_shards(read_record(folder / kStagedRecordName), record);
  for (const int64_t shard : shard_numbers(folder, kStagedPrefix)) {
    if (shard >= std::ssize(is_current) || is_current[shard] != '1') {
      remove_file(folder / staged_name(shard));
    }
  }
  sync_path(folder);  // Otherwise a power cut could leave the new record with the old shards.
  write_file(folder / kStagedRecordName, record);
}

// Gives the staged shards their usual names too, in the folder and in `manifest`. It touches no
// file that `manifest` lists, and may be run again after a kill.
void place_staged_shards(const fs::path& folder, Manifest& manifest) {
  const int64_t recorded = shards_in_record(read_record(folder / kRecordName));
  for (const int64_t shard : shard_numbers(folder)) {
    const bool is_listed =
        shard < std::ssize(manifest.shards) && manifest.shards[shard].file == shard_name(shard);
    if (!is_listed && is_own_shard(folder, shard, recorded))
      remove_file(folder / shard_name(shard));
  }
  sync_path(folder);  // Otherwise a power cut could leave the new record with the old shards.
  write_file(folder / kRecordName, read_record(folder / kStagedRecordName));
  for (int64_t shard = 0; shard < std::ssize(manifest.shards); ++shard) {
    std::string& file = manifest.shards[shard].file;
    if (file != shard_name(shard)) link_or_copy(folder / file, folder / shard_name(shard));
    file = shard_name(shard);
  }
  sync_path(folder);
}

// Finishes an overwrite whose manifest on disk already lists the staged shards.
void complete_replacement(const fs::path& folder, Manifest& manifest) {
  place_staged_shards(folder, manifest);
  write_manifest(folder, manifest);
  remove_staged(folder);
}

[[noreturn]] void refuse_to_drop_additions(const fs::path& folder, std::string_view change) {
  fail_input(
      "{} does not match this pack: {}. Packing it anew would drop the items that --append has "
      "added; give --append to add more, or name a new folder",
      folder.string(), change);
}

[[noreturn]] void refuse_in_job_array(const fs::path& folder, std::string_view change) {
  fail_input(
      "{} does not match this pack: {}. The tasks of a job array cannot replace shards; name a new "
      "folder, or pack with --overwrite and without --task",
      folder.string(), change);
}

}  // namespace

// Some file systems have no hard links.
void link_or_copy(const fs::path& from, const fs::path& to) {
  if (::link(from.c_str(), to.c_str()) == 0) return;
  const InputFile input(from);
  std::string buffer(size_t{1} << 20U, '\0');
  with_retries([&] {
    AtomicFile output(to);
    for (uint64_t offset = 0; offset < input.size(); offset += buffer.size()) {
      const size_t size = std::min<uint64_t>(buffer.size(), input.size() - offset);
      input.read(offset, buffer.data(), size);
      output.write(buffer.data(), size);
    }
    output.commit();
  });
}

StoreFolder::StoreFolder(const PackOptions& options, const PackGroup& group, const Source& source,
                         const PackPlan& plan)
    : folder_(options.store) {
  if (group.leads()) prepare(options, group, source_record(source, plan));
  const std::string state = group.broadcast(
      fmt::format("{:d}{:d}{:d}{}", was_finished_, is_staging_, has_additions_, is_current_));
  was_finished_ = state[0] == '1';
  is_staging_ = state[1] == '1';
  has_additions_ = state[2] == '1';
  is_current_ = state.substr(3);
}

void StoreFolder::prepare(const PackOptions& options, const PackGroup& group,
                          const std::string& record) {
  is_new_ = !path_exists(folder_);
  if (path_exists(folder_ / "recipe.toml") && path_exists(folder_ / "metrics.jsonl")) {
    fail_input("{} is a run folder; name a new folder for the store", folder_.string());
  }
  make_folder(folder_);
  was_finished_ = path_exists(folder_ / kManifestName);
  std::optional<Manifest> manifest = was_finished_ ? read_own_manifest(folder_) : std::nullopt;
  if (manifest && lists_staged_shards(*manifest)) {
    if (group.independent) refuse_in_job_array(folder_, "its last --overwrite was interrupted");
    complete_replacement(folder_, *manifest);
  }
  has_additions_ = manifest ? !manifest->editions.empty() : !noted_additions(folder_).empty();
  if (!has_additions_)
    forget_additions(folder_);  // An append that was killed may have left a note.

  // Shards are looked for first: another task writes the record before any.
  const std::set<int64_t> shards = shard_numbers(folder_);
  const std::string before = read_record(folder_ / kRecordName);
  const int64_t recorded = shards_in_record(before);
  const int64_t planned = shards_in_record(record);
  bool has_shards = was_finished_;
  for (const int64_t shard : shards) {
    const bool is_own = is_own_shard(folder_, shard, recorded);
    if (!is_own && shard < planned) refuse_foreign(folder_ / shard_name(shard));
    has_shards = has_shards || is_own;
  }
  remove_leftovers(folder_, group.independent);

  if (before != record && has_shards) {
    const std::string change = before.empty() ? fmt::format("its {} file is missing", kRecordName)
                                              : describe_change(before, record);
    if (options.append && (group.independent || before.empty())) {
      fail_input("{} holds the work of an unfinished append, and {}; remove that folder",
                 folder_.string(), change);
    }
    if (has_additions_) refuse_to_drop_additions(folder_, change);
    if (group.independent) refuse_in_job_array(folder_, change);
    if (!options.overwrite && (was_finished_ || before.empty())) {
      fail_input(
          "{} does not match this pack: {}. Add --overwrite to bring it up to date, or name a new "
          "folder; --append adds new items to it",
          folder_.string(), change);
    }
    log::info("since {} was packed, {}; the shards that no longer match are made again",
              folder_.string(), change);
  }
  // An overwrite also tries unreadable files again, which may change a shard whose source has not.
  is_staging_ = has_shards && !has_additions_ &&
                (before != record || (was_finished_ && options.overwrite && !group.independent));
  if (is_staging_) {
    is_current_ = matching_shards(before, record);
    begin_staging(folder_, record);
  } else if (before != record) {
    write_file(folder_ / kRecordName, record);
  }
}

fs::path StoreFolder::destination(int64_t shard) const {
  return folder_ / (is_staging_ ? staged_name(shard) : shard_name(shard));
}

std::optional<fs::path> StoreFolder::find(int64_t shard) const {
  if (fs::path file = destination(shard); path_exists(file)) return file;
  fs::path in_place = folder_ / shard_name(shard);
  if (is_staging_ && is_current_[shard] == '1' && path_exists(in_place)) return in_place;
  return std::nullopt;
}

void StoreFolder::adopt_shards(Manifest& manifest) const {
  if (!is_staging_ || was_finished_) return;
  place_staged_shards(folder_, manifest);
  remove_staged(folder_);
}

void StoreFolder::publish(Manifest& manifest) const {
  write_manifest(folder_, manifest);
  if (is_staging_ && was_finished_) return complete_replacement(folder_, manifest);
  remove_staged(folder_);  // An overwrite that was given up may have left some.
}

void StoreFolder::discard() const {
  if (is_staging_) return remove_staged(folder_);
  if (was_finished_) return;
  const int64_t recorded = shards_in_record(read_record(folder_ / kRecordName));
  for (int64_t shard = 0; shard < recorded; ++shard) remove_file(folder_ / shard_name(shard));
  remove_file(folder_ / kRecordName);
  if (std::error_code not_empty; is_new_) fs::remove(folder_, not_empty);
}

}  // namespace lockstep
