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

  static constexpr const char* kNoTable = "none";
  void declare(Options& options);
};

/// One [infer.NAME] table.
struct TaskSpec {
  std::string where;
  bool is_default = false;
  std::map<std::string, InputSpec> inputs;
  std::vector<InjectorSpec> injectors;
  std::map<std::string, OutputSpec> outputs;

  void declare(Options& options);
  static std::string type_name() { return "table"; }
  void read(Node& node, const Place& place);
};

}  // namespace lockstep
