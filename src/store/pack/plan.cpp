#include "store/pack/plan.h"

#include <algorithm>

#include "core/checksum.h"
#include "core/error.h"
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
    if (source.is_spool()) {
      fmt::format_to(std::back_inserter(text), "item {}\t{} {} {}", entry, printable(file.name),
                     file.size, to_hex(source.spooled[entry].checksum));
    } else {
      fmt::format_to(std::back_inserter(text), "{}\t{}", printable(file.name), file.size);
      if (with_times) fmt::format_to(std::back_inserter(text), " {}", file.modified);
    }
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

}  // namespace

std::vector<EntryRange> cut_entries(const Source& source, EntryRange range, ShardSize size) {
  std::vector<EntryRange> runs;
  int64_t room = 0;  // The bytes that the last run still takes.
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

std::string source_record(const Source& source, const PackPlan& plan) {
  std::string record = settings_section(plan.settings) + '\n';
  for (const EntryRange shard : plan.shards) {
    record += shard_section(source, shard, /*with_times=*/true) + '\n';
  }
  return record;
}

bool is_source_record(std::string_view text) {
  return text.starts_with("the record's version\t");
}

int64_t shards_in_record(std::string_view record) {
  return std::max<int64_t>(0, std::ssize(split_record(record, "\n\n")) - 1);
}

std::string matching_shards(std::string_view before, std::string_view now) {
  const auto old_sections = split_record(before, "\n\n");
  const auto new_sections = split_record(now, "\n\n");
  std::string matching;
  for (size_t i = 1; i < new_sections.size(); ++i) {
    const bool matches = i < old_sections.size() && old_sections[0] == new_sections[0] &&
                         old_sections[i] == new_sections[i];
    matching += matches ? '1' : '0';
  }
  return matching;
}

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

}  // namespace lockstep
