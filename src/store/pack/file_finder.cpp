#include "store/pack/file_finder.h"

#include <algorithm>

#include "core/file_system.h"

namespace lockstep {
namespace {

constexpr size_t kLongestNamedPath = 4000;

std::vector<std::string_view> names_of_listing(const Listing& listing) {
  std::vector<std::string_view> names;
  names.reserve(listing.files.size());
  for (const ListedFile& file : listing.files) names.push_back(file.name);
  return names;
}

std::string as_absolute_folder(const fs::path& folder) {
  return (fs::absolute(folder.empty() ? "." : folder) / "").lexically_normal();
}

std::string without_dots(std::string path) {
  const bool is_plain =
      path.find("./") == std::string::npos && path.find("//") == std::string::npos;
  if (is_plain) return path;
  return fs::path(path).lexically_normal();
}

// An item's name never leads out of a folder.
std::string as_item_name(std::string path) {
  path = without_dots(std::move(path));
  size_t start = 0;
  while (path.compare(start, 3, "../") == 0 || path[start] == '/')
    start = path.find('/', start) + 1;
  return path.substr(start);
}

// Clips of one length have one size, and may start alike, so their middles are compared.
bool is_copy_of(const fs::path& a, const fs::path& b) {
  const auto middle = [](const fs::path& path) {
    const InputFile file(path);
    std::string bytes(std::min<uint64_t>(file.size(), 8192), '\0');
    file.read((file.size() - bytes.size()) / 2, bytes.data(), bytes.size());
    return std::pair(file.size(), bytes);
  };
  return is_same_file(a, b) || middle(a) == middle(b);
}

// The cell may be a sentence, whose length the file system would refuse.
bool is_regular_file_at(const std::string& path) {
  const fs::path file(path);
  constexpr size_t kLongestName = 255;
  const auto is_too_long = [](const fs::path& name) { return name.native().size() > kLongestName; };
  return path.size() < kLongestNamedPath && path.find('\0') == std::string::npos &&
         std::none_of(file.begin(), file.end(), is_too_long) &&
         type_of_path(file) == fs::file_type::regular;
}

}  // namespace

FileFinder::FileFinder(const fs::path& folder, const Listing& listing, MediaKind kind)
    : folder_(folder),
      listing_(listing),
      index_(names_of_listing(listing), kind),
      roots_{as_absolute_folder(folder)} {
  std::error_code error;
  const fs::path real = fs::canonical(roots_[0], error);
  if (!error) roots_.push_back(as_absolute_folder(real));
}

void FileFinder::set_table(const fs::path& table, bool is_strict) {
  table_folder_ = as_absolute_folder(table.parent_path());
  is_strict_ = is_strict && !below_source(table_folder_).value_or("").empty();
}

std::optional<std::string> FileFinder::below_source(const std::string& path) const {
  for (const std::string& root : roots_) {
    if (path.starts_with(root)) return path.substr(root.size());
  }
  return std::nullopt;
}

NamedFile FileFinder::listed_file(int64_t position, std::string_view written) const {
  if (position != NameIndex::kAmbiguous) return {position, listing_.files[position].name};
  return {.doubt = fmt::format("'{}' fits several files; write it with its folders and extension",
                               written)};
}

NamedFile FileFinder::find(std::string_view written) const {
  if (written.empty() || written.size() > kLongestNamedPath) return {};
  std::string path(written);
  std::ranges::replace(path, '\\', '/');
  const bool is_absolute = path.starts_with('/');
  const std::string exact = without_dots(is_absolute ? path : table_folder_ + path);
  const std::optional<std::string> inside = below_source(exact);
  if (const auto found = inside ? index_.find_whole(*inside) : std::nullopt) {
    return listed_file(*found, written);
  }
  // A file that is missing from its stated place in the source is not one of that name elsewhere.
  const bool is_pinned = inside && (is_absolute || is_strict_);
  std::optional<int64_t> similar;
  if (!is_pinned) {
    if (const auto found = index_.find_whole(written)) return listed_file(*found, written);
    similar = index_.find(written);
  }
  if (!is_regular_file_at(exact)) {
    if (similar) return listed_file(*similar, written);
    return {.name = as_item_name(inside.value_or(path))};
  }
  if (!similar || *similar == NameIndex::kAmbiguous) {
    return {.name = as_item_name(inside.value_or(path)), .outside = exact};
  }
  const fs::path other = folder_ / listing_.files[*similar].name;
  if (is_copy_of(exact, other)) return listed_file(*similar, written);
  return {.doubt = fmt::format(
              "'{}' may be {} or {}, which differ; give the folder of the first as the source, or "
              "write the names as they are below the source",
              written, exact, other.string())};
}

}  // namespace lockstep
