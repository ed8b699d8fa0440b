#include "store/pack/pack.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>
#include <memory>
#include <thread>

#include "cli/command.h"
#include "comm/communicator.h"
#include "comm/launch.h"
#include "core/file_system.h"
#include "core/host.h"

namespace lockstep {
namespace {

// The command line, before it has been checked.
struct PackArguments {
  PackOptions options;
  std::string shard_size;
  std::string max_item_size;
  std::string items;
  std::optional<double> max_megapixels;
  std::optional<int64_t> sample_rate;
  std::optional<int64_t> short_side;
  std::optional<int64_t> quality;
  std::optional<int64_t> threads;
  std::optional<int64_t> task;
  std::optional<int64_t> tasks;
};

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

PackOptions checked_options(const PackArguments& given, int ranks_on_host) {
  PackOptions options = given.options;
  if (options.source.empty() || options.store.empty()) fail_input("SOURCE or STORE is empty text");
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

ExitCode pack_on_ranks(const PackArguments& given, Communicator& comm) {
  if (given.task || given.tasks) {
    fail_input("--task and --tasks are for a job array, but this is one of {} ranks", comm.size());
  }
  // One rank's shards may well take hours longer than another's. A crash still ends the job.
  constexpr double kWeek = 7 * 24 * 3600;
  comm.set_timeout(kWeek);
  comm.set_activity("packing");
  pack_store(checked_options(given, comm.local_size()),
             {.rank = comm.rank(),
              .size = comm.size(),
              .broadcast = [&](std::string bytes) { return comm.broadcast(std::move(bytes)); },
              .barrier = [&] { comm.barrier(); }});
  return ExitCode::kFinished;
}

ExitCode run_pack(const PackArguments& given) {
  if (launched_on_several_ranks()) {
    return run_on_ranks([&](Communicator& comm) { return pack_on_ranks(given, comm); });
  }
  PackGroup team;
  if (given.task.has_value() != given.tasks.has_value())
    fail_input("--task and --tasks go together");
  if (given.tasks) {
    team.size = within("--tasks", *given.tasks, 1, 1'000'000);
    team.rank = within("--task", *given.task, 0, team.size - 1);
    team.independent = team.size > 1;
  }
  pack_store(checked_options(given, 1), team);
  return ExitCode::kFinished;
}

std::vector<Argument> arguments_of_kind(PackArguments& given) {
  switch (given.options.kind) {
    case StoreKind::kAudio:
      return {{"--sample-rate", &given.sample_rate,
               "Resample to this rate, in Hz. Without it, all files must have one rate."}};
    case StoreKind::kImage:
      return {{"--short-side", &given.short_side,
               "Shrink pictures whose short side is longer than this many pixels."},
              {"--quality", &given.quality, "JPEG quality of shrunk JPEG files (default 95)."},
              {"--max-megapixels", &given.max_megapixels, "Reject larger pictures (default 120)."}};
    default:
      return {{"--items",
               &given.items,
               "What an item is (default: files for a folder, rows for one file).",
               false,
               {"files", "rows"}},
              {"--key", &given.options.key,
               "The array of an NPZ file, or the dataset of an HDF5 file, that holds several."}};
  }
}

std::vector<Argument> arguments_of_labels(PackOptions& options) {
  return {
      {"--labels", &options.labels,
       "'folders' for the first-level folders' names, a CSV of names and labels, or an array "
       "file."},
      {"--label-key", &options.label_key,
       "The column (title, or number from 1) or array of --labels, where it has several."},
      {"--name-key", &options.name_key,
       "The column (title, or number from 1) that names the items, where several could."},
      {"--verbatim-labels", &options.verbatim_labels,
       "Every label is a class as it is written: 'a' beside 'A', 'NA', or words beside numbers."},
      {"--missing-label", &options.missing_labels,
       "A label that means there is none, so that its item is rejected. May be repeated."},
      {"--empty-label", &options.empty_label,
       "The class of the items whose label is an empty cell (default: they are rejected)."},
      {"--label-order",
       &options.label_order,
       "The order of the files that an array of labels follows, where these differ.",
       false,
       {"names", "numbers", "list"}},
      {"--files", &options.files, "Pack only the files that this list names."},
      {"--encoding", &options.encoding,
       "Of a table or list without a byte-order mark, such as windows-1252 (default UTF-8)."}};
}

Command pack_kind_command(StoreKind kind, std::string name, std::string summary) {
  const auto given = std::make_shared<PackArguments>();
  PackOptions& options = given->options;
  options.kind = kind;
  std::vector<Argument> arguments = {
      {"SOURCE", &options.source, "A folder, searched at every depth, or one file.", true},
      {"STORE", &options.store, "The folder to make, or to finish.", true},
      {"--shard-size", &given->shard_size,
       "The source in one shard: a size with its unit (default 256MB), or a count of files or "
       "rows."},
      {"--max-rejects", &options.max_rejects,
       "Fail if more items are rejected (default: 1% of them, and at least 10)."},
      {"--max-item-size", &given->max_item_size,
       "Reject an item that is larger, on disk or decoded (default 2GB)."},
      {"--overwrite", &options.overwrite,
       "Bring a finished store up to date with a changed source or options. It stays whole "
       "meanwhile."},
      {"--threads", &given->threads,
       "Decoding threads in each process (default: its cores, up to 32)."},
      {"--task", &given->task, "Which task of a job array this is, from 0."},
      {"--tasks", &given->tasks, "How many tasks of a job array share the work."}};
  for (const auto& more : {arguments_of_labels(options), arguments_of_kind(*given)}) {
    arguments.insert(arguments.begin() + 2, more.begin(), more.end());
  }
  return {std::move(name), std::move(summary), std::move(arguments),
          [given] { return run_pack(*given); }};
}

}  // namespace

Command pack_command() {
  return {
      .name = "pack",
      .summary = "Makes a store from audio, pictures or arrays.",
      .subcommands = {
          pack_kind_command(StoreKind::kAudio, "audio",
                            "Packs WAV, FLAC, MP3, Vorbis and Opus files."),
          pack_kind_command(StoreKind::kImage, "images", "Packs JPEG, PNG, WebP and BMP files."),
          pack_kind_command(StoreKind::kArray, "arrays", "Packs NPY, NPZ, HDF5 and IDX files.")}};
}

}  // namespace lockstep
