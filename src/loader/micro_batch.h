#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "core/tensor/value.h"

namespace lockstep {

/// Where one sample of a table came from.
struct SampleOrigin {
  std::string name;  ///< The item's name.
  int64_t item = 0;  ///< Its number among the table's stores.
  int64_t part = 0;  ///< Which of the item's consecutive crops this is, in validation.
  /// Validation has had this sample already, and goes round again to fill another table's batch.
  bool is_repeat = false;
};

struct MicroBatch {
  /// Contiguous CPU tensors. For each table:
  ///   KEY          audio float32 [B, C, T]; images float32 [B, 3, H, W]; masks int64 [B, H, W];
  ///                arrays [B, ...]
  ///   KEY_length   int64 [B], the length before padding; audio, and arrays that have an axis
  ///   KEY_label    int64 [B], where the store has labels
  ///   KEY_COLUMN   a field: "class" int64 [B]; "classes" float32 [B, C]; "number" float32 [B]
  NamedTensors tensors;
  std::map<std::string, std::vector<std::string>> texts;  ///< B strings for each "text" field.
  std::map<std::string, int64_t> sample_rates;            ///< The rate of each audio key.
  std::vector<std::string> items;  ///< Each sample's "key: name", for messages.
  std::map<std::string, std::vector<SampleOrigin>> origins;  ///< B for each table that has a store.
  /// The damaged blocks that made other items take the place of samples.
  std::vector<std::string> bad_blocks;
  int64_t samples = 0;
  /// For each key that holds padding: by padded dimension, each sample's size before padding.
  std::map<std::string, std::map<int64_t, std::vector<int64_t>>> true_lengths;
  std::map<std::string, int64_t> time_dims;  ///< For each key, the dimension of its KEY_length.
};

}  // namespace lockstep
