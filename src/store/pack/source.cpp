#include "store/pack/source.h"

#include <algorithm>
#include <sstream>

#include "core/file_system.h"

namespace lockstep {
namespace {

// Names and problems may hold any byte but NUL, which therefore ends them.
std::string listing_to_bytes(const Listing& listing) {
  std::string bytes = fmt::format("{} ", listing.skipped);
  for (const ListedFile& file : listing.files) {
    fmt::format_to(std::back_inserter(bytes), "{} {} {}{}{}{}", file.size, file.modified, file.name,
                   '\0', file.problem, '\0');
  }
  return bytes;
}

Listing listing_from_bytes(std::string bytes) {
  std::istringstream input(std::move(bytes));
  Listing listing;
  input >> listing.skipped;
  for (ListedFile file; input >> file.size >> file.modified;) {
    std::getline(input.ignore(), file.name, '\0');
    std::getline(input, file.problem, '\0');
    listing.files.push_back(file);
  }
  return listing;
}

// A table that is kept among the files is not one of them, or how it was saved would show in the
// store.
void drop_own_table(const fs::path& table, const fs::path& folder, Listing& listing) {
  std::erase_if(listing.files, [&, name = table.filename().string()](const ListedFile& file) {
    std::error_code error;
    return !name.empty() && file.name.ends_with(name) &&
           fs::equivalent(folder / file.name, table, error);
  });
}

// Keeps the files that `--files` names, in its order.
void keep_listed_files(const PackOptions& options, Listing& listing) {
  std::vector<std::string_view> names;
  for (const ListedFile& file : listing.files) names.push_back(file.name);
  const NameIndex index(std::move(names), media_kind_of(options.kind));
  TableOptions how = table_options(options);
  // Beside another table of labels, the keys are that table's.
  const bool has_own_table = type_of_path(options.labels) == fs::file_type::regular &&
                             kind_of(sniff_format(InputFile(options.labels))) != MediaKind::kArray;
  if (std::error_code error;
      has_own_table && !fs::equivalent(options.labels, options.files, error)) {
    how = {.encoding = how.encoding};
  }
  std::vector<ListedFile> kept;
  for (const int64_t i : read_ordered_name_list(options.files, index, how)) {
    kept.push_back(listing.files[i]);
  }
  if (kept.empty()) fail_input("{} lists no files", options.files.string());
  listing.files = std::move(kept);
}

Listing list_source(const PackOptions& options, bool is_one_file) {
  Listing listing;
  if (is_one_file) {
    const InputFile readable(options.source);
    listing.files = {describe_file(options.source)};
  } else {
    listing = list_folder(options.source, options.store);
    drop_own_table(options.labels, options.source, listing);
    drop_own_table(options.files, options.source, listing);
  }
  if (listing.files.empty()) {
    fail_input("the folder {} is empty{}; name one that holds the files to pack",
               options.source.string(), listing.skipped > 0 ? " but for hidden entries" : "");
  }
  if (!options.files.empty()) keep_listed_files(options, listing);
  return listing;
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

std::string Source::name_of(const SourceFile& file, int64_t row) const {
  if (file.rows == 0) return file.name;
  return is_one_file ? std::to_string(row) : fmt::format("{}/{}", file.name, row);
}

std::string Source::describe_item(size_t entry) const {
  const std::string& name = files[entry].name;
  return name == std::to_string(entry) ? "item " + name : fmt::format("item {} ({})", entry, name);
}

MediaKind media_kind_of(StoreKind kind) {
  if (kind == StoreKind::kAudio) return MediaKind::kAudio;
  return kind == StoreKind::kImage ? MediaKind::kImage : MediaKind::kArray;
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
  if (std::error_code error; fs::equivalent(options.source, options.store, error)) {
    fail_input("{} is both the source and the store; name a new folder for the store",
               options.store.string());
  }
  Source source{.folder = options.source, .is_one_file = type != fs::file_type::directory};
  if (source.is_one_file) source.folder = options.source.parent_path();

  Listing listing = listing_from_bytes(group.broadcast(
      group.leads() ? listing_to_bytes(list_source(options, source.is_one_file)) : ""));
  source.skipped = listing.skipped;
  source.files.reserve(listing.files.size());
  for (ListedFile& file : listing.files) {
    source.files.push_back({std::move(file)});
    source.files.back().place_in_list = std::ssize(source.files);
  }
  if (!options.files.empty()) std::ranges::sort(source.files, {}, &SourceFile::name);
  if (options.rows) cut_into_rows(options, source);
  for (SourceFile& file : source.files) {
    file.first_entry = source.entries;
    source.entries += file.entries();
  }
  attach_labels(options, source);
  return source;
}

}  // namespace lockstep
