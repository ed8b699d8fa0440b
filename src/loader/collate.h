#pragma once

#include <c10/util/SmallVector.h>

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "loader/micro_batch.h"
#include "loader/sample_reader.h"

namespace lockstep {

class Augmenter;

/// One table of a group, whose first is the one that the others are paired with.
struct SampledTable {
  std::string key;
  const DataOptions* options;  ///< The options must outlive the table.
  SampleReader reader;
  std::optional<SizeRatio> shared;  ///< Its ratio, if it shares the first table's crop.
  CropRule rule;
  std::optional<PixelSize> size;  ///< Every sample's size; unset for sequences that are padded.
  bool repeat = false;
  bool takes_any_size = false;  ///< Whether an item smaller than the crop is enlarged to it.
  /// It is set in training for a table that has augmentations, or follows their geometry.
  std::shared_ptr<const Augmenter> augmenter;
};

/// Adds a table to its group. `items` have every type and shape that its reader must check. A table
/// for validation is given its counterpart in `training`. Throws `InputError`.
void add_sampled_table(std::vector<SampledTable>& tables, const std::string& key,
                       const DataOptions& options, const std::shared_ptr<const Store>& store,
                       std::span<const int64_t> items, const SampledTable* training);

/// Writes an extent as "480x640" or "16000 long".
std::string format_extent(PixelSize size, CropAxes axes);

/// The part of table `column`'s item that its partners have too. `extents` has one for each table.
PixelSize usable_extent(std::span<const SampledTable> tables, size_t column,
                        std::span<const PixelSize> extents);

/// One sample: its item in each table of the group.
struct Row {
  c10::SmallVector<int64_t, 4> items;
  int64_t position = 0;  ///< The position of the run whose randomness it has, in training.
  int64_t part = 0;      ///< Which consecutive crop of a sequence validation takes.
};

/// The length of the leader's sample as `collate_random` will give it.
int64_t drawn_length(std::span<const SampledTable> tables, const Row& row, int64_t seed);

// These add each table's KEY, KEY_length, rate and padding to `batch`. They are thread-safe.

/// Crops and augments `rows`.
void collate_random(std::span<const SampledTable> tables, std::span<const Row> rows, int64_t seed,
                    MicroBatch& batch, bool pin);
/// Crops `rows` as validation does.
void collate_fixed(std::span<const SampledTable> tables, std::span<const Row> rows,
                   MicroBatch& batch);

}  // namespace lockstep
