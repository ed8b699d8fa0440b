#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "media/array.h"
#include "media/listing.h"
#include "store/pack/pack.h"
#include "store/table/field_table.h"
#include "store/table/table.h"

namespace lockstep {

/// A segment of a recording, or a member of a tar.
struct FilePart {
  std::string name;                ///< The item's name.
  double offset = 0;               ///< A segment's start, in seconds.
  std::optional<double> duration;  ///< Without it, a segment reaches the end.
  uint64_t start = 0;              ///< The place of a member's bytes in the tar.
  int64_t size = 0;
  std::string problem;  ///< Why there is nothing to read, or empty.
};

/// A file is one entry or, where it is cut into rows or parts, an entry for each. An entry becomes
/// an item, a reject or a stray.
struct SourceFile : ListedFile {
  int64_t first_entry = 0;
  int64_t rows = 0;  ///< Its rows, or 0 if it is not cut into rows.
  int64_t row_bytes = 0;
  int64_t place_in_list = 0;  ///< Its position in `--files` or `--metadata`.
  std::string path;           ///< Where it lies, if that is not under its name in the folder.
  bool is_chosen = false;     ///< A table names it, so it is never a stray.
  bool is_tar = false;
  std::vector<FilePart> parts;

  bool has_segments() const { return !is_tar && !parts.empty(); }
  int64_t entries() const { return std::max<int64_t>({1, rows, std::ssize(parts)}); }
  int64_t entry_bytes() const { return rows > 0 ? row_bytes : size / entries(); }
};

/// The problem of a file that a table names, but that is not there.
inline constexpr std::string_view kMissingFile = "missing: the table names it, but it is not there";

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
  std::map<std::string, int64_t> tallies;  ///< The leader's counts of what is no entry.
  std::vector<int64_t> labels;  ///< Each entry's label or `kNoLabel`; empty without labels.
  std::vector<std::string> label_names;
  std::map<int64_t, std::string> missing_marks;  ///< What stood in place of an entry's label.
  /// Each entry's place, if `folder` is a spool's. The `files` are then its items, in their order.
  std::vector<SpoolPlace> spooled;
  FieldTable records;               ///< A row for each entry, or no rows.
  std::vector<std::string> fields;  ///< The columns of `records` that the store keeps.
  /// For each entry, whether it is passed over, as the store has it already; or empty.
  std::vector<bool> left_out;
  std::string number_prefix;  ///< It stands before names that are only positions.

  bool is_left_out(int64_t entry) const { return !left_out.empty() && left_out[entry]; }
  fs::path path_of(const SourceFile& file) const;
  bool is_spool() const { return !spooled.empty(); }
  /// What messages call one of `files`.
  std::string_view noun() const { return is_spool() ? "item" : "file"; }
  const SourceFile& file_of(int64_t entry) const;
  /// An item's name: "a/b.wav", or for a row "7", or "a/b.npy/7" if the source is a folder.
  std::string name_of(const SourceFile& file, int64_t row) const;
  std::string name_of(int64_t entry) const;
  /// An entry, for a message: its name or, in a spool, "item 7" or "item 7 (its name)".
  std::string describe_item(size_t entry) const;
};

/// Lists the source. It is collective: only the leader walks the folder, which can be slow.
Source find_source(const PackOptions& options, const PackGroup& group);

/// Gives every member the leader's files and records. It is collective.
void broadcast_source(Source& source, const PackGroup& group);

/// The column of a tar's records that holds its labels.
inline constexpr std::string_view kTarLabelColumn = "cls";

/// Fills in the labels, if there are any. An option that they make no use of is an `InputError`.
void attach_labels(const PackOptions& options, Source& source);

/// Gives the entries these labels, by a table's rules. An empty text is no label.
void attach_label_texts(const PackOptions& options, std::vector<std::string> texts, Source& source);

TableOptions table_options(const PackOptions& options);
/// Whether --name-key chooses a column of the metadata, and so none of any other table.
bool name_key_is_for_metadata(const PackOptions& options);
bool is_same_file(const fs::path& a, const fs::path& b);

MediaKind media_kind_of(StoreKind kind);

/// Whether a file is meant as an item, sound or not: by its content, or else by its extension.
bool is_meant_as_item(const fs::path& file, StoreKind kind);

/// Opens an array in any format that `open_array` reads, or a dataset of an HDF5 file.
std::unique_ptr<ArrayReader> open_source_array(const fs::path& file, const std::string& key);

}  // namespace lockstep
