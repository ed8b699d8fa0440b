#pragma once

#include <optional>

#include "store/pack/file_finder.h"
#include "store/table/metadata.h"

namespace lockstep {

/// Whether Hugging Face takes a column with this title for one of files.
bool is_file_name_title(std::string_view title);

/// The column that `--name-key` chooses. One that the table lacks is an `InputError`.
size_t keyed_column(const MetadataTable& table, const std::string& key);

/// Returns the column that names the files to pack, or nothing if none names any. Two that name
/// different files are an `InputError`, unless a title or `--name-key` decides.
std::optional<size_t> choose_file_column(const MetadataTable& table, const FileFinder& finder,
                                         const PackOptions& options);

/// Returns the column whose files give their names to those of `column`, which is itself unless it
/// holds a row's further files.
size_t leading_column(const MetadataTable& table, size_t column);

}  // namespace lockstep
