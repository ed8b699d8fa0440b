#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "media/array.h"
#include "media/listing.h"
#include "store/pack/pack.h"
#include "store/table/table.h"

namespace lockstep {

/// A file is one entry or, where it is cut into rows, an entry a row. An entry becomes an item, a
/// reject or a stray.
struct SourceFile : ListedFile {
  int64_t first_entry = 0;
  int64_t rows = 0;  ///< 0 if it is not cut.
  int64_t row_bytes = 0;
  int64_t place_in_list = 0;  ///< Of `--files`.

  int64_t entries() const { return rows > 0 ? rows : 1; }
  int64_t entry_bytes() const { return rows > 0 ? row_bytes : size; }
};

/// What is to be packed. It is the same for every member of a team.
struct Source {
  fs::path folder;  ///< That the files' names are below.
  bool is_one_file = false;
  std::vector<SourceFile> files;
  int64_t entries = 0;
  int64_t skipped = 0;          ///< As in `Listing`.
  std::vector<int64_t> labels;  ///< By entry, with `kNoLabel` for gaps; empty if there are none.
  std::vector<std::string> label_names;
  std::map<int64_t, std::string> missing_marks;  ///< By entry: what stood in place of its label.

  const SourceFile& file_of(int64_t entry) const;
  /// "a/b.wav"; for rows "7", or "a/b.npy/7" if the source is a folder.
  std::string name_of(const SourceFile& file, int64_t row) const;
};

/// Collective. Only the leader walks the folder, which is slow on a shared disk.
Source find_source(const PackOptions& options, const PackTeam& team);

/// Fills in the labels, if there are any. An option that they make no use of is an `InputError`.
void attach_labels(const PackOptions& options, Source& source);

TableOptions table_options(const PackOptions& options);

MediaKind media_kind_of(StoreKind kind);

/// Whether a file is meant as an item, sound or not: by its content, or else by its extension.
bool is_meant_as_item(const fs::path& file, StoreKind kind);

/// `open_array`, for a dataset of an HDF5 file too.
std::unique_ptr<ArrayReader> open_source_array(const fs::path& file, const std::string& key);

}  // namespace lockstep
