#include "store/pack/file_column.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "store/table/spelling.h"
#include "store/table/table_layout.h"

namespace lockstep {
namespace {

struct ColumnOfFiles {
  size_t column = 0;
  std::vector<std::string> names;  ///< What each sampled row names, or an empty text.
  size_t distinct = 0;
  bool has_words = false;
};

// Rows from all through the table are tried, since a download may hold only a part of the files.
ColumnOfFiles sample_column(const MetadataTable& table, size_t column, const FileFinder& finder,
                            MediaKind kind) {
  const int64_t rows = table.records.rows();
  const int64_t count = std::min<int64_t>(rows, 500);
  ColumnOfFiles sample{column};
  std::set<std::string> distinct;
  for (int64_t i = 0; i < count; ++i) {
    const std::string_view written = table.records.cell(i * rows / count, column);
    const NamedFile file = finder.find(written);
    const MediaKind claimed = kind_by_extension(file.name);
    const bool is_item = file.listed >= 0 ? finder.index().may_be_item(file.listed)
                                          : file.exists() && (claimed == kind || file.name.empty());
    sample.names.push_back(is_item ? file.name + file.doubt : "");
    if (!is_item) continue;
    distinct.insert(sample.names.back());
    sample.has_words = sample.has_words || !is_all_digits(written);
  }
  sample.distinct = distinct.size();
  return sample;
}

// Keeps the columns that are preferred, if there are any.
template <class Preferred>
void prefer_columns(std::vector<ColumnOfFiles>& columns, const Preferred& is_preferred) {
  if (std::ranges::none_of(columns, is_preferred)) return;
  std::erase_if(columns, [&](const ColumnOfFiles& column) { return !is_preferred(column); });
}

}  // namespace

bool is_file_name_title(std::string_view title) {
  return title == "file_name" || title.ends_with("_file_name");
}

size_t keyed_column(const MetadataTable& table, const std::string& key) {
  if (const auto column = table.column_with_key(key)) return *column;
  fail_input("{}: --name-key '{}' names no column; choose one of {}", table.file.string(), key,
             fmt::join(table.records.columns(), ", "));
}

std::optional<size_t> choose_file_column(const MetadataTable& table, const FileFinder& finder,
                                         const PackOptions& options) {
  if (!options.name_key.empty() && name_key_is_for_metadata(options)) {
    return keyed_column(table, options.name_key);
  }
  if (is_transcript_name(table.file.native()) && options.columns.empty()) return 0;
  const std::vector<std::string>& titles = table.records.columns();
  std::vector<ColumnOfFiles> columns;
  size_t most = 0;
  for (size_t column = 0; column < titles.size(); ++column) {
    if (!options.has_metadata_file() && !is_file_name_title(titles[column])) continue;
    ColumnOfFiles sample = sample_column(table, column, finder, media_kind_of(options.kind));
    if (sample.distinct > 0) columns.push_back(std::move(sample));
  }
  if (columns.empty()) return std::nullopt;
  const auto prefer_title = [&](const auto& is_preferred) {
    prefer_columns(columns, [&](const auto& found) { return is_preferred(titles[found.column]); });
  };
  // A table's first files are its pictures, so they are not taken for its masks unasked.
  if (options.kind != StoreKind::kMask) {
    prefer_title([](auto& title) { return title == "file_name" || title == "audio_filepath"; });
  }
  prefer_columns(columns, [](const auto& found) { return found.has_words; });
  for (const ColumnOfFiles& found : columns) most = std::max(most, found.distinct);
  prefer_columns(columns, [&](const auto& found) { return 2 * found.distinct > most; });
  if (!columns[0].has_words) {
    prefer_title([](auto& title) { return is_usual_title(title) && !is_label_title(title); });
    prefer_title([](auto& title) { return title != "column_1" && title != "Unnamed: 0"; });
  }
  for (const ColumnOfFiles& other : columns) {
    if (other.names == columns[0].names) continue;
    fail_input("{}: the columns {} and {} both name files; choose one with --name-key",
               table.file.string(), titles[columns[0].column], titles[other.column]);
  }
  return columns[0].column;
}

size_t leading_column(const MetadataTable& table, size_t column) {
  const std::vector<std::string>& titles = table.records.columns();
  if (!is_file_name_title(titles[column])) return column;
  return table.records.find_column("file_name")
      .value_or(std::ranges::find_if(titles, is_file_name_title) - titles.begin());
}

}  // namespace lockstep
