#include "engine/metric_gatherer.h"

#include <algorithm>

#include "engine/metric_transfer.h"

namespace lockstep {

MetricGatherer::MetricGatherer(const Recipe& recipe, const Dataset& data, const Runner& runner,
                               StepInfo when)
    : recipe_(recipe), data_(data), runner_(runner) {
  for (const auto& [name, spec] : recipe.metrics) {
    if (!spec.condition.holds_at(when)) continue;
    entries_.push_back({&spec,
                        {.key = "validation/" + name,
                         .where = spec.where,
                         .metric = spec.metric,
                         .table = table_of_metric(recipe, spec)}});
  }
  if (!recipe.metrics.empty()) return;
  for (const PhaseSpec& phase : recipe.phases) {
    for (const LossSpec& loss : phase.losses) {
      if (entries_.empty() && phase.condition.holds_at(when) && loss.condition.holds_at(when) &&
          loss.loss->class_labels())
        imply_accuracy(loss);
    }
  }
}

// A classifier gets its worst items, predictions and confusion matrix without asking.
void MetricGatherer::imply_accuracy(const LossSpec& loss) {
  const ClassLabels keys = *loss.loss->class_labels();
  Node table;
  table.set("type", Node(std::string("accuracy")));
  table.set("prediction", Node(keys.logits));
  table.set("target", Node(keys.labels));
  Problems problems;
  MetricSpec spec;
  spec.read(table, Place{problems, ""});
  spec.metric->follow_class_loss(keys.ignored);
  try {
    entries_.push_back({.set = {.key = "validation/accuracy",
                                .where = loss.where,
                                .metric = spec.metric,
                                .is_implied = true,
                                .table = table_of_metric(recipe_, spec)}});
  } catch (const InputError&) {
    return;  // Its labels come from several tables, or from training items.
  }
}

template <class Action>
void MetricGatherer::for_each_entry(const Action& action) {
  for (Entry& entry : entries_) {
    if (entry.is_unsuited) continue;
    try {
      action(entry);
    } catch (const InputError&) {
      if (!entry.set.is_implied) throw;
      entry.is_unsuited = true;  // The loss takes more than the metric, such as soft labels.
      entry.parts.clear();
    }
  }
}

void MetricGatherer::add(const State& state, const MicroBatch& batch, const Pass& pass,
                         bool begins_items) {
  for_each_entry([&](Entry& entry) { take(entry, state, batch, pass, begins_items); });
}

void MetricGatherer::take(Entry& entry, State state, const MicroBatch& batch, const Pass& pass,
                          bool begins_items) const {
  MeasuredSet& set = entry.set;
  const Metric& metric = *set.metric;
  if (entry.spec != nullptr) {
    PhaseResult reported;
    runner_.inject("metrics", entry.spec->injectors, state, pass, 0, SIZE_MAX, &reported);
    for (const auto& [wrong, message] : reported.refusals) {
      if (wrong.item<bool>()) throw InputError(message);
    }
  } else if (state.tensor(metric.prediction()).dim() != 2) {
    fail_input("counting pixels takes time, so it is left to a metric that is asked for");
  }
  if (set.origins.empty()) set.class_names = data_.class_names(state.data_key(metric.target()));
  std::vector<MetricSample> samples =
      with_error_place(set.where, [&] { return metric.samples(state, batch.samples); });
  const std::vector<SampleOrigin>& origins = batch.origins.at(set.table);
  for (size_t i = 0; i < samples.size(); ++i) {
    const SampleOrigin& origin = origins[i];
    if (origin.part == 0) measure_item(entry);
    if (origin.is_repeat || (origin.part == 0 ? !begins_items : entry.parts.empty())) continue;
    if (origin.part == 0) entry.origin = origin;
    entry.parts.push_back(std::move(samples[i]));
  }
}

void MetricGatherer::measure_item(Entry& entry) {
  if (entry.parts.empty()) return;
  MeasuredSet& set = entry.set;
  try {
    set.results.push_back(set.metric->measure({entry.parts, set.class_names}));
  } catch (const InputError& error) {
    fail_input("{}: for {}: {}", set.where, entry.origin.name, error.what());
  }
  set.origins.push_back(entry.origin);
  entry.parts.clear();
}

bool MetricGatherer::may_go_on() const {
  return std::ranges::any_of(entries_, [&](const Entry& entry) {
    return !entry.parts.empty() && !recipe_.data.at(entry.set.table).crop.empty();
  });
}

bool MetricGatherer::goes_on_in(const MicroBatch& batch) const {
  return std::ranges::any_of(entries_, [&](const Entry& entry) {
    const SampleOrigin& first = batch.origins.at(entry.set.table).front();
    return !entry.parts.empty() && first.part > 0 && !first.is_repeat;
  });
}

void MetricGatherer::finish() {
  for_each_entry(measure_item);
}

std::vector<MeasuredSet> MetricGatherer::gather(Communicator& comm) {
  std::vector<MeasuredSet> sets;
  for (Entry& entry : entries_) {
    if (entry.set.is_implied &&
        std::ranges::count(comm.all_gather(entry.is_unsuited ? 1 : 0), 1) > 0)
      continue;
    gather_items(comm, entry.set.origins, entry.set.results);
    if (comm.rank() == 0) sets.push_back(std::move(entry.set));
  }
  return sets;
}

void try_metrics(const Recipe& recipe, const Runner& runner, const State& state,
                 const MicroBatch& batch, const Pass& pass) {
  for (const auto& entry : recipe.metrics) {
    const MetricSpec& spec = entry.second;
    if (!spec.condition.holds_at(pass.when)) continue;
    State own = state;
    runner.inject("metrics", spec.injectors, own, pass);
    with_error_place(spec.where, [&] {
      const std::vector<MetricSample> samples = spec.metric->samples(own, batch.samples);
      if (!batch.origins.empty()) spec.metric->measure({std::span(samples).first(1)});
    });
  }
}

}  // namespace lockstep
