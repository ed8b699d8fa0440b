#include "train/engine/validation.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <future>

#include "comm/deal.h"
#include "train/engine/sums.h"

namespace lockstep {
namespace {

// "PHASE/loss/NAME" becomes "validation/loss/NAME", unless an earlier phase has a use for that.
std::map<std::string, double> name_for_validation(const Recipe& recipe,
                                                  const std::map<std::string, Mean>& means) {
  std::map<std::string, double> metrics = {{"validation/loss", means.at("loss").value()}};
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
  return {{std::max<int64_t>(steps_done - 1, 0), false},
          Key(recipe.run.seed).fold("validation").fold(index),
          samples};
}

std::map<std::string, double> validate(const Recipe& recipe, const DataSet& data,
                                       const Runner& runner, Communicator& ranks,
                                       int64_t steps_done) {
  const int64_t count = data.validation_micro_batches(recipe.run.micro_batch);
  if (count == 0) return {};
  const c10::NoGradGuard no_grad;
  const Range mine = deal(count, ranks.rank(), ranks.size());
  const auto fetch = [&](int64_t index) {
    const auto when = index < mine.end ? std::launch::async : std::launch::deferred;
    return std::async(when, [&, index] { return data.validation(index, recipe.run.micro_batch); });
  };
  Meter meter;
  auto next = fetch(mine.begin);
  for (int64_t index = mine.begin; index < mine.end; ++index) {
    const MicroBatch batch = next.get();
    next = fetch(index + 1);
    const auto samples = static_cast<double>(batch.samples);
    Pass pass = validation_pass(recipe, steps_done, index, batch.samples);
    pass.on_metric = [&](const auto& name, const auto& value) {
      meter.add(name, value, samples, samples);
    };
    State state = runner.state_of(batch);
    for (const PhaseSpec& phase : recipe.phases) {
      if (phase.gate.open_at(pass.moment))
        meter.add("loss", runner.run_phase(phase, state, pass), samples, 0);
    }
    meter.add("loss", {}, 0, samples);
  }
  std::map<std::string, Mean> means;
  meter.gather_into(ranks, means);
  return name_for_validation(recipe, means);
}

}  // namespace lockstep
