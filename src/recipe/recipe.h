#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "loader/data_options.h"
#include "recipe/network.h"
#include "recipe/phase.h"
#include "recipe/task.h"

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

struct LogOptions {
  int64_t every = 20;
  void declare(Options& options);
};

/// A whole recipe, typed and checked as far as that needs no other file.
struct Recipe {
  RunOptions run;
  DataTables data;
  std::map<std::string, NetworkSpec> networks;
  std::vector<PhaseSpec> phases;
  std::map<std::string, TaskSpec> tasks;
  std::map<std::string, SampleSpec> samples;
  CheckpointOptions checkpoint;
  ValidationOptions validation;
  LogOptions log;
  /// The recipe as it was read: paths absolute, defaults filled in, each value marked for resuming.
  Node tree;
  bool uses_python = false;

  void declare(Options& options);

  /// Whether some phase trains the network.
  bool trains(const std::string& network) const;
  /// How validation calls the network: whether some calls ask for its average, and some do not.
  struct ValidationCalls {
    bool averaged = false;
    bool plain = false;
  };
  ValidationCalls validation_calls(const std::string& network) const;
  /// Whether the run validates on held-out items.
  bool validates() const;
  /// Lists every injector of the phases, the samples and the tasks, in that order.
  std::vector<const InjectorSpec*> all_injectors() const;
  /// Returns the audio rate, if the data tables and injectors state exactly one.
  std::optional<int64_t> sample_rate() const;
};

/// Types and checks a tree, and reports every mistake in one `InputError`.
Recipe read_recipe(Node tree);
/// `recipe` is a file or a shipped recipe's name; `overrides` are as --set takes them.
Recipe load_recipe(const fs::path& recipe, const std::vector<std::string>& overrides = {});
/// Does the same for a recipe's text. Its paths are relative to the working folder.
Recipe load_recipe_text(const std::string& text, const std::vector<std::string>& overrides);

}  // namespace lockstep
