#include "store/inspection.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <chrono>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/log.h"
#include "core/ordered_prefetcher.h"
#include "core/text.h"
#include "store/shard.h"

namespace lockstep {
namespace {

using ReportJson = nlohmann::ordered_json;
using NamedCounts = std::vector<std::pair<std::string, int64_t>>;

constexpr size_t kMostShown = 10;

struct AxisLengths {
  int64_t min;
  int64_t median;
  int64_t max;
  int64_t total;
};

/// The statistics that need a pass over the store's index.
struct IndexStatistics {
  std::vector<AxisLengths> axes;  ///< Each axis's lengths; empty if the items differ in rank.
  NamedCounts encodings;
  NamedCounts labels;
  int64_t silent = 0;
  uint64_t bytes = 0;
};

IndexStatistics index_statistics(const Store& store) {
  IndexStatistics stats;
  std::map<std::string_view, int64_t> encodings;
  std::map<int64_t, int64_t> labels;
  size_t rank = store.size() > 0 ? store.shape(0).size() : 0;
  for (int64_t item = 0; item < store.size(); ++item) {
    ++encodings[name_of(store.encoding(item))];
    if (store.label(item) != kNoLabel) ++labels[store.label(item)];
    if (store.shape(item).size() != rank) rank = 0;
    stats.silent += store.peak(item) == 0 ? 1 : 0;
  }
  for (const auto& [name, count] : encodings) stats.encodings.emplace_back(name, count);
  const std::vector<std::string>& names = store.manifest().settings.label_names;
  for (const auto& [label, count] : labels) {
    const bool named = label >= 0 && label < std::ssize(names);
    stats.labels.emplace_back(named ? names[label] : std::to_string(label), count);
  }
  for (const Manifest::Shard& shard : store.manifest().shards) stats.bytes += shard.file_size;
  std::vector<int64_t> lengths(store.size());
  for (size_t axis = 0; axis < rank; ++axis) {
    int64_t total = 0;
    for (int64_t item = 0; item < store.size(); ++item) {
      total += lengths[item] = store.shape(item)[axis];
    }
    std::ranges::sort(lengths);
    stats.axes.push_back({lengths.front(), lengths[lengths.size() / 2], lengths.back(), total});
  }
  return stats;
}

double seconds_of(const Store& store, int64_t samples) {
  return static_cast<double>(samples) / static_cast<double>(store.manifest().settings.sample_rate);
}

template <class Counts>
std::string list_counts(const Counts& counts, size_t most = kMostShown) {
  std::vector<std::string> parts;
  for (const auto& [name, count] : counts) {
    if (parts.size() == most) {
      parts.push_back(fmt::format("and {} more", counts.size() - most));
      break;
    }
    parts.push_back(fmt::format("{} ({})", name, format_count(count)));
  }
  return fmt::to_string(fmt::join(parts, ", "));
}

std::string describe_lengths(const AxisLengths& axis) {
  if (axis.min == axis.max) return fmt::to_string(axis.min);
  return fmt::format("{} to {} (median {})", axis.min, axis.max, axis.median);
}

template <class Line>
void report_sizes(const Store& store, const IndexStatistics& stats, const Line& line) {
  if (store.kind() == StoreKind::kArray || stats.axes.empty()) {
    std::vector<std::string> axes;
    for (const AxisLengths& axis : stats.axes) axes.push_back(describe_lengths(axis));
    if (!axes.empty()) line("shape", fmt::format("[{}]", fmt::join(axes, ", ")));
  } else if (store.kind() != StoreKind::kAudio) {
    line("height", describe_lengths(stats.axes[stats.axes.size() - 2]));
    line("width", describe_lengths(stats.axes.back()));
  } else {
    const AxisLengths& time = stats.axes[1];
    const double seconds = seconds_of(store, time.total);
    line("duration", fmt::format("{:.2f} hours ({}) at {} Hz", seconds / 3600,
                                 format_duration(seconds), store.manifest().settings.sample_rate));
    line("clips", fmt::format("{:.2f} s to {:.2f} s (median {:.2f} s), or {} to {} samples",
                              seconds_of(store, time.min), seconds_of(store, time.max),
                              seconds_of(store, time.median), format_count(time.min),
                              format_count(time.max)));
    if (stats.axes[0].max > 1) line("channels", describe_lengths(stats.axes[0]));
    if (stats.silent > 0) line("silent", format_count(stats.silent));
  }
}

// Returns each class of a store of masks, in order, with the number of masks in which it occurs.
NamedCounts mask_classes(const Manifest& manifest) {
  NamedCounts classes;
  for (const auto& [what, count] : manifest.tallies) {
    if (what.starts_with(kClassTally)) classes.emplace_back(what.substr(kClassTally.size()), count);
  }
  std::ranges::stable_sort(classes, {}, [](const auto& entry) { return entry.first.size(); });
  return classes;
}

// Returns each field's name, and its first text among the first items that is not empty.
std::vector<std::pair<std::string, std::string>> field_examples(const Store& store) {
  constexpr int64_t kMostSearched = 1000;
  std::vector<std::pair<std::string, std::string>> examples;
  for (const std::string& name : store.settings().fields) examples.emplace_back(name, "");
  for (int64_t item = 0; !examples.empty() && item < std::min(store.size(), kMostSearched);
       ++item) {
    const std::vector<std::string> texts = store.fields(item);
    for (size_t i = 0; i < std::min(texts.size(), examples.size()); ++i) {
      if (examples[i].second.empty()) examples[i].second = texts[i];
    }
  }
  return examples;
}

// Cuts a long text between two characters of UTF-8.
std::string start_of_example(const std::string& text) {
  size_t end = 70;
  if (text.size() <= end) return text;
  while (end > 0 && (static_cast<uint8_t>(text[end]) & 0xc0U) == 0x80) --end;
  return text.substr(0, end) + "...";
}

template <class Line>
void report_values(const Store& store, const Line& line) {
  const Manifest& manifest = store.manifest();
  if (store.kind() == StoreKind::kMask) {
    const NamedCounts classes = mask_classes(manifest);
    line("classes", fmt::format("{}, each with its number of masks: {}", classes.size(),
                                list_counts(classes, 256)));
    return;
  }
  for (size_t channel = 0; channel < manifest.moments.size(); ++channel) {
    const Moments& moments = manifest.moments[channel];
    line(manifest.moments.size() == 3 ? std::array{"red", "green", "blue"}[channel] : "values",
         fmt::format("{:.4g} to {:.4g}, mean {:.4g}, deviation {:.4g}", moments.min, moments.max,
                     moments.mean(), moments.deviation()));
  }
}

ReportJson counts_json(const NamedCounts& counts) {
  // It is built from a list of pairs, since an ordered object searches itself on every insertion.
  return ReportJson::object_t(counts.begin(), counts.end());
}

}  // namespace

std::string store_report(const Store& store) {
  const Manifest& manifest = store.manifest();
  const IndexStatistics stats = index_statistics(store);
  std::string text;
  const auto line = [&](std::string_view label, const std::string& value) {
    text += fmt::format("{:<10} {}\n", label, printable(value));
  };
  line("store", fmt::format("{} ({}, identity {})", store.folder().string(), name_of(store.kind()),
                            manifest.identity));
  line("items", fmt::format("{} in {} shard{}, {}", format_count(store.size()),
                            manifest.shards.size(), manifest.shards.size() == 1 ? "" : "s",
                            format_bytes(static_cast<double>(stats.bytes))));
  report_sizes(store, stats, line);
  report_values(store, line);
  line("stored as", list_counts(stats.encodings));
  if (!stats.labels.empty()) {
    line("labels", fmt::format("{}: {}", stats.labels.size(), list_counts(stats.labels)));
  }
  for (bool first = true; const auto& [name, example] : field_examples(store)) {
    line(std::exchange(first, false) ? "fields" : "",
         example.empty() ? name
                         : fmt::format("{}, such as \"{}\"", name, start_of_example(example)));
  }
  for (bool first = true; const auto& [what, count] : manifest.tallies) {
    if (what.starts_with(kClassTally)) continue;
    line(std::exchange(first, false) ? "sources" : "",
         fmt::format("{}: {}", what, format_count(count)));
  }
  line("rejected", format_count(std::ssize(manifest.rejected)));
  for (const Reject& reject :
       std::span(manifest.rejected).first(std::min(manifest.rejected.size(), 5 * kMostShown))) {
    line("", fmt::format("{}: {}", reject.name, reject.reason));
  }
  if (manifest.rejected.size() > 5 * kMostShown) line("", "--json lists them all");
  return text;
}

std::string store_report_json(const Store& store) {
  const Manifest& manifest = store.manifest();
  const IndexStatistics stats = index_statistics(store);
  ReportJson json = {
      {"type", "store"},       {"kind", name_of(store.kind())},    {"identity", manifest.identity},
      {"items", store.size()}, {"shards", manifest.shards.size()}, {"bytes", stats.bytes}};
  if (store.kind() == StoreKind::kAudio) {
    const double seconds = stats.axes.empty() ? 0 : seconds_of(store, stats.axes[1].total);
    json.update({{"sample_rate", manifest.settings.sample_rate},
                 {"channels", stats.axes.empty() ? 0 : stats.axes[0].max},
                 {"seconds", seconds},
                 {"hours", seconds / 3600},
                 {"silent", stats.silent}});
  }
  json["shape"] = json["values"] = ReportJson::array();
  for (const AxisLengths& axis : stats.axes) {
    json["shape"].push_back({{"min", axis.min}, {"median", axis.median}, {"max", axis.max}});
  }
  for (const Moments& channel : manifest.moments) {
    json["values"].push_back({{"min", channel.min},
                              {"max", channel.max},
                              {"mean", channel.mean()},
                              {"std", channel.deviation()}});
  }
  json["encodings"] = counts_json(stats.encodings);
  json["label_names"] = manifest.settings.label_names;
  json["labels"] = counts_json(stats.labels);
  if (store.kind() == StoreKind::kMask) json["classes"] = counts_json(mask_classes(manifest));
  const auto examples = field_examples(store);
  json["fields"] = ReportJson::object_t(examples.begin(), examples.end());
  json["options"] = manifest.settings.options;
  json["tallies"] = manifest.tallies;
  json["rejected"] = ReportJson::array();
  for (const Reject& reject : manifest.rejected) {
    json["rejected"].push_back({{"name", reject.name}, {"reason", reject.reason}});
  }
  // The text is ASCII, since JSON would otherwise let DEL and the C1 controls through.
  return json.dump(2, ' ', true, ReportJson::error_handler_t::replace) + "\n";
}

void verify_store(const fs::path& folder) {
  const Manifest manifest = read_manifest(folder);
  const int64_t count = std::ssize(manifest.shards);
  std::vector<std::string> problems(count);
  const auto verify = [&](int64_t i) -> ShardSummary {
    try {
      verify_shard(folder, manifest.shards[i]);
      return read_shard_summary(folder / manifest.shards[i].file);
    } catch (const InputError& error) {
      problems[i] = error.what();
      return {};
    }
  };
  // The disk is the limit, and a few readers at once get the most from a parallel one.
  OrderedPrefetcher<ShardSummary> verified({.count = count, .threads = 4, .depth = count}, verify);
  std::vector<ShardSummary> summaries;
  for (auto shown = std::chrono::steady_clock::now(); std::ssize(summaries) < count;) {
    summaries.push_back(verified.next());
    if (std::chrono::steady_clock::now() - shown < std::chrono::seconds(5)) continue;
    shown = std::chrono::steady_clock::now();
    log::progress(fmt::format("verifying shard {} of {}", summaries.size(), count));
  }
  std::erase(problems, "");
  if (problems.size() == 1) throw InputError(problems.front());
  if (!problems.empty()) {
    fail_input("{} of {} shards fail:\n  {}", problems.size(), count, fmt::join(problems, "\n  "));
  }
  const Manifest rebuilt = remake_manifest(summaries, manifest.editions);
  if (rebuilt.identity != manifest.identity || rebuilt.settings != manifest.settings) {
    fail_input("{} does not describe its shards; delete it and run the same `lockstep pack` again",
               (folder / kManifestName).string());
  }
}

}  // namespace lockstep
