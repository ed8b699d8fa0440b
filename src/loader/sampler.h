#pragma once

#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "loader/collate.h"
#include "loader/draw_order.h"
#include "loader/table_items.h"

namespace lockstep {

/// Samples the training or the validation items of one table and of those paired with it. It is
/// thread-safe.
class Sampler {
 public:
  /// The first table is the one that the others are paired with, and `items` are its own. Checks
  /// them against the options, drops the short ones, and throws `InputError`. A sampler for
  /// validation is given `training`, whose shapes it must have.
  Sampler(std::vector<TableItems> tables, ItemSet items, const Sampler* training = nullptr);
  Sampler(const Sampler&) = delete;
  Sampler& operator=(const Sampler&) = delete;
  ~Sampler() = default;

  const std::vector<TableItems>& tables() const { return sources_; }
  int64_t rows() const { return items_.size(); }
  int64_t dropped() const { return dropped_; }
  /// Adds the keys that one table gives.
  void list_keys(size_t column, std::vector<std::string>& keys) const;
  /// Gives a text such as "float32 [1, 4096]", with "*" for a length that varies.
  std::string describe_samples(size_t column) const;

  /// Adds to `batch` the randomly cropped training samples from a position of the run. Where the
  /// options allow it, another item stands in for one that lies in a damaged block.
  void sample_random(MicroBatch& batch, int64_t seed, int64_t first_position, bool pin) const;

  /// The number of fixed samples: one for a picture, and one for each consecutive crop of a
  /// sequence.
  int64_t fixed_samples() const;
  /// Adds to `batch` the fixed samples from `first`, going round again after the last.
  void sample_fixed(MicroBatch& batch, int64_t first) const;

 private:
  Row row_of(int64_t item) const;
  Row row_at(int64_t seed, int64_t position) const;
  Row sound_row(Row row, int64_t seed, std::vector<std::string>& bad_blocks) const;
  void start_order();
  void add_beside(MicroBatch& batch, const std::vector<Row>& rows, bool pin) const;

  std::vector<TableItems> sources_;
  std::vector<SampledTable> tables_;
  ItemSet items_;
  int64_t dropped_ = 0;
  std::optional<DrawOrder> order_;
  std::optional<LengthBuckets> buckets_;
  mutable std::once_flag counted_;
  /// For each row of a cropped sequence, the fixed samples up to its end.
  mutable std::vector<int64_t> fixed_ends_;
};

}  // namespace lockstep
