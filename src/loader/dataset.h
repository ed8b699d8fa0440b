#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "loader/data_options.h"
#include "loader/micro_batch.h"
#include "loader/table_record.h"

namespace lockstep {

class Transforms;

/// The data of a recipe. Every sample is a function of its position, so all methods may be called
/// from any thread, and give the same on any rank. Nothing here is collective.
class Dataset {
 public:
  /// Opens, splits, pairs and checks the stores; throws `InputError`. There may be no tables.
  explicit Dataset(const DataTables& tables);

  /// The names of a micro-batch's tensors and texts.
  std::vector<std::string> keys() const;
  /// For each table, a hash of the store's contents and of which items train. A resume must not
  /// change it.
  std::map<std::string, std::string> identities() const;
  /// For each table, what a checkpoint keeps of its stores.
  const TableRecords& records() const;
  /// The length of an epoch: the training items of the largest table.
  int64_t training_items() const;
  /// Describes each table's samples and items in a line.
  std::string describe() const;
  /// How many validation items are left out as smaller than the crop.
  int64_t dropped_from_validation() const;
  /// The sample rate of `key`, if it is an audio table.
  std::optional<int64_t> sample_rate(const std::string& key) const;
  /// The names by number of a KEY_label, or of a field of classes. Empty for bare numbers and for
  /// any other key.
  std::vector<std::string> class_names(const std::string& key) const;
  /// For a KEY_label or a field of one class, the two least and the two greatest labels of the
  /// training items and of the validation items, each with the first item that has it. Empty for
  /// any other key, and for labels that a transform may change.
  std::map<int64_t, std::string> extreme_labels(const std::string& key) const;

  /// Starts the workers of the tables' transforms, if any has one: see `Transforms`. Call it before
  /// asking for samples.
  void start_transforms(int64_t workers, double timeout);
  /// Loads the stores that say cache = "memory". `DataLoader` calls it.
  void fill_caches() const;

  /// Collates the samples from `first_position`, which is step * batch + index * micro_batch. With
  /// `pin` they are in pinned memory, which needs CUDA.
  MicroBatch training(int64_t seed, int64_t first_position, int64_t samples,
                      bool pin = false) const;

  /// Validation's micro-batches hold each held-out sample once, audio in consecutive crops, and the
  /// last may be short. There are none if no table has `validation`.
  int64_t validation_micro_batches(int64_t micro_batch) const;
  MicroBatch validation(int64_t index, int64_t micro_batch) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
  std::shared_ptr<const Transforms> transforms_;
};

/// Reads a table's record from its stores' manifests, which give no hash of the held-out items.
TableRecord read_table_record(const DataOptions& options);

/// Makes noise in the shapes that the recipe alone implies; an `InputError` names an unknown one.
MicroBatch example_micro_batch(const DataTables& tables, int64_t samples);

/// Every key that the tables could give, whatever their stores hold.
std::vector<std::string> possible_keys(const DataTables& tables);

}  // namespace lockstep
