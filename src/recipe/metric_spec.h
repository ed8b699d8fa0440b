#pragma once

#include <memory>
#include <string>
#include <vector>

#include "recipe/phase.h"

namespace lockstep {

class Metric;
struct Recipe;

/// One [metrics.NAME] table.
struct MetricSpec {
  std::string where;  ///< "file:line: dotted.path", to start a message.
  std::shared_ptr<Metric> metric;
  std::vector<InjectorSpec> injectors;
  std::string table;
  StepCondition condition;

  void declare(Options& options);
  static std::string type_name() { return "metric"; }
  void read(Node& node, const Place& place);
};

/// Lists the tables that have validation items and are paired with no other.
std::vector<std::string> validated_tables(const Recipe& recipe);

/// Returns the one of those whose items the metric counts, once each: the table that its keys are
/// made from. Throws an `InputError` if there could be several, or none.
std::string table_of_metric(const Recipe& recipe, const MetricSpec& spec);

}  // namespace lockstep
