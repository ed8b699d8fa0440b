#include "store/inspection.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <future>
#include <nlohmann/json.hpp>
#include <thread>

#include "core/error.h"
#include "core/log.h"
#include "core/text.h"
#include "media/array.h"
#include "media/audio.h"
#include "media/image.h"
#include "store/item_file.h"
#include "store/numbers.h"
#include "store/shard.h"
#include "store/table/name_index.h"

namespace lockstep {
namespace {

using ReportJson = nlohmann::ordered_json;
using NamedCounts = std::vector<std::pair<std::string, int64_t>>;

constexpr size_t kMostShown = 10;

struct Spread {
  int64_t min;
  int64_t median;
  int64_t max;
  int64_t total;
};

/// What takes a pass over the index.
struct Census {
  std::vector<Spread> axes;  ///< Empty if the items differ in rank.
  NamedCounts encodings;
  NamedCounts labels;
  int64_t silent = 0;
  uint64_t bytes = 0;
};

Census take_census(const Store& store) {
  Census census;
  std::map<std::string_view, int64_t> encodings;
  std::map<int64_t, int64_t> labels;
  size_t rank = store.size() > 0 ? store.shape(0).size() : 0;
  for (int64_t item = 0; item < store.size(); ++item) {
    ++encodings[name_of(store.encoding(item))];
    if (store.label(item) != kNoLabel) ++labels[store.label(item)];
    if (store.shape(item).size() != rank) rank = 0;
    census.silent += store.peak(item) == 0 ? 1 : 0;
  }
  for (const auto& [name, count] : encodings) census.encodings.emplace_back(name, count);
  const std::vector<std::string>& names = store.manifest().settings.label_names;
  for (const auto& [label, count] : labels) {
    const bool named = label >= 0 && label < std::ssize(names);
    census.labels.emplace_back(named ? names[label] : std::to_string(label), count);
  }
  for (const Manifest::Shard& shard : store.manifest().shards) census.bytes += shard.file_size;
  std::vector<int64_t> lengths(store.size());
  for (size_t axis = 0; axis < rank; ++axis) {
    int64_t total = 0;
    for (int64_t item = 0; item < store.size(); ++item) {
      total += lengths[item] = store.shape(item)[axis];
    }
    std::ranges::sort(lengths);
    census.axes.push_back({lengths.front(), lengths[lengths.size() / 2], lengths.back(), total});
  }
  return census;
}

double seconds_of(const Store& store, int64_t samples) {
  return static_cast<double>(samples) / static_cast<double>(store.manifest().settings.sample_rate);
}

template <class Counts>
std::string list_counts(const Counts& counts) {
  std::vector<std::string> parts;
  for (const auto& [name, count] : counts) {
    if (parts.size() == kMostShown) {
      parts.push_back(fmt::format("and {} more", counts.size() - kMostShown));
      break;
    }
    parts.push_back(fmt::format("{} ({})", name, format_count(count)));
  }
  return fmt::to_string(fmt::join(parts, ", "));
}

std::string describe_spread(const Spread& axis) {
  if (axis.min == axis.max) return fmt::to_string(axis.min);
  return fmt::format("{} to {} (median {})", axis.min, axis.max, axis.median);
}

template <class Line>
void report_sizes(const Store& store, const Census& census, const Line& line) {
  if (store.kind() == StoreKind::kArray || census.axes.empty()) {
    std::vector<std::string> axes;
    for (const Spread& axis : census.axes) axes.push_back(describe_spread(axis));
    if (!axes.empty()) line("shape", fmt::format("[{}]", fmt::join(axes, ", ")));
  } else if (store.kind() == StoreKind::kImage) {
    line("height", describe_spread(census.axes[1]));
    line("width", describe_spread(census.axes[2]));
  } else {
    const Spread& time = census.axes[1];
    const double seconds = seconds_of(store, time.total);
    line("duration", fmt::format("{:.2f} hours ({}) at {} Hz", seconds / 3600,
                                 format_duration(seconds), store.manifest().settings.sample_rate));
    line("clips", fmt::format("{:.2f} s to {:.2f} s (median {:.2f} s), or {} to {} samples",
                              seconds_of(store, time.min), seconds_of(store, time.max),
                              seconds_of(store, time.median), format_count(time.min),
                              format_count(time.max)));
    if (census.silent > 0) line("silent", format_count(census.silent));
  }
}

ReportJson counts_json(const NamedCounts& counts) {
  // Built as a list of pairs, since an ordered object searches itself on every insertion.
  return ReportJson::object_t(counts.begin(), counts.end());
}

int64_t find_item(const Store& store, std::string_view name) {
  for (const Reject& reject : store.manifest().rejected) {
    if (reject.name == name) fail_input("{} was rejected when packed: {}", name, reject.reason);
  }
  const std::optional<int64_t> item = NameIndex(store.names()).find(name);
  if (item == NameIndex::kAmbiguous) {
    fail_input("'{}' fits several items of {}; give the whole name", name, store.folder().string());
  }
  if (item) return *item;
  fail_input("{} has no item '{}'{}", store.folder().string(), name,
             store.size() > 0 ? fmt::format("; its names are like '{}'", store.name(0)) : "");
}

Array stored_array(Encoding encoding, std::span<const int64_t> shape, std::string_view bytes) {
  auto type = ElementType::kBool;
  while (element_name(type) != name_of(encoding)) {
    type = static_cast<ElementType>(static_cast<int>(type) + 1);
  }
  return {type, {shape.begin(), shape.end()}, std::string(bytes)};
}

std::string encode_item(const Store& store, int64_t item, bool as_npy) {
  std::vector<uint8_t> buffer;
  const std::span<const uint8_t> stored = store.read(item, buffer);
  const std::string_view bytes(reinterpret_cast<const char*>(stored.data()), stored.size());
  const std::span<const int64_t> shape = store.shape(item);
  const Encoding encoding = store.encoding(item);
  if (store.kind() == StoreKind::kArray) return encode_npy(stored_array(encoding, shape, bytes));
  if (store.kind() == StoreKind::kImage) {
    const Image image =
        encoding == Encoding::kUint8
            ? Image{shape[2], shape[1], {stored.begin(), stored.end()}}
            : decode_image(bytes, {shape[1] * shape[2], std::numeric_limits<int64_t>::max()});
    if (!as_npy) return encode_png(image);
    return encode_npy({ElementType::kUInt8,
                       {image.height, image.width, 3},
                       {image.pixels.begin(), image.pixels.end()}});
  }
  Audio audio{store.manifest().settings.sample_rate, std::vector<float>(shape[1])};
  convert_numbers(encoding, stored.data(), shape[1], audio.samples.data(),
                  static_cast<float>(1 / full_scale(StoreKind::kAudio, encoding)), 0);
  if (!as_npy) {
    return encode_wav(audio,
                      encoding == Encoding::kInt16 ? WavSamples::kInt16 : WavSamples::kFloat32);
  }
  return encode_npy(
      {ElementType::kFloat32,
       {shape[1]},
       {reinterpret_cast<const char*>(audio.samples.data()), shape[1] * sizeof(float)}});
}

}  // namespace

std::string store_report(const Store& store) {
  const Manifest& manifest = store.manifest();
  const Census census = take_census(store);
  std::string text;
  const auto line = [&](std::string_view label, const std::string& value) {
    text += fmt::format("{:<10} {}\n", label, printable(value));
  };
  line("store", fmt::format("{} ({}, identity {})", store.folder().string(), name_of(store.kind()),
                            manifest.identity));
  line("items", fmt::format("{} in {} shard{}, {}", format_count(store.size()),
                            manifest.shards.size(), manifest.shards.size() == 1 ? "" : "s",
                            format_bytes(static_cast<double>(census.bytes))));
  report_sizes(store, census, line);
  for (size_t channel = 0; channel < manifest.moments.size(); ++channel) {
    const Moments& moments = manifest.moments[channel];
    line(manifest.moments.size() == 3 ? std::array{"red", "green", "blue"}[channel] : "values",
         fmt::format("{:.4g} to {:.4g}, mean {:.4g}, deviation {:.4g}", moments.min, moments.max,
                     moments.mean(), moments.deviation()));
  }
  line("stored as", list_counts(census.encodings));
  if (!census.labels.empty()) {
    line("labels", fmt::format("{}: {}", census.labels.size(), list_counts(census.labels)));
  }
  for (bool first = true; const auto& [what, count] : manifest.tallies) {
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
  const Census census = take_census(store);
  ReportJson json = {
      {"type", "store"},       {"kind", name_of(store.kind())},    {"identity", manifest.identity},
      {"items", store.size()}, {"shards", manifest.shards.size()}, {"bytes", census.bytes}};
  if (store.kind() == StoreKind::kAudio) {
    const double seconds = census.axes.empty() ? 0 : seconds_of(store, census.axes[1].total);
    json.update({{"sample_rate", manifest.settings.sample_rate},
                 {"seconds", seconds},
                 {"hours", seconds / 3600},
                 {"silent", census.silent}});
  }
  json["shape"] = json["values"] = ReportJson::array();
  for (const Spread& axis : census.axes) {
    json["shape"].push_back({{"min", axis.min}, {"median", axis.median}, {"max", axis.max}});
  }
  for (const Moments& channel : manifest.moments) {
    json["values"].push_back({{"min", channel.min},
                              {"max", channel.max},
                              {"mean", channel.mean()},
                              {"std", channel.deviation()}});
  }
  json["encodings"] = counts_json(census.encodings);
  json["label_names"] = manifest.settings.label_names;
  json["labels"] = counts_json(census.labels);
  json["options"] = manifest.settings.options;
  json["tallies"] = manifest.tallies;
  json["rejected"] = ReportJson::array();
  for (const Reject& reject : manifest.rejected) {
    json["rejected"].push_back({{"name", reject.name}, {"reason", reject.reason}});
  }
  // In ASCII, since JSON would otherwise let DEL and the C1 controls through.
  return json.dump(2, ' ', true, ReportJson::error_handler_t::replace) + "\n";
}

void verify_store(const fs::path& folder) {
  const Manifest manifest = read_manifest(folder);
  const size_t count = manifest.shards.size();
  std::vector<ShardSummary> summaries(count);
  std::vector<std::string> problems(count);
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i = next++; i < count; i = next++) {
      try {
        verify_shard(folder, manifest.shards[i]);
        summaries[i] = read_shard_summary(folder / manifest.shards[i].file);
      } catch (const InputError& error) {
        problems[i] = error.what();
      }
    }
  };
  // The disk is the limit, and a few readers at once get the most from a parallel one.
  std::vector<std::future<void>> readers;
  for (size_t i = 0; i < std::min<size_t>(count, 4); ++i) {
    readers.push_back(std::async(std::launch::async, work));
  }
  for (std::future<void>& reader : readers) {
    while (reader.wait_for(std::chrono::seconds(5)) == std::future_status::timeout) {
      log::progress(fmt::format("verifying shard {} of {}", std::min(next.load(), count), count));
    }
    reader.get();
  }
  std::erase(problems, "");
  if (problems.size() == 1) throw InputError(problems.front());
  if (!problems.empty()) {
    fail_input("{} of {} shards fail:\n  {}", problems.size(), count, fmt::join(problems, "\n  "));
  }
  const Manifest rebuilt = make_manifest(summaries);
  if (rebuilt.identity != manifest.identity || rebuilt.settings != manifest.settings) {
    fail_input("{} does not describe its shards; delete it and run the same `lockstep pack` again",
               (folder / kManifestName).string());
  }
}

void extract_item(const Store& store, std::string_view name, const fs::path& file) {
  std::string extension = file.extension().string();
  std::ranges::transform(extension, extension.begin(),
                         [](unsigned char c) { return static_cast<char>(std::tolower(c)); });
  const char* natural = std::array{".wav", ".png", ".npy"}[static_cast<size_t>(store.kind())];
  if (!extension.empty() && extension != natural && extension != ".npy") {
    fail_input("an item of kind \"{}\" is written as {}{}, but --out is {}", name_of(store.kind()),
               natural, store.kind() == StoreKind::kArray ? "" : " or .npy", file.string());
  }
  write_item_file(file, encode_item(store, find_item(store, name), extension == ".npy"));
}

}  // namespace lockstep
