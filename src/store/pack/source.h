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
  int64_t rows = 0;  ///< Its rows, or 0 if it is not cut into rows.
  int64_t row_bytes = 0;
  int64_t place_in_list = 0;  ///< Its position in `--files`.

  int64_t entries() const { return rows > 0 ? rows : 1; }
  int64_t entry_bytes() const { return rows > 0 ? row_bytes : size; }
};

/// Where a `Spool` keeps an item's bytes.
struct SpoolPlace {
  int64_t part = 0;  ///< The member that wrote them.
  uint64_t offset = 0;
  uint64_t checksum = 0;
  std::string path;  ///< The file that they were copied from, if any.
};

/// What is to be packed. It is the same for every member of a group.
struct Source {
  fs::path folder;  ///< The folder that the files' names are relative to.
  bool is_one_file = false;
  std::vector<SourceFile> files;
  int64_t entries = 0;
  int64_t skipped = 0;          ///< The entries that the listing skipped.
  std::vector<int64_t> labels;  ///< Each entry's label or `kNoLabel`; empty without labels.
  std::vector<std::string> label_names;
  std::map<int64_t, std::string> missing_marks;  ///< What stood in place of an entry's label.
  /// Each entry's place, if `folder` is a spool's. The `files` are then its items, in their order.
  std::vector<SpoolPlace> spooled;

  bool is_spool() const { return !spooled.empty(); }
  /// What messages call one of `files`.
  std::string_view noun() const { return is_spool() ? "item" : "file"; }
  const SourceFile& file_of(int64_t entry) const;
  /// An item's name: "a/b.wav", or for a row "7", or "a/b.npy/7" if the source is a folder.
  std::string name_of(const SourceFile& file, int64_t row) const;
  /// A spool's entry, for a message: "item 7", or "item 7 (its name)".
  std::string describe_item(size_t entry) const;
};

/// Lists the source. It is collective: only the leader walks the folder, which can be slow.
Source find_source(const PackOptions& options, const PackGroup& group);

/// Fills in the labels, if there are any. An option that they make no use of is an `InputError`.
void attach_labels(const PackOptions& options, Source& source);

/// Gives a spool's entries these labels, by a table's rules. An empty text is no label.
void attach_label_texts(const PackOptions& options, std::vector<std::string> texts, Source& source);

TableOptions table_options(const PackOptions& options);

MediaKind media_kind_of(StoreKind kind);

/// Whether a file is meant as an item, sound or not: by its content, or else by its extension.
bool is_meant_as_item(const fs::path& file, StoreKind kind);

/// Opens an array in any format that `open_array` reads, or a dataset of an HDF5 file.
std::unique_ptr<ArrayReader> open_source_array(const fs::path& file, const std::string& key);

}  // namespace lockstep
