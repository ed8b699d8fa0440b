#include "store/pack/arguments.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>
#include <thread>

#include "core/file_system.h"
#include "core/host.h"
#include "store/manifest.h"
#include "store/table/csv.h"

namespace lockstep {
namespace {

int64_t within(std::string_view option, int64_t value, int64_t low, int64_t high) {
  if (value >= low && value <= high) return value;
  fail_input("{} must be from {} to {}, but is {}", option, low, high, value);
}

int64_t parse_size(std::string_view option, const std::string& text) {
  static const std::map<std::string, double> kUnits = {
      {"", 1},         {"b", 1},        {"k", 1e3},      {"kb", 1e3},    {"m", 1e6},
      {"mb", 1e6},     {"g", 1e9},      {"gb", 1e9},     {"t", 1e12},    {"tb", 1e12},
      {"kib", 0x1p10}, {"mib", 0x1p20}, {"gib", 0x1p30}, {"tib", 0x1p40}};
  double number = 0;
  const char* end = std::from_chars(text.data(), text.data() + text.size(), number).ptr;
  std::string unit(end, text.data() + text.size());
  std::erase(unit, ' ');
  for (char& c : unit) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  const double bytes = kUnits.contains(unit) ? number * kUnits.at(unit) : 0;
  if (bytes >= 1 && bytes <= 1e18) return std::llround(bytes);
  fail_input("{} must be a size above 0, such as 500MB or 2GiB, but is '{}'", option, text);
}

ShardSize parse_shard_size(const std::string& text) {
  const int64_t size = parse_size("--shard-size", text);
  if (text.find_first_not_of("0123456789") == std::string::npos) return {INT64_MAX, size};
  if (std::isdigit(static_cast<unsigned char>(text.back())) == 0) return {.bytes = size};
  fail_input("--shard-size must be a whole count, or a size with its unit, but is '{}'", text);
}

// Returns the cores that this process may use, or its part of the host's if no rank is bound.
int64_t default_pack_threads(int ranks_on_host) {
  constexpr int kMost = 32;  // The one thread that writes keeps up with no more.
  const auto all = static_cast<int>(std::thread::hardware_concurrency());
  const cpu_set_t allowed = allowed_cores();
  const int cores = CPU_COUNT(&allowed);
  return std::clamp(std::min(cores, all / ranks_on_host), 1, kMost);
}

std::vector<std::string> parse_columns(const std::string& text) {
  const std::vector<CsvRow> rows = parse_csv(text, ',');
  if (rows.size() == 1 && std::ranges::count(rows[0].cells, "") == 0) return rows[0].cells;
  fail_input("--columns must be titles with commas between them, such as name,text, but is '{}'",
             text);
}

template <class Number>
void inherit(std::optional<Number>& given, const StoreSettings& store, const std::string& option) {
  const auto found = store.options.find(option);
  if (given || found == store.options.end()) return;
  const std::string& text = found->second;
  std::from_chars(text.data(), text.data() + text.size(), given.emplace());
}

// Fills in the options that shaped the store, and refuses any that would shape new items otherwise.
void inherit_settings(PackArguments& given) {
  PackOptions& options = given.options;
  if (options.overwrite) fail_input("--append keeps the store's items; leave out --overwrite");
  const StoreSettings store = read_manifest(options.store).settings;
  if (store.kind != options.kind) {
    fail_input(R"({} is a store of kind "{}", so items of kind "{}" cannot be added to it)",
               options.store.string(), name_of(store.kind), name_of(options.kind));
  }
  const auto agree = [&](std::optional<int64_t>& value, const std::string& option,
                         std::optional<int64_t> otherwise) {
    std::optional<int64_t> stored;
    inherit(stored, store, option);
    inherit(value, store, option);
    if (!stored) stored = otherwise;
    if (!value || value == stored) return;
    fail_input("--{} is {}, but {} has {}; leave it out, or name a new folder", option, *value,
               options.store.string(), stored ? std::to_string(*stored) : "none");
  };
  agree(given.sample_rate, "sample-rate", store.sample_rate);
  agree(given.channels, "channels", 1);
  agree(given.short_side, "short-side", std::nullopt);
  agree(given.quality, "quality", std::nullopt);
  inherit(given.max_megapixels, store, "max-megapixels");
  for (const auto& [text, option] : {std::pair{&given.max_item_size, "max-item-size"},
                                     {&given.items, "items"},
                                     {&options.key, "key"}}) {
    if (text->empty() && store.options.contains(option)) *text = store.options.at(option);
  }
}

}  // namespace

PackOptions checked_options(PackArguments given, int ranks_on_host) {
  if (given.options.source.empty() || given.options.store.empty()) {
    fail_input("SOURCE or STORE is empty text");
  }
  if (given.options.append) inherit_settings(given);
  PackOptions options = given.options;
  if (!given.columns.empty()) {
    if (!options.has_metadata_file()) fail_input("--columns needs --metadata FILE");
    options.columns = parse_columns(given.columns);
  }
  if (options.member.starts_with('.')) options.member.erase(0, 1);
  if (!options.member.empty() && options.has_metadata_file()) {
    fail_input("--member is for tars, which hold their own fields; leave out --metadata");
  }
  if (given.channels) options.channels = within("--channels", *given.channels, 1, 64);
  if (!given.shard_size.empty()) options.shard_size = parse_shard_size(given.shard_size);
  if (!given.max_item_size.empty()) {
    options.limits.max_bytes = parse_size("--max-item-size", given.max_item_size);
  }
  if (const auto megapixels = given.max_megapixels) {
    if (!(*megapixels > 0 && *megapixels <= 1e6)) {
      fail_input("--max-megapixels must be above 0 and at most 1000000, but is {}", *megapixels);
    }
    options.limits.max_pixels = std::llround(*megapixels * 1e6);
  }
  if (given.sample_rate)
    options.sample_rate = within("--sample-rate", *given.sample_rate, 100, 10'000'000);
  if (given.short_side) options.short_side = within("--short-side", *given.short_side, 1, 65'500);
  if (given.quality) options.quality = within("--quality", *given.quality, 1, 100);
  if (given.quality && !given.short_side) {
    fail_input("--quality needs --short-side: only resized pictures are encoded again");
  }
  if (options.max_rejects && *options.max_rejects < 0) {
    fail_input("--max-rejects must be 0 or more, but is {}", *options.max_rejects);
  }
  options.threads =
      within("--threads", given.threads.value_or(default_pack_threads(ranks_on_host)), 1, 1024);
  if (options.kind == StoreKind::kArray) {
    options.rows = given.items.empty() ? type_of_path(options.source) != fs::file_type::directory
                                       : given.items == "rows";
  }
  return options;
}

PackGroup group_of_tasks(const PackArguments& given) {
  PackGroup team;
  if (given.task.has_value() != given.tasks.has_value())
    fail_input("--task and --tasks go together");
  if (given.tasks) {
    team.size = within("--tasks", *given.tasks, 1, 1'000'000);
    team.rank = within("--task", *given.task, 0, team.size - 1);
    team.independent = team.size > 1;
  }
  return team;
}

}  // namespace lockstep
