#include "pipeline/loss.h"

namespace lockstep {

void ClassLabels::check(int64_t label, int64_t classes, const std::string& item) const {
  if (label == ignored || (label >= 0 && label < classes)) return;
  fail_input("'{}' holds the label {}{}, but '{}' scores only classes 0 to {}; {}", labels, label,
             item.empty() ? "" : fmt::format(" (for {})", item), logits, classes - 1,
             label < 0 ? fmt::format("if that means no label, set ignore_label = {}", label)
                       : "give the network more classes, or set 'ignore_label'");
}

std::vector<Count> Loss::counts(const State& state, const Context& context) const {
  return counts_of(compute(state, context));
}

std::vector<Count> counts_of(const Terms& terms) {
  std::vector<Count> counts;
  for (const Term& term : terms) counts.push_back(term.count);
  return counts;
}

}  // namespace lockstep
