#pragma once

#include <optional>
#include <string>

#include "store/pack/pack.h"

namespace lockstep {

/// What the command line or Python asks for, before it has been checked.
struct PackArguments {
  PackOptions options;
  std::string shard_size;
  std::string max_item_size;
  std::string items;
  std::string columns;
  std::optional<double> max_megapixels;
  std::optional<int64_t> sample_rate;
  std::optional<int64_t> channels;
  std::optional<int64_t> short_side;
  std::optional<int64_t> quality;
  std::optional<int64_t> threads;
  std::optional<int64_t> task;
  std::optional<int64_t> tasks;
};

/// An argument that is out of range is an `InputError`. With `append`, the options that are not
/// given are the store's.
PackOptions checked_options(PackArguments given, int ranks_on_host);

/// The group that this process forms alone, or with the other tasks of its job array.
PackGroup group_of_tasks(const PackArguments& given);

}  // namespace lockstep
