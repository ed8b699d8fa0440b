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
  settings.fields = source.fields;
  auto& noted = settings.options;
  noted["max-item-size"] = std::to_string(options.limits.max_bytes);
  if (options.sample_rate > 0) noted["sample-rate"] = std::to_string(options.sample_rate);
  if (options.channels != 1) noted["channels"] = std::to_string(options.channels);
  if (media_kind_of(options.kind) == MediaKind::kImage) {
    noted["max-megapixels"] =
        fmt::format("{}", static_cast<double>(options.limits.max_pixels) / 1e6);
  }
  if (options.short_side > 0) {
    noted["short-side"] = std::to_string(options.short_side);
    if (options.kind == StoreKind::kImage) noted["quality"] = std::to_string(options.quality);
  }
  if (options.kind == StoreKind::kArray) noted["items"] = options.rows ? "rows" : "files";
  if (!options.key.empty()) noted["key"] = printable(options.key);
  return settings;
}

std::string settings_section(const StoreSettings& settings) {
  std::string text = fmt::format("the record's version\t{}\nthe kind of store\t{}\n",
                                 kRecordVersion, name_of(settings.kind));
  for (const auto& [name, value] : settings.options) text += fmt::format("--{}\t{}\n", name, value);
  for (const auto& [what, names] :
       {std::pair{"labels", &settings.label_names}, {"fields", &settings.fields}}) {
    Checksum sum;
    for (const std::string& name : *names) sum.add(name + '\0');
    if (!names->empty()) text += fmt::format("the set of {}\t{}\n", what, to_hex(sum.value()));
  }
  return text;
}

// Hashes what tables, tars and an append say of some entries of one file.
std::string description_hash(const Source& source, const SourceFile& file, EntryRange range) {
  std::string text;
  for (int64_t entry = range.first; entry < range.end(); ++entry) {
    text += source.is_left_out(entry) ? '-' : '+';
    if (!file.parts.empty()) {
      const FilePart& part = file.parts[entry - file.first_entry];
      fmt::format_to(std::back_inserter(text), "{} {} {} {} {} {}\n", part.name, part.offset,
                     part.duration.value_or(0), part.start, part.size, part.problem);
    }
    for (const std::string& field : source.records.texts(entry, source.fields)) {
      fmt::format_to(std::back_inserter(text), "{} {}", field.size(), field);
    }
  }
  return to_hex(checksum(text.data(), text.size()));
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
    if (!source.fields.empty() || !file.parts.empty() || !source.left_out.empty()) {
      text += " described " + description_hash(source, file, {entry, count});
    }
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
  int64_t room = 0;    // The bytes that the last run still takes.
  int64_t places = 0;  // The entries that it still takes.
  for (int64_t entry = range.first; entry < range.end();) {
    if (source.is_left_out(entry)) {
      ++entry;
      continue;
    }
    const SourceFile& file = source.file_of(entry);
    const bool stays_with_last =
        file.has_segments() && !runs.empty() && runs.back().end() > file.first_entry;
    if ((room <= 0 || places <= 0) && !stays_with_last) {
      runs.push_back({entry, 0});
      room = size.bytes;
      places = size.entries;
    }
    const int64_t filling = ((room - 1) / std::max<int64_t>(1, file.entry_bytes())) + 1;
    const int64_t count = file.has_segments() || !source.left_out.empty()
                              ? 1
                              : std::min({filling, places, range.end() - entry,
                                          file.first_entry + file.entries() - entry});
    entry += count;
    runs.back().count = entry - runs.back().first;
    room -= count * file.entry_bytes();
    places -= count;
  }
  return runs;
}

PackPlan plan_store(const PackOptions& options, const Source& source, std::string_view added_to) {
  PackPlan plan{settings_for(options, source),
                cut_entries(source, {0, source.entries}, options.shard_size)};
  plan.heading = settings_section(plan.settings);
  if (!added_to.empty()) {
    plan.heading += fmt::format("the store\t{} {}\n", added_to, printable(source.number_prefix));
  }
  for (const EntryRange shard : plan.shards) {
    const std::string text = plan.heading + shard_section(source, shard, /*with_times=*/false);
    plan.fingerprints.push_back(to_hex(checksum(text.data(), text.size())));
  }
  return plan;
}

std::string source_record(const Source& source, const PackPlan& plan) {
  std::string record = plan.heading + '\n';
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
