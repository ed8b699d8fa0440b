#include "engine/validation.h"

#include <c10/core/GradMode.h>

#include <algorithm>

#include "comm/partition.h"
#include "core/ordered_prefetcher.h"
#include "engine/micro_batch_sums.h"
#include "engine/shared_fault.h"

namespace lockstep {
namespace {

// No phase has such a name, so a term is never taken for a metric.
std::string term_name(const PhaseSpec& phase, size_t loss, size_t term) {
  return fmt::format("#{}/{}/{}", phase.name, loss, term);
}

// Adds each loss to `means` as the sum of its terms' means, and returns their weighted total.
double add_up_losses(const Recipe& recipe, int64_t step, std::map<std::string, Mean>& means) {
  double total = 0;
  for (const PhaseSpec& phase : recipe.phases) {
    for (size_t loss = 0; loss < phase.losses.size(); ++loss) {
      if (!means.contains(term_name(phase, loss, 0))) continue;
      double value = 0;
      for (size_t term = 0; means.contains(term_name(phase, loss, term)); ++term)
        value += means.at(term_name(phase, loss, term)).value();
      const LossSpec& spec = phase.losses[loss];
      means[phase.name + "/loss/" + spec.name] = {value, 1};
      if (const double weight = spec.weight.at(step); weight != 0) total += weight * value;
    }
  }
  return total;
}

// "PHASE/loss/NAME" becomes "validation/loss/NAME", unless an earlier phase has a use for that.
std::map<std::string, double> name_for_validation(const Recipe& recipe, double total,
                                                  const std::map<std::string, Mean>& means) {
  std::map<std::string, double> metrics = {{"validation/loss", total}};
  std::set<std::string> taken = {"loss"};
  for (const PhaseSpec& phase : recipe.phases) {
    for (const auto& [name, mean] : means) {
      if (!name.starts_with(phase.name + '/')) continue;
      const std::string bare = name.substr(phase.name.size() + 1);
      metrics["validation/" + (taken.insert(bare).second ? bare : name)] = mean.value();
    }
    for (const LossSpec& spec : phase.losses) taken.insert("loss/" + spec.name);
  }
  return metrics;
}

}  // namespace

Pass validation_pass(const Recipe& recipe, int64_t steps_done, int64_t index, int64_t samples) {
  return {.when = {std::max<int64_t>(steps_done - 1, 0), false},
          .key = Key(recipe.run.seed).fold("validation").fold(index),
          .samples = samples,
          .full_samples = recipe.run.micro_batch};
}

std::map<std::string, double> validate(const Recipe& recipe, const Dataset& data,
                                       const Runner& runner, Communicator& comm,
                                       int64_t steps_done) {
  const int64_t count = data.validation_micro_batches(recipe.run.micro_batch);
  if (count == 0) return {};
  const c10::NoGradGuard no_grad;
  const Range mine = partition(count, comm.rank(), comm.size());
  OrderedPrefetcher<MicroBatch> batches({.count = mine.size()}, [&](int64_t i) {
    return data.validation(mine.begin + i, recipe.run.micro_batch);
  });
  Meter meter;
  const RankFault fault = capture_fault(comm, [&] {
    for (int64_t index = mine.begin; index < mine.end; ++index) {
      const MicroBatch batch = batches.next();
      Pass pass = validation_pass(recipe, steps_done, index, batch.samples);
      pass.items = batch.items;
      State state = runner.state_of(batch);
      for (const PhaseSpec& phase : recipe.phases) {
        if (!phase.condition.holds_at(pass.when)) continue;
        const PhaseResult result = runner.run_losses(phase, state, pass);
        for (const auto& [name, term] : result.metrics) meter.add(name, term);
        for (const auto& [wrong, message] : result.refusals) meter.refuse_if(wrong, message);
        for (const auto& [loss, terms] : result.losses) {
          for (size_t i = 0; i < terms.size(); ++i) meter.add(term_name(phase, loss, i), terms[i]);
        }
      }
    }
  });
  throw_if_any_failed(comm, fault);
  std::map<std::string, Mean> means;
  meter.gather_into(comm, means);
  const int64_t step = validation_pass(recipe, steps_done, 0, 0).when.step;
  const double total = add_up_losses(recipe, step, means);
  return name_for_validation(recipe, total, means);
}

}  // namespace lockstep
