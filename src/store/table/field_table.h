#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

inline constexpr size_t kMaxFields = 1000;

/// Rows of texts under named columns. A row keeps only the cells that it has, so memory follows
/// the size of the input even where every row has other keys.
class FieldTable {
 public:
  /// The titles, in the order in which they were first met.
  const std::vector<std::string>& columns() const { return columns_; }
  std::optional<size_t> find_column(std::string_view title) const;
  /// Adds the column if it is new. More than `kMaxFields` is an `InputError`.
  size_t add_column(std::string_view title);

  int64_t rows() const { return std::ssize(row_starts_); }
  void add_row() { row_starts_.push_back(cells_.size()); }
  /// Adds a row with the cells of another table's row, matching the columns by title.
  void add_row(const FieldTable& other, int64_t row);
  /// Gives the last row a cell. Returns false, and changes nothing, if it has one in that column.
  bool add_cell(size_t column, std::string_view text);

  /// A cell that the row lacks is empty. The text lives until a cell is added.
  std::string_view cell(int64_t row, size_t column) const;
  /// The row's texts under these titles, which must be among the columns.
  std::vector<std::string> texts(int64_t row, const std::vector<std::string>& titles) const;

  /// Hands the members to a function that writes or reads them, for sending between ranks.
  template <class Visit>
  void visit_members(Visit& visit) {
    visit(columns_, text_, cells_, row_starts_, last_rows_);
    for (size_t column = 0; column < columns_.size(); ++column) places_[columns_[column]] = column;
  }

 private:
  struct Cell {
    uint64_t column;
    uint64_t end;  ///< Its end in `text_`. It starts where the cell before it ends.
  };

  size_t end_of_row(int64_t row) const;
  std::string_view text_of(size_t cell) const;

  std::vector<std::string> columns_;
  std::map<std::string, size_t, std::less<>> places_;
  std::vector<int64_t> last_rows_;  ///< For each column, the last row that has a cell in it.
  std::string text_;
  std::vector<Cell> cells_;
  std::vector<size_t> row_starts_;
};

}  // namespace lockstep
