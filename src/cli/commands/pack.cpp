#include <memory>

#include "cli/command.h"
#include "comm/communicator.h"
#include "comm/launch.h"
#include "store/pack/arguments.h"

namespace lockstep {
namespace {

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
  const PackGroup team = group_of_tasks(given);
  pack_store(checked_options(given, 1), team);
  return ExitCode::kFinished;
}

std::vector<Argument> arguments_of_kind(PackArguments& given) {
  const Argument member = {"--member", &given.options.member,
                           "The ending of the members of tars to pack, such as jpg or seg.png."};
  switch (given.options.kind) {
    case StoreKind::kAudio:
      return {
          {"--sample-rate", &given.sample_rate,
           "Resample to this rate, in Hz. Without it, all files must have one rate."},
          {"--channels", &given.channels, "The channels to keep (default 1, which averages them)."},
          member};
    case StoreKind::kMask:
      return {{"--short-side", &given.short_side,
               "Shrink masks whose short side is longer than this many pixels."},
              {"--max-megapixels", &given.max_megapixels, "Reject larger masks (default 120)."},
              member};
    case StoreKind::kImage:
      return {{"--short-side", &given.short_side,
               "Shrink pictures whose short side is longer than this many pixels."},
              {"--quality", &given.quality, "JPEG quality of shrunk JPEG files (default 95)."},
              {"--max-megapixels", &given.max_megapixels, "Reject larger pictures (default 120)."},
              member};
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
      {"SOURCE", &options.source,
       "A folder, searched at every depth, or one file; it may hold tars.", true},
      {"STORE", &options.store, "The folder to make, or to finish.", true},
      {"--metadata", &options.metadata,
       "A CSV, TSV or JSON Lines file whose rows choose the items, and whose columns are kept as "
       "fields; or 'none' to read no table that lies in the source."},
      {"--columns", &given->columns,
       "The titles for a --metadata table that has no header, such as name,raw,text."},
      {"--append", &options.append,
       "Add the new items to a finished store, with its settings. Its shards are not touched."},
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
    arguments.insert(arguments.begin() + 4, more.begin(), more.end());
  }
  return {std::move(name), std::move(summary), std::move(arguments),
          [given] { return run_pack(*given); }};
}

}  // namespace

Command pack_command() {
  return {
      .name = "pack",
      .summary = "Makes a store from audio, pictures, masks or arrays.",
      .subcommands = {
          pack_kind_command(
              StoreKind::kAudio, "audio",
              "Packs WAV, FLAC, MP3, Vorbis and Opus files, and others through ffmpeg."),
          pack_kind_command(StoreKind::kImage, "images",
                            "Packs JPEG, PNG, WebP, BMP and TIFF files."),
          pack_kind_command(StoreKind::kMask, "masks",
                            "Packs pictures whose pixels are class numbers."),
          pack_kind_command(StoreKind::kArray, "arrays", "Packs NPY, NPZ, HDF5 and IDX files.")}};
}

}  // namespace lockstep
