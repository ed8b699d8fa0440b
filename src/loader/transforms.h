#pragma once

#include <cstdint>
#include <string>

#include "core/random.h"
#include "core/tensor/python.h"
#include "loader/dataset.h"

namespace lockstep {

/// What a micro-batch is for, which chooses a table's transform.
enum class SampleUse : uint8_t { kTraining, kValidation, kInference };

/// Runs the data tables' Python transforms in worker processes. Its other half is
/// python/lockstep/bridge/transforms.py.
class Transforms {
 public:
  /// Forks the workers, which end with the calling thread. One sample may take `timeout` seconds.
  Transforms(const DataTables& tables, int64_t workers, double timeout);

  /// Transforms every table that `batch` holds. A sample's draws follow from `key`, its table and
  /// its position. It is thread-safe.
  void apply(MicroBatch& batch, SampleUse use, Key key, int64_t first_position,
             bool pin = false) const;

 private:
  DataTables tables_;
  python::Object workers_;
};

/// Whether any of the tables names a transform.
bool has_python_transforms(const DataTables& tables);

}  // namespace lockstep
