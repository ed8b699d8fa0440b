#pragma once

#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "loader/dataset.h"
#include "loader/sample_reader.h"

namespace lockstep {

/// The training or the validation items of one table and of those paired with it: a row for each
/// item, with a column for each table. Any thread.
class SampleList {
 public:
  struct Column {
    std::string key;
    const DataOptions* options;  ///< Must outlive the list.
    std::shared_ptr<const Store> store;
    std::vector<int64_t> items;
    bool labelled = false;
    std::vector<int64_t> label_map;  ///< Empty if the store's own labels are given.
  };

  /// The first column is the table that the others are paired with. Checks the items against the
  /// options, drops the short ones, and throws `InputError`. A list for validation is given
  /// `training`, whose shapes it must have.
  explicit SampleList(std::vector<Column> columns, const SampleList* training = nullptr);

  int64_t rows() const { return std::ssize(tables_.front().items); }
  int64_t dropped() const { return dropped_; }
  /// Adds the names of one column's tensors.
  void list_keys(size_t column, std::vector<std::string>& keys) const;
  /// "float32 [1, 4096]", with "*" for a length that varies.
  std::string describe_samples(size_t column) const;
  /// As `DataSet::extreme_labels`.
  std::map<int64_t, std::string> extreme_labels(const std::string& key) const;

  /// Appends the tensors of the samples from a position of the run.
  void add_random(MicroBatch& batch, int64_t seed, int64_t first_position, bool pin) const;

  /// Each picture counts once, and each sequence once for each of its consecutive crops.
  int64_t fixed_samples() const;
  /// Appends those from `first`, going round again after the last.
  void add_fixed(MicroBatch& batch, int64_t first) const;

 private:
  struct Table : Column {
    SampleReader reader;
    std::optional<SizeRatio> shared;  ///< Set if it takes the first table's cuts, and not its own.
    CutRule rule;
    std::optional<PixelSize> size;  ///< Of every sample; unset for sequences that are padded.
    bool repeat = false;
  };
  /// Chooses the cut of a table that has its own, given the extent that it may use.
  using Cutter = std::function<Cut(const Table&, PixelSize)>;

  void add_table(Column column, const Table* training);
  void check_partner_sizes(const Table& table) const;
  PixelSize usable_extent(const Table& table, int64_t row) const;
  bool is_short(const Table& table, int64_t row) const;
  void drop_short_rows();
  void settle_size(Table& table, const Table* training) const;
  void pick_row(int64_t row, const Cutter& cutter, std::vector<std::vector<Pick>>& picks) const;
  void add_tensors(MicroBatch& batch, const std::vector<std::vector<Pick>>& picks, bool pin) const;

  std::vector<Table> tables_;
  int64_t dropped_ = 0;
  mutable std::once_flag counted_;
  mutable std::vector<int64_t> fixed_ends_;  ///< For each row, the fixed samples up to its end.
};

}  // namespace lockstep
