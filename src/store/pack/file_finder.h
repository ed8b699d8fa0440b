#pragma once

#include <string>
#include <vector>

#include "store/pack/source.h"

namespace lockstep {

/// What a cell of a table names.
struct NamedFile {
  int64_t listed = -1;  ///< Its position in the listing, or -1.
  std::string name;     ///< The name that its item gets.
  std::string outside;  ///< Its path, if it exists but is not in the listing.
  std::string doubt;    ///< The two readings, if the cell has two.

  bool exists() const { return listed >= 0 || !outside.empty() || !doubt.empty(); }
};

/// Finds the files that a table names: beside the table, in the source, or by an absolute path.
class FileFinder {
 public:
  /// `listing` holds the files below `folder`, and must outlive it.
  FileFinder(const fs::path& folder, const Listing& listing, MediaKind kind);

  const NameIndex& index() const { return index_; }
  /// Sets the table that the cells are from. With `is_strict`, a table in a subfolder of the source
  /// names only files by their paths from there.
  void set_table(const fs::path& table, bool is_strict);
  NamedFile find(std::string_view written) const;

 private:
  std::optional<std::string> below_source(const std::string& path) const;
  NamedFile listed_file(int64_t position, std::string_view written) const;

  fs::path folder_;
  const Listing& listing_;
  NameIndex index_;
  std::vector<std::string> roots_;  ///< The source's absolute paths, with links and without.
  std::string table_folder_;        ///< It is absolute, and ends with a slash.
  bool is_strict_ = false;
};

}  // namespace lockstep
