#include "store/pack/source.h"

#include <algorithm>
#include <numeric>

#include "core/file_system.h"
#include "store/pack/described_files.h"
#include "store/pack/tar_files.h"

namespace lockstep {
namespace {

// A table that is kept among the files is not one of them, or how it was saved would show in the
// store.
void drop_own_table(const fs::path& table, const fs::path& folder, Listing& listing) {
  std::erase_if(listing.files, [&, name = table.filename().string()](const ListedFile& file) {
    std::error_code error;
    return !name.empty() && file.name.ends_with(name) &&
           fs::equivalent(folder / file.name, table, error);
  });
}

// Returns each file's position in `--files`, from 1, or 0 if it is not listed there.
std::vector<int64_t> places_in_list(const PackOptions& options, const Listing& listing) {
  std::vector<int64_t> places(listing.files.size());
  if (options.files.empty()) {
    std::iota(places.begin(), places.end(), 1);
    return places;
  }
  std::vector<std::string_view> names;
  for (const ListedFile& file : listing.files) names.push_back(file.name);
  const NameIndex index(std::move(names), media_kind_of(options.kind));
  TableOptions how = table_options(options);
  // Beside another table of labels, the keys are that table's.
  const bool has_own_table = type_of_path(options.labels) == fs::file_type::regular &&
                             kind_of(sniff_format(InputFile(options.labels))) != MediaKind::kArray;
  if (has_own_table && !is_same_file(options.labels, options.files)) {
    how = {.encoding = how.encoding};
  }
  if (name_key_is_for_metadata(options)) how.name_key.clear();
  int64_t place = 0;
  for (const int64_t i : read_ordered_name_list(options.files, index, how)) places[i] = ++place;
  if (place == 0) fail_input("{} lists no files", options.files.string());
  return places;
}

void list_source(const PackOptions& options, Source& source) {
  Listing listing;
  if (source.is_one_file) {
    const InputFile readable(options.source);
    listing.files = {describe_file(options.source)};
  } else {
    listing = list_folder(options.source, options.store);
    drop_own_table(options.labels, options.source, listing);
    drop_own_table(options.files, options.source, listing);
    drop_own_table(options.metadata, options.source, listing);
  }
  if (listing.files.empty() && !options.has_metadata_file()) {
    fail_input("the folder {} is empty{}; name one that holds the files to pack",
               options.source.string(), listing.skipped > 0 ? " but for hidden entries" : "");
  }
  if (listing.skipped > 0) source.tallies["stray files"] = listing.skipped;
  const std::vector<int64_t> places = places_in_list(options, listing);
  if (describe_files(options, listing, places, source)) return;
  for (size_t i = 0; i < listing.files.size(); ++i) {
    if (places[i] == 0) continue;
    source.files.push_back({std::move(listing.files[i])});
    source.files.back().place_in_list = places[i];
  }
  open_tars(options, source);
}

void count_rows(const fs::path& path, const std::string& key, SourceFile& file) {
  const auto array = open_source_array(path, key);
  const int64_t bytes = array_bytes(array->type(), array->shape());
  if (array->shape().empty()) fail_input("it is one number, and has no rows");
  if (bytes == 0) fail_input("empty: its array has no elements");
  file.rows = array->shape()[0];
  file.row_bytes = bytes / file.rows;
}

void cut_into_rows(const PackOptions& options, Source& source) {
  for (SourceFile& file : source.files) {
    const fs::path path = source.folder / file.name;
    if (!source.is_one_file && (!file.problem.empty() || !is_meant_as_item(path, options.kind))) {
      continue;
    }
    try {
      SourceFile cut = file;
      count_rows(path, options.key, cut);
      check_byte_limit("a row takes", static_cast<double>(cut.row_bytes), options.limits);
      file = std::move(cut);
    } catch (const InputError& error) {
      if (source.is_one_file) fail_input("{}: {}", options.source.string(), error.what());
      file.problem = error.what();
    }
  }
}

}  // namespace

const SourceFile& Source::file_of(int64_t entry) const {
  return *(std::ranges::upper_bound(files, entry, {}, &SourceFile::first_entry) - 1);
}

fs::path Source::path_of(const SourceFile& file) const {
  return file.path.empty() ? folder / file.name : fs::path(file.path);
}

std::string Source::name_of(const SourceFile& file, int64_t row) const {
  if (!file.parts.empty()) return file.parts[row].name;
  if (file.rows == 0) return number_prefix + file.name;
  return is_one_file ? number_prefix + std::to_string(row) : fmt::format("{}/{}", file.name, row);
}

std::string Source::name_of(int64_t entry) const {
  const SourceFile& file = file_of(entry);
  return name_of(file, entry - file.first_entry);
}

std::string Source::describe_item(size_t entry) const {
  if (!is_spool()) return name_of(static_cast<int64_t>(entry));
  const std::string& name = files[entry].name;
  return name == std::to_string(entry) ? "item " + name : fmt::format("item {} ({})", entry, name);
}

MediaKind media_kind_of(StoreKind kind) {
  if (kind == StoreKind::kAudio) return MediaKind::kAudio;
  return kind == StoreKind::kArray ? MediaKind::kArray : MediaKind::kImage;
}

bool is_same_file(const fs::path& a, const fs::path& b) {
  std::error_code error;
  return fs::equivalent(a, b, error);
}

bool name_key_is_for_metadata(const PackOptions& options) {
  return options.has_metadata_file() ||
         (options.metadata.empty() && options.name_key.ends_with("_file_name"));
}

bool is_meant_as_item(const fs::path& file, StoreKind kind) {
  if (kind_by_extension(file.native()) == media_kind_of(kind)) return true;
  try {
    return kind_of(sniff_format(InputFile(file))) == media_kind_of(kind);
  } catch (const InputError&) {
    return !file.has_extension();  // Nothing says that it is not, so it must not vanish.
  }
}

Source find_source(const PackOptions& options, const PackGroup& group) {
  const fs::file_type type = type_of_path(options.source);
  if (type == fs::file_type::not_found || type == fs::file_type::none) {
    fail_on_path("read the source", options.source);
  }
  if (is_same_file(options.source, options.store)) {
    fail_input("{} is both the source and the store; name a new folder for the store",
               options.store.string());
  }
  Source source{.folder = options.source, .is_one_file = type != fs::file_type::directory};
  if (source.is_one_file) source.folder = options.source.parent_path();

  if (group.leads()) list_source(options, source);
  broadcast_source(source, group);
  if (options.rows) cut_into_rows(options, source);
  for (SourceFile& file : source.files) {
    file.first_entry = source.entries;
    source.entries += file.entries();
  }
  if (options.rows && options.has_metadata_file()) describe_rows(options, source);
  source.fields = source.records.columns();
  attach_labels(options, source);
  return source;
}

}  // namespace lockstep
