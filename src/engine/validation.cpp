#include "engine/validation.h"

#include <c10/core/GradMode.h>

#include <algorithm>

#include "comm/partition.h"
#include "core/log.h"
#include "core/ordered_prefetcher.h"
#include "engine/batch_keys.h"
#include "engine/micro_batch_sums.h"
#include "engine/shared_fault.h"
#include "engine/worst_items.h"
#include "run/clock.h"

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

// "PHASE/loss/NAME" becomes "validation/loss/NAME", unless a metric or an earlier phase has a use
// for that.
std::map<std::string, double> name_for_validation(const Recipe& recipe, double total,
                                                  const std::map<std::string, Mean>& means) {
  std::map<std::string, double> metrics = {{"validation/loss", total}};
  std::set<std::string> taken = {"loss"};
  for (const auto& [name, spec] : recipe.metrics) taken.insert(name);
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

void tell_of_renamed(const Recipe& recipe, const std::map<std::string, double>& values) {
  for (const PhaseSpec& phase : recipe.phases) {
    for (const auto& [name, spec] : recipe.metrics) {
      if (!values.contains(fmt::format("validation/{}/{}", phase.name, name))) continue;
      log::info("validation/{0} is that of [metrics.{0}]; phase {1}'s own is validation/{1}/{0}",
                name, phase.name);
    }
  }
}

void add_result(Meter& meter, const PhaseSpec& phase, const PhaseResult& result) {
  for (const auto& metric : result.metrics) meter.add(metric.name, metric.term);
  for (const auto& [wrong, message] : result.refusals) meter.refuse_if(wrong, message);
  for (const auto& [loss, terms] : result.losses) {
    for (size_t i = 0; i < terms.size(); ++i) meter.add(term_name(phase, loss, i), terms[i]);
  }
}

// Adds up the losses and the reported values of a rank's micro-batches, `mine` of `count`. A loss
// over the whole batch takes as many in a row as a step has, on the rank that has their first.
class LossMeter {
 public:
  LossMeter(const Recipe& recipe, const Runner& runner, StepInfo when, Range mine, int64_t count)
      : recipe_(recipe), runner_(runner), when_(when), mine_(mine), count_(count) {}

  void add(const PhaseSpec& phase, int64_t index, const PhaseResult& result, const State& state,
           int64_t samples) {
    add_result(meter_, phase, result);
    if (!BatchKeys::are_needed(phase, when_)) return;
    const int64_t first = first_of_batch(index);
    BatchKeys& keys = keys_of(phase, first);
    keys.put(keys.micro_batches(), state, samples);
    const bool is_last = index + 1 == count_ || first_of_batch(index + 1) != first;
    if (is_last && first >= mine_.begin) finish_batch(phase, first, nullptr);
  }

  // Collective. It first finishes the batches that lie on several ranks.
  void gather_into(Communicator& comm, std::map<std::string, Mean>& means) {
    meter_.gather_into(comm, means);
    std::set<int64_t> split;
    for (int rank = 1; rank < comm.size(); ++rank) {
      const int64_t begin = partition(count_, rank, comm.size()).begin;
      if (begin < count_ && first_of_batch(begin) != begin) split.insert(first_of_batch(begin));
    }
    for (const int64_t first : split) {
      for (const PhaseSpec& phase : recipe_.phases) {
        if (BatchKeys::are_needed(phase, when_)) finish_batch(phase, first, &comm);
      }
    }
    batch_meter_.gather_into(comm, means);
  }

 private:
  int64_t first_of_batch(int64_t index) const {
    return index - (index % recipe_.run.micro_batches());
  }

  BatchKeys& keys_of(const PhaseSpec& phase, int64_t first) {
    return keys_.try_emplace({&phase, first}, phase, when_).first->second;
  }

  void finish_batch(const PhaseSpec& phase, int64_t first, Communicator* comm) {
    BatchKeys& keys = keys_of(phase, first);
    keys.join(comm);
    const Pass pass{when_, Key(recipe_.run.seed).fold("validation batch").fold(first),
                    keys.samples()};
    if (first >= mine_.begin && first < mine_.end)
      add_result(batch_meter_, phase, runner_.run_batch_losses(phase, keys.state(), pass));
    keys_.erase({&phase, first});
  }

  const Recipe& recipe_;
  const Runner& runner_;
  StepInfo when_;
  Range mine_;
  int64_t count_;
  Meter meter_;
  Meter batch_meter_;  // It is apart, so that a sum's order never depends on the ranks.
  std::map<std::pair<const PhaseSpec*, int64_t>, BatchKeys> keys_;
};

// Runs the phases on one micro-batch. Its losses count only if there is a `meter`.
State run_phases(const Recipe& recipe, const Runner& runner, const MicroBatch& batch, int64_t index,
                 const Pass& pass, LossMeter* meter) {
  State state = runner.state_of(batch);
  for (const PhaseSpec& phase : recipe.phases) {
    if (!phase.condition.holds_at(pass.when)) continue;
    const PhaseResult result = runner.run_losses(phase, state, pass);
    if (meter != nullptr) meter->add(phase, index, result, state, pass.samples);
  }
  return state;
}

void count_items(const Recipe& recipe, const MicroBatch& batch,
                 std::map<std::string, int64_t>& items) {
  for (const std::string& table : validated_tables(recipe)) {
    if (!batch.origins.contains(table)) continue;
    items[table] += std::ranges::count_if(batch.origins.at(table), [](const SampleOrigin& origin) {
      return origin.part == 0 && !origin.is_repeat;
    });
  }
}

// Collective. Rank 0 computes the recipe's metrics, and every rank gets its bits.
std::map<std::string, double> compute_metrics(const std::vector<MeasuredSet>& sets,
                                              Communicator& comm) {
  std::map<std::string, double> values;
  const RankFault fault = capture_fault(comm, [&] {
    for (const MeasuredSet& set : sets) {
      if (set.is_implied) continue;
      values[set.key] =
          with_error_place(set.where, [&] { return value_of(*set.metric, set.results); });
    }
  });
  throw_if_any_failed(comm, fault);
  return comm.broadcast(values);
}

}  // namespace

Pass validation_pass(const Recipe& recipe, int64_t steps_done, int64_t index, int64_t samples) {
  return {.when = {std::max<int64_t>(steps_done - 1, 0), false},
          .key = Key(recipe.run.seed).fold("validation").fold(index),
          .samples = samples,
          .full_samples = recipe.run.micro_batch};
}

Validation validate_items(const Recipe& recipe, const Dataset& data, const Runner& runner,
                          Communicator& comm, int64_t steps_done) {
  const int64_t size = recipe.run.micro_batch;
  const int64_t count = data.validation_micro_batches(size);
  if (count == 0) return {};
  const c10::NoGradGuard no_grad;
  const StepInfo when = validation_pass(recipe, steps_done, 0, 0).when;
  const Range mine = partition(count, comm.rank(), comm.size());
  OrderedPrefetcher<MicroBatch> batches(
      {.count = mine.size()}, [&](int64_t i) { return data.validation(mine.begin + i, size); });
  LossMeter meter(recipe, runner, when, mine, count);
  MetricGatherer gatherer(recipe, data, runner, when);
  std::map<std::string, int64_t> items;
  const auto run = [&](int64_t index, const MicroBatch& batch) {
    const bool is_mine = index < mine.end;
    Pass pass = validation_pass(recipe, steps_done, index, batch.samples);
    pass.items = batch.items;
    pass.is_part_of_batch = true;
    const State state = run_phases(recipe, runner, batch, index, pass, is_mine ? &meter : nullptr);
    gatherer.add(state, batch, pass, /*begins_items=*/is_mine);
    if (is_mine) count_items(recipe, batch, items);
  };
  const RankFault fault = capture_fault(comm, [&] {
    constexpr double kQuietSeconds = 15;
    Stopwatch since_shown;
    for (int64_t index = mine.begin; index < mine.end; ++index) {
      run(index, batches.next());
      if (since_shown.seconds() < kQuietSeconds) continue;
      since_shown = {};
      log::progress(fmt::format("validating: {}%", 100 * (index + 1 - mine.begin) / mine.size()));
    }
    // An item belongs to the rank that has its first crop, which follows it into the next one's.
    for (int64_t index = mine.end; index < count && gatherer.may_go_on(); ++index) {
      const MicroBatch batch = data.validation(index, size);
      if (!gatherer.goes_on_in(batch)) break;
      run(index, batch);
    }
    gatherer.finish();
  });
  throw_if_any_failed(comm, fault);
  std::map<std::string, Mean> means;
  meter.gather_into(comm, means);
  const double total = add_up_losses(recipe, when.step, means);
  Validation result{name_for_validation(recipe, total, means), gatherer.gather(comm)};
  if (!recipe.metrics.empty()) result.values.merge(compute_metrics(result.sets, comm));
  for (const auto& theirs : comm.all_gather(items)) {
    for (const auto& [table, number] : theirs) result.items[table] += number;
  }
  return result;
}

std::map<std::string, double> validate(const Recipe& recipe, const Dataset& data,
                                       const Runner& runner, Communicator& comm, int64_t steps_done,
                                       std::string* worst_items) {
  Validation result = validate_items(recipe, data, runner, comm, steps_done);
  if (steps_done <= recipe.run.first_step + recipe.validation.every)
    tell_of_renamed(recipe, result.values);
  if (worst_items != nullptr) *worst_items = describe_worst_items(result.sets, steps_done);
  return std::move(result.values);
}

}  // namespace lockstep
