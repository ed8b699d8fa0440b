#include "store/pack/overlap.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <unordered_map>

#include "core/utf8.h"
#include "store/pack/converter.h"
#include "store/pack/label_classes.h"
#include "store/table/spelling.h"

namespace lockstep {
namespace {

void adopt_label_numbers(const PackOptions& options, Source& source) {
  std::vector<int64_t> numbers;
  for (const std::string& name : source.label_names) {
    const auto number = as_whole_number(name);
    if (!number) {
      fail_input("the labels of {} are numbers, but '{}' is a word; give numbers",
                 options.store.string(), name);
    }
    numbers.push_back(*number);
  }
  for (int64_t& label : source.labels) {
    if (label != kNoLabel && !numbers.empty()) label = numbers[label];
  }
  source.label_names.clear();
}

void adopt_label_names(const PackOptions& options, std::vector<std::string> names, Source& source) {
  std::map<int64_t, std::string> texts;
  for (const int64_t label : source.labels) {
    if (label == kNoLabel || texts.contains(label)) continue;
    texts[label] = source.label_names.empty() ? std::to_string(label) : source.label_names[label];
  }
  std::map<std::string, int64_t> numbers;
  std::map<std::string, std::string> by_spelling;
  for (int64_t number = 0; number < std::ssize(names); ++number) {
    numbers.emplace(to_nfc(names[number]), number);
    by_spelling.emplace(spelling_key(names[number]), names[number]);
  }
  const bool are_digits = std::ranges::all_of(names, is_all_digits);
  for (const auto& [label, text] : texts) {
    if (numbers.contains(text)) continue;
    if (source.label_names.empty() && !are_digits) {
      fail_input("the labels of {} are names, such as '{}', but {} is a number; give names",
                 options.store.string(), names[0], text);
    }
    const auto twin = by_spelling.find(spelling_key(text));
    if (twin != by_spelling.end() && !options.verbatim_labels) {
      refuse_twins({{twin->second, options.store.string()}, {text, options.source.string()}});
    }
    numbers.emplace(text, std::ssize(names));
    names.push_back(text);
  }
  for (int64_t& label : source.labels) {
    if (label != kNoLabel) label = numbers.at(texts.at(label));
  }
  source.label_names = std::move(names);
}

// Returns what differs, or nothing.
std::string difference_from(const Store& store, int64_t stored, const Converted& converted) {
  if (const auto* reject = std::get_if<Reject>(&converted.result)) {
    return reject->reason == kMissingFile ? "" : fmt::format("content (now {})", reject->reason);
  }
  const auto* item = std::get_if<PackedItem>(&converted.result);
  if (item == nullptr) return "content";
  std::vector<uint8_t> buffer;
  const std::span<const uint8_t> bytes = store.read(stored, buffer);
  if (item->encoding != store.encoding(stored) || item->shape != store.shape(stored) ||
      converted.sample_rate != store.settings().sample_rate || item->bytes.size() != bytes.size() ||
      std::memcmp(item->bytes.data(), bytes.data(), bytes.size()) != 0) {
    return "content";
  }
  if (item->label != store.label(stored)) return "label";
  const std::vector<std::string> fields = store.fields(stored);
  const auto differing = std::ranges::mismatch(fields, item->fields).in1;
  return differing == fields.end() ? ""
                                   : "field " + store.settings().fields[differing - fields.begin()];
}

bool is_named_by_positions(const Source& source) {
  if (!source.is_spool()) return source.is_one_file && source.files[0].rows > 0;
  return std::ranges::all_of(source.files, [](const SourceFile& file) {
    return file.name == std::to_string(file.first_entry);
  });
}

constexpr std::string_view kSeriesStart = "added-";

// The first items, by position, of one source whose names are only positions.
using Series = std::map<int64_t, int64_t>;

// Returns them by the prefix of their names, which is empty for the store's first source.
std::map<std::string, Series> stored_series(const NameList& names) {
  constexpr size_t kMostCompared = 256;
  std::map<std::string, Series> found;
  for (int64_t item = 0; item < std::ssize(names.views); ++item) {
    const std::string_view name = names.views[item];
    const size_t start = name.starts_with(kSeriesStart) ? name.find('/') + 1 : 0;
    const auto position = as_whole_number(name.substr(start));
    if (!position || *position < 0) continue;
    Series& series = found[std::string(name.substr(0, start))];
    if (series.size() < kMostCompared) series.emplace(*position, item);
  }
  return found;
}

// A few equal items prove nothing, since targets and masks repeat. Nine in ten mean the same
// source, perhaps with a change that the full comparison then refuses.
bool repeats_series(const PackOptions& options, const Store& store, const Source& source,
                    int64_t first_entry, Series series) {
  std::erase_if(series, [&](const auto& stored) {
    return stored.first >= source.entries - first_entry ||
           source.is_left_out(first_entry + stored.first);
  });
  Converter converter(options, source);
  size_t differing = 0;
  for (const auto& [position, item] : series) {
    const std::vector<Converted> entry = converter.convert({first_entry + position, 1});
    if (difference_from(store, item, entry.at(0)).starts_with("content")) ++differing;
    if (10 * differing > series.size()) return false;
  }
  return !series.empty();
}

std::vector<int64_t> match_stored_names(const NameList& names, const Source& source) {
  std::unordered_map<std::string, int64_t> entries;
  for (int64_t entry = 0; entry < source.entries; ++entry) {
    if (!source.is_left_out(entry)) entries.emplace(to_nfc(source.name_of(entry)), entry);
  }
  std::vector<int64_t> stored(source.entries, -1);
  for (int64_t item = 0; item < std::ssize(names.views); ++item) {
    const auto found = entries.find(to_nfc(names.views[item]));
    if (found != entries.end()) stored[found->second] = item;
  }
  return stored;
}

}  // namespace

bool is_labelled_by_folders(const Store& store) {
  const std::vector<std::string>& classes = store.settings().label_names;
  return !classes.empty() &&
         std::ranges::all_of(std::array{int64_t{0}, store.size() - 1}, [&](int64_t item) {
           const int64_t label = store.label(item);
           return label != kNoLabel &&
                  to_nfc(store.name(item)).starts_with(to_nfc(classes[label]) + '/');
         });
}

void adopt_labels_and_fields(const PackOptions& options, const StoreSettings& store,
                             Source& source) {
  if (store.label_names.empty()) {
    adopt_label_numbers(options, source);
  } else {
    adopt_label_names(options, store.label_names, source);
  }
  if (!std::ranges::is_permutation(source.fields, store.fields)) {
    const auto listed = [](const std::vector<std::string>& fields) {
      return fields.empty() ? "no fields" : fmt::format("the fields {}", fmt::join(fields, ", "));
    };
    fail_input("{} has {}, but the new items have {}; all items of a store have the same{}",
               options.store.string(), listed(store.fields), listed(source.fields),
               source.is_spool()      ? ""
               : store.fields.empty() ? ", so give --metadata none"
                                      : ", so give them with --metadata");
  }
  source.fields = store.fields;
}

std::vector<int64_t> find_stored_items(const PackOptions& options, const Store& store,
                                       Source& source) {
  const NameList names = store.names();
  std::vector<int64_t> stored = match_stored_names(names, source);
  const auto is_stored = [](int64_t item) { return item >= 0; };
  if (std::ranges::none_of(stored, is_stored) || !is_named_by_positions(source)) return stored;
  std::map<std::string, Series> all = stored_series(names);
  const auto series_at = [&](int64_t entry) {
    return std::ranges::find_if(all, [&](const auto& series) {
      return repeats_series(options, store, source, entry, series.second);
    });
  };
  const auto same = series_at(0);
  // Paired stores that grow together get the same names.
  source.number_prefix =
      same != all.end() ? same->first
                        : fmt::format("{}{}/", kSeriesStart, store.manifest().editions.size() + 1);
  if (!source.number_prefix.empty()) stored = match_stored_names(names, source);
  if (same == all.end()) return stored;
  all.erase(same);
  const int64_t known = stored.rend() - std::find_if(stored.rbegin(), stored.rend(), is_stored);
  if (const auto again = series_at(known); again != all.end()) {
    fail_input(
        "the items from {} on begin with {}, which {} has already; give only the new ones, or give "
        "all items names",
        known, names.views[again->second.begin()->second], options.store.string());
  }
  return stored;
}

void compare_stored_items(const PackOptions& options, const Store& store, const Source& source,
                          const std::vector<int64_t>& stored, const PackGroup& group) {
  std::vector<EntryRange> batches;
  int64_t count = 0;
  for (auto first = stored.begin(); first != stored.end();) {
    const auto end = std::find(first, stored.end(), -1);
    for (const EntryRange batch :
         cut_entries(source, {first - stored.begin(), end - first}, kBatchSize)) {
      if (count++ % group.size == group.rank) batches.push_back(batch);
    }
    first = end == stored.end() ? end : end + 1;
  }
  ConvertedBatches prefetcher = prefetch_batches(options, source, batches);
  for (const EntryRange batch : batches) {
    int64_t entry = batch.first;
    for (const Converted& converted : prefetcher.next()) {
      const std::string difference = difference_from(store, stored[entry], converted);
      if (!difference.empty()) {
        fail_input(
            "{} has an item named {} already, and its {} differs. An append changes no item; give "
            "the new one another name, or pack into a new folder",
            options.store.string(), source.name_of(entry), difference);
      }
      ++entry;
    }
    group.check_interrupt();
  }
}

}  // namespace lockstep
