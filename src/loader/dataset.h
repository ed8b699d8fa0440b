#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/tensor/value.h"
#include "loader/data_options.h"
#include "loader/table_record.h"

namespace lockstep {

struct MicroBatch {
  /// Contiguous CPU tensors, in the order of `Dataset::keys`. For each table:
  ///   KEY          audio float32 [B, 1, T]; images float32 [B, 3, H, W]; arrays [B, ...]
  ///   KEY_length   int64 [B], the length before padding; audio, and arrays that have an axis
  ///   KEY_label    int64 [B], where the store has labels
  NamedTensors tensors;
  std::map<std::string, int64_t> sample_rates;  ///< The rate of each audio key.
  std::vector<std::string> items;               ///< Each sample's "key: name", for messages.
  int64_t samples = 0;
  /// For each key that holds padding: by padded dimension, each sample's size before padding.
  std::map<std::string, std::map<int64_t, std::vector<int64_t>>> true_lengths;
  std::map<std::string, int64_t> time_dims;  ///< For each key, the dimension of its KEY_length.
};

class Transforms;

/// The data of a recipe. Every sample is a function of its position, so all methods may be called
/// from any thread, and give the same on any rank. Nothing here is collective.
class Dataset {
 public:
  /// Opens, splits, pairs and checks the stores; throws `InputError`. There may be no tables.
  explicit Dataset(const DataTables& tables);

  /// The names of a micro-batch's tensors.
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
  /// The sample rate of `key`, if it is an audio table.
  std::optional<int64_t> sample_rate(const std::string& key) const;
  /// For a KEY_label, the two least and the two greatest labels of the training items and of the
  /// validation items, each with the first item that has it. Empty for any other key, and for
  /// labels that a transform may change.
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
