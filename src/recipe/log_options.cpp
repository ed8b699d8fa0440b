#include "recipe/log_options.h"

namespace lockstep {

void LogOptions::declare(Options& o) {
  o.add("every", every, "Steps between training lines in metrics.jsonl.").at_least(1);
}

}  // namespace lockstep
