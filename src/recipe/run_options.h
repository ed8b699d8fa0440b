#pragma once

#include <c10/core/ScalarType.h>

#include <optional>
#include <string>

#include "config/options.h"

/// The [run], [checkpoint] and [validation] tables of a recipe.
namespace lockstep {

struct EarlyStopOptions {
  std::string metric = "validation/loss";
  std::optional<std::string> mode;
  int64_t patience = 1;
  double min_delta = 0;

  void declare(Options& options);
};

/// The steps that it takes to see `epochs` times `epoch_items` samples, and at least one.
int64_t steps_of_epochs(double epochs, int64_t epoch_items, int64_t batch);

struct RunOptions {
  int64_t seed = 1;
  /// The run's length, however it was stated. With `epochs` it is right in the recipe of a run or a
  /// checkpoint, and in any other only after `settle_run_length`.
  int64_t steps = 1;
  std::optional<int64_t> stated_steps;
  std::optional<double> epochs;
  std::optional<int64_t> epoch_items;
  std::optional<EarlyStopOptions> early_stop;
  int64_t first_step = 0;
  int64_t batch = 1;
  int64_t micro_batch = 1;
  bool exact = false;
  std::string precision = "fp32";
  bool tuned = true;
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
  std::optional<int64_t> audit_every;
  int64_t max_bad_blocks = 100;

  void declare(Options& options);
  void validate() const;
  static std::string type_name() { return "table"; }
  void read(Node& node, const Place& place);
  std::optional<Node> show() const { return Node(); }

  /// Returns "run.steps" or "run.epochs", whichever states the length.
  const char* length_key() const { return epochs ? "run.epochs" : "run.steps"; }
  /// Returns that key's value for a message: "100", or "2.5 (100 steps)".
  std::string length_text() const;
  /// An audit costs up to about two and a half steps, so the default costs about 1% at most.
  int64_t audit_period() const { return audit_every.value_or(exact ? 200 : 0); }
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
  /// It is "auto", or a duration.
  struct Interval {
    std::optional<double> seconds;
    static std::string type_name() { return "duration or \"auto\""; }
    void read(Node& node, const Place& place);
    std::optional<Node> show() const { return Node(std::string("auto")); }
  };
  int64_t every = 1000;
  Interval interval;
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
