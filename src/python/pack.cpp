#include "python/pack.h"

#include <algorithm>

#include "comm/communicator.h"
#include "comm/launch.h"
#include "core/tensor/python.h"
#include "store/manifest.h"
#include "store/pack/arguments.h"
#include "store/pack/report.h"
#include "store/pack/spool.h"

namespace lockstep::python {
namespace {

// Returns none for a key that the dict lacks.
const Value& field_of(const Value& dict, std::string_view key) {
  static const Value kNone;
  const auto found = std::ranges::find(dict.dict(), key, &Value::Dict::value_type::first);
  return found == dict.dict().end() ? kNone : found->second;
}

// Returns the string or bytes under a key, which are empty for none.
std::string text_of(const Value& dict, std::string_view key) {
  const Value& value = field_of(dict, key);
  return value.is_none() ? "" : value.string();
}

PackArguments pack_arguments(const Value& options) {
  const auto text = [&](std::string_view key) { return text_of(options, key); };
  const auto integer = [&](std::string_view key) {
    const Value& value = field_of(options, key);
    return value.is_none() ? std::nullopt : std::optional(value.integer());
  };
  PackArguments given{.options = {.kind = *store_kind_named(text("kind")),
                                  .source = "the data set",
                                  .store = text("store"),
                                  .verbatim_labels = field_of(options, "verbatim_labels").flag(),
                                  .empty_label = text("empty_label"),
                                  .key = text("key"),
                                  .max_rejects = integer("max_rejects"),
                                  .overwrite = field_of(options, "overwrite").flag(),
                                  .append = field_of(options, "append").flag()},
                      .shard_size = text("shard_size"),
                      .max_item_size = text("max_item_size"),
                      .items = "files",
                      .sample_rate = integer("sample_rate"),
                      .channels = integer("channels"),
                      .short_side = integer("short_side"),
                      .quality = integer("quality"),
                      .threads = integer("threads")};
  if (const Value& limit = field_of(options, "max_megapixels"); !limit.is_none()) {
    given.max_megapixels = limit.number();
  }
  for (const Value& label : field_of(options, "missing_labels").list()) {
    given.options.missing_labels.push_back(label.string());
  }
  return given;
}

GivenItem given_item(const Value& item) {
  GivenItem given{.name = text_of(item, "name")};
  if (const Value& label = field_of(item, "label"); !label.is_none()) given.label = label.string();
  for (const auto& [column, text] : field_of(item, "fields").dict()) {
    given.fields.emplace_back(column, text.string());
  }
  if (const Value& problem = field_of(item, "problem"); !problem.is_none()) {
    given.media = Reject{.reason = problem.string()};
  } else if (const Value& path = field_of(item, "path"); !path.is_none()) {
    given.media = fs::path(path.string());
  } else if (const Value& type = field_of(item, "type"); !type.is_none()) {
    Array array{*element_type_coded(type.string()), {}, text_of(item, "bytes")};
    for (const Value& size : field_of(item, "shape").list()) array.shape.push_back(size.integer());
    given.media = std::move(array);
  } else {
    given.media = text_of(item, "bytes");
  }
  return given;
}

// Returns the listing of this member's part of the data set.
std::string fill_spool(const Object& reader, const PackOptions& options, const PackGroup& group,
                       const fs::path& folder) {
  // Most faults in names and labels show this early, and need not wait for hours of reading.
  constexpr int64_t kEarlyCheck = 1000;
  Spool spool(options, folder, group.rank);
  PackProgress progress(0, "item", group);
  for (int64_t count = 1;; ++count) {
    const Value item = reader.call("next");
    if (item.is_none()) break;
    spool.add(given_item(item));
    if (count == kEarlyCheck && group.leads()) spooled_source(options, folder, {spool.listing()});
    progress.advance(1);
  }
  spool.commit();
  return spool.listing();
}

// `comm` is null in a process that is alone.
std::string pack_items(const Object& reader, Communicator* comm) {
  PackGroup group{.check_interrupt = [&] { reader.call("check_interrupt"); }};
  if (comm != nullptr) {
    group.rank = comm->rank();
    group.size = comm->size();
    group.broadcast = [comm](std::string bytes) { return comm->broadcast(std::move(bytes)); };
    group.barrier = [comm] { comm->barrier(); };
  }
  const auto all_gather = [comm](std::string bytes) {
    return comm != nullptr ? comm->all_gather(bytes) : std::vector{std::move(bytes)};
  };
  const Value settings = reader.call("options");
  const PackOptions options =
      checked_options(pack_arguments(settings), comm != nullptr ? comm->local_size() : 1);

  const auto probes =
      all_gather(reader.call("start", {group.rank, group.size, options.threads}).string());
  reader.call("compare", {Value(Values(probes.begin(), probes.end()))});
  const fs::path folder = text_of(settings, "spool");
  if (group.leads()) fs::remove_all(folder);  // A pack that was killed leaves its spool.
  group.barrier();
  make_folder(folder);
  auto listings = all_gather(fill_spool(reader, options, group, folder));
  pack_store(options, group, spooled_source(options, folder, std::move(listings)));
  return group.broadcast(group.leads() ? read_file(options.store / kManifestName) : "");
}

// The packer's advice names options as the command line spells them.
std::string pack_in_python_terms(const Object& reader, Communicator* comm) {
  try {
    return pack_items(reader, comm);
  } catch (const InputError& error) {
    const std::string reworded = reader.call("reword", {error.what()}).string();
    if (reworded == error.what()) throw;
    throw InputError(reworded);
  }
}

}  // namespace

Value pack_entry(const Values& arguments) {
  const Object reader(arguments.at(0).integer());
  if (!launched_on_several_ranks()) return pack_in_python_terms(reader, nullptr);
  std::string manifest;
  const ExitCode code = run_on_ranks([&](Communicator& comm) {
    // The other ranks wait while rank 0 reads an iterator. A crash still ends the job.
    constexpr double kWeek = 7 * 24 * 3600;
    comm.set_timeout(kWeek);
    comm.set_activity("packing");
    manifest = pack_in_python_terms(reader, &comm);
    return ExitCode::kFinished;
  });
  return code == ExitCode::kFinished ? Value(manifest) : Value(static_cast<int64_t>(code));
}

}  // namespace lockstep::python
