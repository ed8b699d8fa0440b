#pragma once

#include <string>
#include <vector>

#include "loader/data_options.h"

namespace lockstep {

struct SpeedTrial {
  int64_t batch = 32;
  int64_t threads = 1;
  double seconds = 3;
};

struct LoaderSpeed {
  std::string data;  ///< The text of `Dataset::describe`.
  int64_t samples = 0;
  double seconds = 0;
  double cpu_seconds = 0;   ///< The whole process's CPU time.
  int64_t peak_memory = 0;  ///< The process's most resident bytes.
};

/// The options of a table on `store`, from settings such as "crop=256". Throws `InputError`.
DataOptions table_from_settings(const fs::path& store, const std::vector<std::string>& settings);

/// Draws batches from the loader that training uses, as fast as it gives them, after a warm-up.
LoaderSpeed measure_speed(const DataTables& tables, const SpeedTrial& trial);

}  // namespace lockstep
