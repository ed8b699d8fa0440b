#include "store/pack/plan.h"

#include <algorithm>
#include <chrono>
#include <set>

#include "core/checksum.h"
#include "core/error.h"
#include "core/log.h"
#include "core/text.h"

namespace lockstep {
namespace {

// The source record is text. Its sections, parted by empty lines, are the settings and then one
// for each shard. A line is a key, a tab and a value.
constexpr std::string_view kRecordVersion = "1";

StoreSettings settings_for(const PackOptions& options, const Source& source) {
  StoreSettings settings{options.kind, options.sample_rate, source.label_names};
  auto& noted = settings.options;
  noted["max-item-size"] = std::to_string(options.limits.max_bytes);
  if (options.sample_rate > 0) noted["sample-rate"] = std::to_string(options.sample_rate);
  if (options.kind == StoreKind::kImage) {
    noted["max-megapixels"] =
        fmt::format("{}", static_cast<double>(options.limits.max_pixels) / 1e6);
  }
  if (options.short_side > 0) {
    noted["short-side"] = std::to_string(options.short_side);
    noted["quality"] = std::to_string(options.quality);
  }
  if (options.kind == StoreKind::kArray) noted["items"] = options.rows ? "rows" : "files";
  if (!options.key.empty()) noted["key"] = printable(options.key);
  return settings;
}

std::string settings_section(const StoreSettings& settings) {
  std::string text = fmt::format("the record's version\t{}\nthe kind of store\t{}\n",
                                 kRecordVersion, name_of(settings.kind));
  for (const auto& [name, value] : settings.options) text += fmt::format("--{}\t{}\n", name, value);
  if (settings.label_names.empty()) return text;
  Checksum names;
  for (const std::string& name : settings.label_names) names.add(name + '\0');
  return text + fmt::format("the set of labels\t{}\n", to_hex(names.value()));
}

std::string shard_section(const Source& source, EntryRange range, bool with_times) {
  std::string text;
  for (int64_t entry = range.first; entry < range.end();) {
    const SourceFile& file = source.file_of(entry);
    const int64_t row = entry - file.first_entry;
    const int64_t count = std::min(file.entries() - row, range.end() - entry);
    fmt::format_to(std::back_inserter(text), "{}\t{}", printable(file.name), file.size);
    if (with_times) fmt::format_to(std::back_inserter(text), " {}", file.modified);
    if (file.rows > 0) text += fmt::format(" rows {}+{}", row, count);
    if (!file.problem.empty()) text += " unreadable";
    if (!source.labels.empty()) {
      text += " labels " + to_hex(checksum(&source.labels[entry], count * sizeof(int64_t)));
    }
    text += '\n';
    entry += count;
  }
  return text;
}

std::vector<std::string_view> split_record(std::string_view text, std::string_view separator) {
  std::vector<std::string_view> parts;
  while (!text.empty()) {
    const size_t end = std::min(text.find(separator), text.size());
    if (end > 0) parts.push_back(text.substr(0, end));
    text.remove_prefix(std::min(end + separator.size(), text.size()));
  }
  return parts;
}

// The first difference between two records, in words.
std::string describe_change(std::string_view before, std::string_view now) {
  const auto key_of = [](std::string_view line) { return line.substr(0, line.find('\t')); };
  const auto has_key = [&](std::string_view record, std::string_view line) {
    return record.find(fmt::format("\n{}\t", key_of(line))) != std::string_view::npos;
  };
  const auto old_lines = split_record(before, "\n");
  const auto new_lines = split_record(now, "\n");
  const auto [old_line, new_line] = std::ranges::mismatch(old_lines, new_lines);
  const bool has_old = old_line != old_lines.end();
  const bool has_new = new_line != new_lines.end();
  if (has_old && has_new && key_of(*old_line) == key_of(*new_line)) {
    return fmt::format("{} has changed", key_of(*new_line));
  }
  if (has_new && !has_key(before, *new_line)) return fmt::format("{} is new", key_of(*new_line));
  if (has_old && !has_key(now, *old_line)) return fmt::format("{} is gone", key_of(*old_line));
  return "--shard-size has changed";
}

std::vector<fs::path> files_matching(const fs::path& folder, std::string_view pattern) {
  std::vector<fs::path> files;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    if (matches_pattern(pattern, entry.path().filename().string())) files.push_back(entry.path());
  }
  return files;
}

void remove_store_file(const fs::path& file) {
  std::error_code error;
  fs::remove(file, error);
  if (error) fail_input("cannot remove {}: {}", file.string(), error.message());
}

// What a killed pack was writing. In a job array, a recent one may be another task's.
void remove_leftovers(const fs::path& store, bool others_may_write) {
  const auto limit = fs::file_time_type::clock::now() - std::chrono::hours(1);
  for (const fs::path& file : files_matching(store, ".writing-*")) {
    std::error_code ignored;
    if (!others_may_write || fs::last_write_time(file, ignored) < limit) fs::remove(file, ignored);
  }
}

void remove_stale_shards(const fs::path& store, std::string_view before, std::string_view now) {
  const auto old_sections = split_record(before, "\n\n");
  const auto new_sections = split_record(now, "\n\n");
  std::set<fs::path> kept;
  for (size_t i = 1; i < std::min(old_sections.size(), new_sections.size()); ++i) {
    if (old_sections[0] == new_sections[0] && old_sections[i] == new_sections[i]) {
      kept.insert(shard_name(static_cast<int64_t>(i) - 1));
    }
  }
  remove_store_file(store / kManifestName);
  for (const fs::path& shard : files_matching(store, "shard-*.h5")) {
    if (!kept.contains(shard.filename())) remove_store_file(shard);
  }
  sync_path(store);  // Or a power cut could leave the new record with the old shards.
}

}  // namespace

std::vector<EntryRange> cut_entries(const Source& source, EntryRange range, ShardSize size) {
  std::vector<EntryRange> runs;
  int64_t room = 0;  // In bytes.
  for (int64_t entry = range.first; entry < range.end();) {
    if (room <= 0 || runs.back().count == size.entries) {
      runs.push_back({entry, 0});
      room = size.bytes;
    }
    const SourceFile& file = source.file_of(entry);
    const int64_t filling = ((room - 1) / std::max<int64_t>(1, file.entry_bytes())) + 1;
    const int64_t count = std::min({filling, size.entries - runs.back().count, range.end() - entry,
                                    file.first_entry + file.entries() - entry});
    runs.back().count += count;
    room -= count * file.entry_bytes();
    entry += count;
  }
  return runs;
}

PackPlan plan_store(const PackOptions& options, const Source& source) {
  PackPlan plan{settings_for(options, source),
                cut_entries(source, {0, source.entries}, options.shard_size)};
  const std::string settings = settings_section(plan.settings);
  for (const EntryRange shard : plan.shards) {
    const std::string text = settings + shard_section(source, shard, /*with_times=*/false);
    plan.fingerprints.push_back(to_hex(checksum(text.data(), text.size())));
  }
  return plan;
}

void prepare_store_folder(const PackOptions& options, const PackTeam& team, const Source& source,
                          const PackPlan& plan) {
  const fs::path& store = options.store;
  make_folder(store);
  const bool is_finished = fs::exists(store / kManifestName);
  if (is_finished && !looks_like_store(store)) {
    fail_input("{} has a {} that is not a store's; name a new folder", store.string(),
               kManifestName);
  }
  remove_leftovers(store, team.independent);

  std::string now = settings_section(plan.settings) + '\n';
  for (const EntryRange shard : plan.shards) now += shard_section(source, shard, true) + '\n';
  // Shards are looked for first: another task writes the record before any.
  const bool has_shards = is_finished || !files_matching(store, "shard-*.h5").empty();
  const fs::path record = store / kSourceRecordName;
  const std::string before = fs::exists(record) ? read_file(record) : "";
  if (before == now) return;

  if (has_shards) {
    const std::string change = before.empty()
                                   ? fmt::format("its {} file is missing", kSourceRecordName)
                                   : describe_change(before, now);
    if (team.independent) {
      fail_input(
          "{} does not match this pack: {}. The tasks of a job array cannot replace shards; "
          "remove the store, or pack once without --task",
          store.string(), change);
    }
    if (!options.overwrite && (is_finished || before.empty())) {
      fail_input(
          "{} does not match this pack: {}. Add --overwrite to bring it up to date, or name "
          "a new folder",
          store.string(), change);
    }
    log::warning("since {} was packed, {}; the shards that no longer match are made again",
                 store.string(), change);
    remove_stale_shards(store, before, now);
  }
  write_file(record, now);
}

void remove_store(const fs::path& store) {
  remove_stale_shards(store, "", "");
  remove_store_file(store / kSourceRecordName);
  std::error_code not_empty;
  if (!fs::is_symlink(store, not_empty)) fs::remove(store, not_empty);
}

}  // namespace lockstep
