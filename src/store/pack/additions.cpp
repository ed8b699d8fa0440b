#include "store/pack/additions.h"

#include <algorithm>
#include <charconv>
#include <set>
#include <sstream>

#include "core/file_system.h"
#include "store/shard.h"

namespace lockstep {
namespace {

constexpr std::string_view kNotePrefix = ".added-";
constexpr std::string_view kNoteStart = "lockstep-append ";

fs::path note_path(const fs::path& store, int64_t first_shard) {
  return store / fmt::format("{}{:05}", kNotePrefix, first_shard);
}

// The first line counts the shards. The second has a sign for each entry, and the rest is a prefix.
std::optional<Addition> parse_note(const std::string& text) {
  if (!text.starts_with(kNoteStart)) return std::nullopt;
  std::istringstream input(text.substr(kNoteStart.size()));
  Addition addition;
  std::string signs;
  if (!(input >> addition.shards >> signs) || addition.shards < 1) return std::nullopt;
  for (const char sign : signs) addition.left_out.push_back(sign == '-');
  std::getline(input.ignore(), addition.number_prefix, '\0');
  return addition;
}

std::optional<Manifest> manifest_if_sound(const fs::path& store) {
  try {
    return read_manifest(store);
  } catch (const InputError&) {
    return std::nullopt;
  }
}

Manifest joined_by_notes(const fs::path& store, Manifest manifest) {
  for (const auto& [first, addition] : noted_additions(store)) {
    if (first != std::ssize(manifest.shards)) {
      fail_input(
          "{} has lost its manifest, and the note of what was appended before {}; restore "
          "them from a copy, or pack into a new folder",
          store.string(), shard_name(first));
    }
    std::vector<ShardSummary> added;
    for (int64_t i = 0; i < addition.shards; ++i) {
      try {
        added.push_back(read_shard_summary(store / shard_name(first + i)));
      } catch (const InputError&) {
        fail_input(
            "{} has lost both its manifest and the appended {}; restore one from a copy, or "
            "pack into a new folder",
            store.string(), shard_name(first + i));
      }
    }
    manifest = with_addition(manifest, added);
  }
  return manifest;
}

}  // namespace

void note_addition(const fs::path& store, int64_t first_shard, const Addition& addition) {
  std::string text = fmt::format("{}{}\n", kNoteStart, addition.shards);
  for (const bool is_left_out : addition.left_out) text += is_left_out ? '-' : '+';
  write_file(note_path(store, first_shard), text + '\n' + addition.number_prefix);
}

std::map<int64_t, Addition> noted_additions(const fs::path& store) {
  std::map<int64_t, Addition> additions;
  for (const std::string& name : names_in_folder(store)) {
    if (!name.starts_with(kNotePrefix)) continue;
    int64_t first = -1;
    std::from_chars(name.data() + kNotePrefix.size(), name.data() + name.size(), first);
    if (store / name != note_path(store, first)) continue;
    if (auto addition = parse_note(read_file(store / name)))
      additions[first] = std::move(*addition);
  }
  return additions;
}

void forget_additions(const fs::path& store) {
  for (const auto& note : noted_additions(store)) remove_file(note_path(store, note.first));
}

std::vector<int64_t> damaged_shards(const fs::path& store, const Manifest& manifest) {
  std::vector<int64_t> damaged;
  for (int64_t number = 0; number < std::ssize(manifest.shards); ++number) {
    const Manifest::Shard& shard = manifest.shards[number];
    try {
      if (read_shard_summary(store / shard.file).checksum != shard.checksum)
        damaged.push_back(number);
    } catch (const InputError&) {
      damaged.push_back(number);
    }
  }
  return damaged;
}

void refuse_damaged_shard(const fs::path& store, const Manifest& manifest, int64_t shard) {
  const bool was_appended = !manifest.editions.empty() && shard >= manifest.editions[0].shards;
  fail_input(
      "{} is missing or damaged; restore it from a copy, or run the {} again, with its "
      "source and options as they were",
      (store / manifest.shards[shard].file).string(),
      was_appended ? "`pack --append` that added it" : "`pack` that made the store");
}

Manifest restore_additions(const fs::path& store, const Manifest& first) {
  std::optional<Manifest> manifest = manifest_if_sound(store);
  if (!manifest) manifest = joined_by_notes(store, first);
  if (manifest->editions.empty() || manifest->editions[0].identity != first.identity ||
      manifest->editions[0].shards != std::ssize(first.shards)) {
    fail_input(
        "the shards of {} that were made again hold other items than before; restore them "
        "from a copy, or pack into a new folder",
        store.string());
  }
  // A shard of format 1 is made again in today's, with the same items but another checksum.
  std::ranges::copy(first.shards, manifest->shards.begin());
  write_manifest(store, *manifest);
  const std::vector<int64_t> damaged = damaged_shards(store, *manifest);
  if (!damaged.empty()) refuse_damaged_shard(store, *manifest, damaged[0]);
  return *manifest;
}

Manifest with_addition(const Manifest& before, const std::vector<ShardSummary>& added) {
  Manifest manifest = append_to_manifest(before, added);
  std::set<std::pair<std::string, std::string>> listed;
  std::vector<Reject> rejected;
  for (const Reject& reject : manifest.rejected) {
    if (listed.emplace(reject.name, reject.reason).second) rejected.push_back(reject);
  }
  manifest.rejected = std::move(rejected);
  return manifest;
}

}  // namespace lockstep
