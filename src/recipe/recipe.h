#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "loader/data_options.h"
#include "recipe/log_options.h"
#include "recipe/metric_spec.h"
#include "recipe/network.h"
#include "recipe/phase.h"
#include "recipe/run_options.h"
#include "recipe/task.h"

namespace lockstep {

/// A whole recipe, typed and checked as far as that needs no other file.
struct Recipe {
  RunOptions run;
  DataTables data;
  std::map<std::string, NetworkSpec> networks;
  std::vector<PhaseSpec> phases;
  std::map<std::string, TaskSpec> tasks;
  std::map<std::string, SampleSpec> samples;
  std::map<std::string, MetricSpec> metrics;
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
  /// Returns "min" or "max", whichever is better for a key such as "validation/wer". Throws an
  /// `InputError` for a Python metric that does not say.
  std::string mode_of(const std::string& metric) const;
  /// Whether the values of such a key can be compared with those that `earlier` gave.
  bool measures_alike(const Recipe& earlier, const std::string& metric) const;
  /// Lists every injector of the phases, the metrics, the samples and the tasks, in that order.
  std::vector<const InjectorSpec*> all_injectors() const;
  /// Lists the keys that the phases and the metrics read at any step.
  std::set<std::string> keys_read() const;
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
