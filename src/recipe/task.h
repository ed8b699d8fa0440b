#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "recipe/phase.h"

namespace lockstep {

/// How a key of the state becomes a file.
struct OutputSpec {
  std::string kind;
  std::string key;  ///< The key to write; empty for the table's own name.
  std::optional<int64_t> sample_rate;
  std::vector<double> range = {0, 1};
  std::string like;

  void declare(Options& options);
  void validate() const;
  std::string key_or(const std::string& name) const { return key.empty() ? name : key; }
};

/// One [samples.NAME] table.
struct SampleSpec : OutputSpec {
  std::string where;
  int64_t count = 4;
  int64_t columns = 0;
  std::vector<InjectorSpec> injectors;

  void declare(Options& options);  // NOLINT(bugprone-derived-method-shadowing-base-method)
  static std::string type_name() { return "table"; }
  void read(Node& node, const Place& place);
};

/// How a file becomes a key of the state.
struct InputSpec {
  std::string kind;
  std::optional<std::vector<int64_t>> shape;
  std::optional<int64_t> sample_rate;
  std::string like;  ///< A data table, `kNoTable`, or empty for the table of the input's name.
  std::optional<bool> whole;
  std::optional<int64_t> channels;

  static constexpr const char* kNoTable = "none";
  void declare(Options& options);
};

/// How a key of a task's state becomes a file.
struct ResultSpec : OutputSpec {
  std::optional<std::string> combine;

  void declare(Options& options);  // NOLINT(bugprone-derived-method-shadowing-base-method)
};

/// A length along an input: a count of its samples, pixels or frames, or a time such as "10s".
struct WindowLength {
  double value = 0;
  bool is_seconds = false;

  static std::string type_name() { return "integer or duration"; }
  void read(Node& node, const Place& place);
};

/// How a task cuts a long input into overlapping windows.
struct WindowSpec {
  WindowLength size;
  std::optional<WindowLength> overlap;
  int64_t align = 1;
  std::string input;          ///< The input that is cut; empty for the only one.
  std::vector<int64_t> axes;  ///< The axes of an array that are cut; empty for the usual ones.
  std::vector<std::string> join;

  void declare(Options& options);
  void validate() const;
};

/// One [infer.NAME] table.
struct TaskSpec {
  std::string where;
  bool is_default = false;
  std::map<std::string, InputSpec> inputs;
  std::vector<InjectorSpec> injectors;
  std::map<std::string, ResultSpec> outputs;
  std::optional<WindowSpec> window;

  void declare(Options& options);
  void validate() const;
  bool has_windows() const { return window && window->size.value > 0; }
  /// The key of the input that `window` cuts.
  const std::string& windowed_input() const {
    return window->input.empty() ? inputs.begin()->first : window->input;
  }
  static std::string type_name() { return "table"; }
  void read(Node& node, const Place& place);
};

}  // namespace lockstep
