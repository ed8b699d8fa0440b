#include "pipeline/metrics/metric.h"

namespace lockstep {

// Each line names a function that adds the types of one file. See docs/extending.md.
static Registry<Metric> built_in_metrics() {
  Registry<Metric> all("metric");
  LOCKSTEP_REGISTER(all, add_confusion_metrics);
  LOCKSTEP_REGISTER(all, add_error_rate_metrics);
  LOCKSTEP_REGISTER(all, add_fidelity_metrics);
  LOCKSTEP_REGISTER(all, add_frechet_metric);
  LOCKSTEP_REGISTER(all, add_python_metric);
  LOCKSTEP_REGISTER(all, add_ranking_metrics);
  return all;
}

const Registry<Metric>& Metric::registry() {
  static const Registry<Metric> types = built_in_metrics();
  return types;
}

}  // namespace lockstep
