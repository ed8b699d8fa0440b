#pragma once

#include <c10/core/ScalarType.h>

#include <optional>
#include <string>

#include "config/options.h"

/// The [run], [checkpoint] and [validation] tables of a recipe.
namespace lockstep {

struct RunOptions {
  int64_t seed = 1;
  int64_t steps = 1;
  int64_t first_step = 0;
  int64_t batch = 1;
  int64_t micro_batch = 1;
  bool exact = false;
  std::string precision = "fp32";
  bool cudnn_benchmark = false;
  std::string device = "auto";
  std::optional<int64_t> threads;
  std::optional<int64_t> loader_threads;
  std::optional<Duration> time_limit;
  Duration timeout{600};
  double bucket_mb = 25;
  bool compress_gradients = false;
  bool shard_optimizer = false;
  int64_t max_skips = 10;
  int64_t check_replicas_every = 1000;

  void declare(Options& options);
  void validate() const;
  int64_t micro_batches() const { return batch / micro_batch; }
  /// The seconds that a transform may spend on one sample. A rank whose worker hangs must report it
  /// before the others give up on that rank.
  double transform_timeout() const { return timeout.seconds / 2; }
  at::ScalarType scalar_type() const { return precision == "fp64" ? at::kDouble : at::kFloat; }
  /// Returns the type that networks compute in, if that is not the type of their weights.
  std::optional<at::ScalarType> half_type() const;
  /// Throws an `InputError` that says what to change if some rank would have no micro-batch.
  void check_ranks(int64_t ranks) const;
};

struct CheckpointOptions {
  struct Best {
    std::string metric = "validation/loss";
    std::optional<std::string> mode;
    void declare(Options& options);
  };
  int64_t every = 1000;
  int64_t keep = 3;
  int64_t keep_every = 0;
  std::optional<Best> best;

  void declare(Options& options);
};

struct ValidationOptions {
  int64_t every = 1000;
  void declare(Options& options);
};

}  // namespace lockstep
