#pragma once

#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "loader/dataset.h"
#include "loader/sample_reader.h"

namespace lockstep {

/// Samples and collates the training or the validation items of one table and of those paired with
/// it. It has a row for each item and a column for each table, and is thread-safe.
class Sampler {
 public:
  struct Column {
    std::string key;
    const DataOptions* options;  ///< The options must outlive the sampler.
    std::shared_ptr<const Store> store;
    std::vector<int64_t> items;
    bool labelled = false;
    std::vector<int64_t> label_map;  ///< The run's label for each of the store's, or empty.
  };

  /// The first column is the table that the others are paired with. Checks the items against the
  /// options, drops the short ones, and throws `InputError`. A sampler for validation is given
  /// `training`, whose shapes it must have.
  explicit Sampler(std::vector<Column> columns, const Sampler* training = nullptr);

  int64_t rows() const { return std::ssize(tables_.front().items); }
  int64_t dropped() const { return dropped_; }
  /// Adds the names of one column's tensors.
  void list_keys(size_t column, std::vector<std::string>& keys) const;
  /// Gives a text such as "float32 [1, 4096]", with "*" for a length that varies.
  std::string describe_samples(size_t column) const;
  /// The two least and the two greatest labels of a KEY_label, each with its first item.
  std::map<int64_t, std::string> extreme_labels(const std::string& key) const;

  /// Adds to `batch` the randomly cropped training samples from a position of the run.
  void sample_random(MicroBatch& batch, int64_t seed, int64_t first_position, bool pin) const;

  /// The number of fixed samples: one for a picture, and one for each consecutive crop of a
  /// sequence.
  int64_t fixed_samples() const;
  /// Adds to `batch` the fixed samples from `first`, going round again after the last.
  void sample_fixed(MicroBatch& batch, int64_t first) const;

 private:
  struct Table : Column {
    SampleReader reader;
    std::optional<SizeRatio> shared;  ///< Its ratio, if it shares the first table's crop.
    CropRule rule;
    std::optional<PixelSize> size;  ///< Every sample's size; unset for sequences that are padded.
    bool repeat = false;
  };
  /// Chooses the crop of a table that has its own, given the extent that it may use.
  using Cropper = std::function<Crop(const Table&, PixelSize)>;

  void add_table(Column column, const Table* training);
  void check_partner_sizes(const Table& table) const;
  PixelSize usable_extent(const Table& table, int64_t row) const;
  bool is_short(const Table& table, int64_t row) const;
  void drop_short_rows();
  void choose_size(Table& table, const Table* training) const;
  void pick_row(int64_t row, const Cropper& cropper, std::vector<std::vector<Pick>>& picks) const;
  void collate(MicroBatch& batch, const std::vector<std::vector<Pick>>& picks, bool pin) const;

  std::vector<Table> tables_;
  int64_t dropped_ = 0;
  mutable std::once_flag counted_;
  mutable std::vector<int64_t> fixed_ends_;  ///< For each row, the fixed samples up to its end.
};

}  // namespace lockstep
