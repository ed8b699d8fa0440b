#include "recipe/metric_spec.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "pipeline/metrics/metric.h"
#include "recipe/recipe.h"

namespace lockstep {
namespace {

// Follows each key of a validation back to the data tables that it is made from.
class KeySources {
 public:
  KeySources(const Recipe& recipe, const MetricSpec& spec) : tables_(recipe.data) {
    for (const PhaseSpec& phase : recipe.phases) {
      if (phase.condition.in_eval()) follow(phase.injectors);
    }
    follow(spec.injectors);
  }

  std::string leader_of(const std::string& table) const {
    const std::string& partner = tables_.at(table).paired_with;
    return partner.empty() ? table : partner;
  }

  std::set<std::string> of(const std::string& key) const {
    if (const auto made = made_.find(key); made != made_.end()) return made->second;
    // Of the tables "image" and "image_large", the later one gives "image_large_label".
    for (auto table = tables_.rbegin(); table != tables_.rend(); ++table) {
      if (key == table->first || key.starts_with(table->first + '_'))
        return {leader_of(table->first)};
    }
    return {};
  }

 private:
  void follow(const std::vector<InjectorSpec>& specs) {
    for (const InjectorSpec& spec : specs) {
      if (!spec.condition.in_eval()) continue;
      std::set<std::string> read;
      for (int64_t step = 0; step < spec.injector->period(); ++step) {
        for (const std::string& key : spec.injector->inputs(step)) read.merge(of(key));
      }
      for (const std::string& key : spec.injector->outputs()) made_[key] = read;
    }
  }

  const DataTables& tables_;
  std::map<std::string, std::set<std::string>> made_;
};

}  // namespace

void MetricSpec::declare(Options& options) {
  options.add("injectors", injectors, "Run after the phases, for this metric only.");
  options.add("table", table,
              "The data table whose items count. By default the one that its keys come from.");
  options.add("after", condition.after, "Is measured from this step on, counted from 0.")
      .at_least(0);
}

void MetricSpec::read(Node& node, const Place& place) {
  where = fmt::format("{}: {}", node.origin.place, place.path);
  metric = Metric::registry().read(node, place, [&](Options& options) { declare(options); });
}

std::vector<std::string> validated_tables(const Recipe& recipe) {
  std::vector<std::string> keys;
  for (const auto& [key, options] : recipe.data) {
    if (options.paired_with.empty() && (options.validation.is_set() || options.validates_all))
      keys.push_back(key);
  }
  return keys;
}

std::string table_of_metric(const Recipe& recipe, const MetricSpec& spec) {
  const KeySources sources(recipe, spec);
  const std::set<std::string> of_target = sources.of(spec.metric->target());
  const std::set<std::string> of_prediction = sources.of(spec.metric->prediction());
  std::set<std::string> named = of_target;
  named.insert(of_prediction.begin(), of_prediction.end());
  if (!spec.table.empty()) named = {sources.leader_of(spec.table)};

  std::vector<std::string> tables = validated_tables(recipe);
  if (!named.empty()) std::erase_if(tables, [&](const auto& key) { return !named.contains(key); });
  if (tables.empty()) {
    fail_input("{}: its keys come from data.{}, which has no validation items", spec.where,
               fmt::join(named, " and data."));
  }
  // A prediction may depend on several tables, and be held against the target of just one.
  const bool has_own_target = of_target.size() == 1 && of_prediction.contains(*of_target.begin());
  if (has_own_target && std::ranges::count(tables, *of_target.begin()) > 0)
    return *of_target.begin();
  if (tables.size() == 1) return tables[0];
  fail_input("{}: it could count the items of data.{}, which are not paired; name one in 'table'",
             spec.where, fmt::join(tables, " or of data."));
}

}  // namespace lockstep
