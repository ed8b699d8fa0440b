#include "store/table/field_table.h"

#include "core/error.h"
#include "core/text.h"

namespace lockstep {

std::optional<size_t> FieldTable::find_column(std::string_view title) const {
  const auto found = places_.find(title);
  return found == places_.end() ? std::nullopt : std::optional(found->second);
}

size_t FieldTable::add_column(std::string_view title) {
  if (const auto column = find_column(title)) return *column;
  if (columns_.size() == kMaxFields) {
    fail_input("a store has at most {} fields, and '{:.80}' is one more", format_count(kMaxFields),
               printable(title));
  }
  places_.emplace(title, columns_.size());
  columns_.emplace_back(title);
  last_rows_.push_back(-1);
  return columns_.size() - 1;
}

void FieldTable::add_row(const FieldTable& other, int64_t row) {
  add_row();
  for (size_t at = other.row_starts_[row]; at < other.end_of_row(row); ++at) {
    add_cell(add_column(other.columns_[other.cells_[at].column]), other.text_of(at));
  }
}

bool FieldTable::add_cell(size_t column, std::string_view text) {
  if (last_rows_[column] == rows() - 1) return false;
  last_rows_[column] = rows() - 1;
  if (text.empty()) return true;
  text_ += text;
  cells_.push_back({column, text_.size()});
  return true;
}

size_t FieldTable::end_of_row(int64_t row) const {
  return row + 1 < rows() ? row_starts_[row + 1] : cells_.size();
}

std::string_view FieldTable::text_of(size_t cell) const {
  const uint64_t start = cell == 0 ? 0 : cells_[cell - 1].end;
  return std::string_view(text_).substr(start, cells_[cell].end - start);
}

std::string_view FieldTable::cell(int64_t row, size_t column) const {
  for (size_t at = row_starts_[row]; at < end_of_row(row); ++at) {
    if (cells_[at].column == column) return text_of(at);
  }
  return {};
}

std::vector<std::string> FieldTable::texts(int64_t row,
                                           const std::vector<std::string>& titles) const {
  if (titles.empty()) return {};
  std::vector<std::string_view> by_column(columns_.size());
  for (size_t at = row_starts_[row]; at < end_of_row(row); ++at) {
    by_column[cells_[at].column] = text_of(at);
  }
  std::vector<std::string> found;
  for (const std::string& title : titles) found.emplace_back(by_column[*find_column(title)]);
  return found;
}

}  // namespace lockstep
