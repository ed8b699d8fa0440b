#include "store/pack/report.h"

#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <set>

#include "core/error.h"
#include "core/log.h"
#include "core/text.h"
#include "store/pack/converter.h"

namespace lockstep {
namespace {

constexpr int64_t kRejectsListed = 20;

std::string counted(int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", format_count(count), noun, count == 1 ? "" : "s");
}

std::string list_rejects(const std::vector<Reject>& rejected) {
  std::string text;
  for (int64_t i = 0; i < std::min(kRejectsListed, std::ssize(rejected)); ++i) {
    text += fmt::format("\n  {}: {}", printable(rejected[i].name), printable(rejected[i].reason));
  }
  const int64_t more = std::ssize(rejected) - kRejectsListed;
  return more > 0 ? fmt::format("{}\n  and {} more", text, format_count(more)) : text;
}

std::string_view command_for(MediaKind kind) {
  return kind == MediaKind::kAudio ? "audio" : kind == MediaKind::kImage ? "images" : "arrays";
}

int64_t rate_of(const std::vector<Converted>& one_entry) {
  return one_entry.empty() ? 0 : one_entry[0].sample_rate;
}

int64_t first_item_in(EntryRange range, Converter converter) {
  int64_t entry = range.first;
  while (entry + 1 < range.end() && rate_of(converter.convert({entry, 1})) == 0) ++entry;
  return entry;
}

}  // namespace

PackProgress::PackProgress(int64_t entries, std::string_view noun, const PackGroup& group)
    : total_(entries),
      unit_(fmt::format("{}s", noun)),
      period_(std::chrono::milliseconds(::isatty(STDERR_FILENO) != 0 ? 200 : 10'000)) {
  if (group.size > 1) unit_ += fmt::format(" (one part of {})", group.size);
}

void PackProgress::advance(int64_t entries) {
  done_ += entries;
  const Clock::time_point now = Clock::now();
  if (now - shown_ < period_) return;
  shown_ = now;
  const double rate =
      static_cast<double>(done_) / std::chrono::duration<double>(now - start_).count();
  if (total_ == 0) {
    return log::progress(
        fmt::format("read {} {}, {:.0f} a second", format_count(done_), unit_, rate));
  }
  log::progress(fmt::format("packed {} of {} {}, {:.0f} a second, {} left", format_count(done_),
                            format_count(total_), unit_, rate,
                            format_duration(static_cast<double>(total_ - done_) / rate)));
}

void refuse_mixed_rates(const PackOptions& options, const Source& source,
                        const std::vector<EntryRange>& differing) {
  // Decoding all of a large source would take as long as packing it.
  constexpr int64_t kMostSurveyed = 1000;
  std::set<int64_t> entries;
  for (const EntryRange range : differing) entries.insert(first_item_in(range, {options, source}));
  for (int64_t i = 0; i < kMostSurveyed; ++i) {
    const int64_t entry = i * source.entries / kMostSurveyed;
    const SourceFile& file = source.file_of(entry);
    entries.insert(file.has_segments() ? file.first_entry : entry);
  }
  std::vector<EntryRange> batches;
  for (const int64_t entry : entries) batches.push_back({entry, 1});

  std::map<int64_t, std::vector<int64_t>> entries_by_rate;
  ConvertedBatches prefetcher = prefetch_batches(options, source, batches);
  for (const int64_t entry : entries) {
    if (const int64_t rate = rate_of(prefetcher.next())) entries_by_rate[rate].push_back(entry);
  }
  std::string rates;
  for (const auto& [rate, found] : entries_by_rate) {
    rates +=
        fmt::format("\n  {} Hz: {}, such as {}", rate, counted(std::ssize(found), source.noun()),
                    printable(source.name_of(found[0])));
  }
  if (std::ssize(entries) < source.entries) {
    rates += fmt::format("\n  (among {} of its {})", format_count(std::ssize(entries)),
                         counted(source.entries, source.noun()));
  }
  fail_input("{} has mixed sample rates, but a store has one; choose it with --sample-rate{}",
             options.source.string(), rates);
}

void refuse_no_items(const PackOptions& options, const Source& source, const Manifest& manifest) {
  const std::string_view wanted =
      options.kind == StoreKind::kMask ? "masks" : command_for(media_kind_of(options.kind));
  if (!manifest.rejected.empty()) {
    fail_input("no items: all the {} in {} had to be rejected{}", wanted, options.source.string(),
               list_rejects(manifest.rejected));
  }
  const auto other = std::ranges::find_if(source.files, [](const SourceFile& file) {
    return kind_by_extension(file.name) != MediaKind::kOther;
  });
  fail_input(
      "no items: {} has {} but no {}; {}", options.source.string(), counted(source.entries, "file"),
      wanted,
      other == source.files.end()
          ? "name the folder that holds them, unpacked if they came in an archive"
          : fmt::format("did you mean `pack {}`?", command_for(kind_by_extension(other->name))));
}

void check_reject_count(const PackOptions& options, const Manifest& manifest) {
  const int64_t rejected = std::ssize(manifest.rejected);
  const int64_t tried = manifest.items + rejected;
  const int64_t allowed = options.max_rejects.value_or(std::max<int64_t>(10, tried / 100));
  if (rejected <= allowed) return;
  fail_input(
      "too many rejects: {} of the {} in {}, and the limit is {}. Mend them, or run again with "
      "--max-rejects {} to finish without them; the shards made so far are kept{}",
      format_count(rejected), counted(tried, "item"), options.source.string(),
      format_count(allowed), rejected, list_rejects(manifest.rejected));
}

void report_rejects(const std::vector<Reject>& rejected) {
  const int64_t count = std::ssize(rejected);
  if (count == 0) return;
  log::warning("{} rejected{}{}", counted(count, "item"),
               count > kRejectsListed ? "; `lockstep inspect --json` lists them all" : "",
               list_rejects(rejected));
}

void report_store(const PackOptions& options, const Manifest& manifest) {
  report_rejects(manifest.rejected);
  uint64_t bytes = 0;
  for (const Manifest::Shard& shard : manifest.shards) bytes += shard.file_size;
  std::string text = fmt::format(
      "{}: {} in {}, {}", options.store.string(), counted(manifest.items, "item"),
      counted(std::ssize(manifest.shards), "shard"), format_bytes(static_cast<double>(bytes)));
  if (const int64_t rate = manifest.settings.sample_rate; rate > 0) {
    const double seconds = static_cast<double>(manifest.moments[0].count) /
                           static_cast<double>(rate * channels_of(manifest.settings));
    text += fmt::format(", {} at {} Hz", format_duration(seconds), rate);
  }
  if (const int64_t classes = std::ssize(manifest.settings.label_names); classes > 0) {
    text += ", " + counted(classes, "label");
  }
  if (!manifest.settings.fields.empty()) {
    text += fmt::format("; fields: {:.300}",
                        printable(fmt::to_string(fmt::join(manifest.settings.fields, ", "))));
  }
  for (const auto& [what, count] : manifest.tallies) {
    if (!what.starts_with("source rate") && !what.starts_with(kClassTally))
      text += fmt::format("; {}: {}", what, format_count(count));
  }
  log::info("{}", text);
}

}  // namespace lockstep
