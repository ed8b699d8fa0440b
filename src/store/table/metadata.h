#pragma once

#include <string>
#include <vector>

#include "store/table/field_table.h"
#include "store/table/table.h"

/// Tables whose every column is kept: CSV, TSV and the like, JSON Lines, and LibriSpeech's
/// transcripts. docs/datasets.md states the rules. Time and memory are linear in the file's size.
namespace lockstep {

struct MetadataTable {
  fs::path file;
  FieldTable records;          ///< It has at least one row.
  std::vector<int64_t> lines;  ///< The line on which each row starts.
  char separator = '\0';       ///< It is NUL for JSON.

  /// Returns "file:line", to start a message.
  std::string place(int64_t row) const;
  /// The column with this title, in any letter case, or with this number from 1.
  std::optional<size_t> column_with_key(std::string_view key) const;
};

/// Whether the file is named as LibriSpeech's transcripts are.
bool is_transcript_name(std::string_view name);

/// Reads a table. `titles` name the columns of one that has no header. `index` only helps to find
/// the separator and the header, and may be empty. An `InputError` names the file and the line.
MetadataTable read_metadata(const fs::path& file, const std::vector<std::string>& titles,
                            const NameIndex& index, const TableOptions& options = {});

}  // namespace lockstep
