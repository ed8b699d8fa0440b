#include "engine/pending_metrics.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <span>

#include "optim/loss_scale.h"

namespace lockstep {
namespace {

std::string blame_gradients(const NamedTensors& parameters, const double* squares) {
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (!std::isfinite(squares[i]))
      return fmt::format("every loss is finite, but the gradient of {} is not", parameters[i].name);
  }
  return "the gradient's norm overflows";
}

// This does not depend on the samples, so that those of all micro-batches are counted or none.
bool can_be_padded(const DataTables& tables, const std::string& key, bool is_sequence) {
  const DataOptions& options = tables.at(key);
  if (options.has_python_transform()) return true;
  // A partner that shares a crop has the padding of its leader, which is counted once.
  if (!options.paired_with.empty() && options.share_crop &&
      !tables.at(options.paired_with).crop.empty()) {
    return false;
  }
  return options.crop.empty() ? is_sequence : options.short_items == "pad";
}

}  // namespace

void PendingMetrics::begin_step(int64_t step, const std::vector<MicroBatch>& batches) {
  steps_.push_back({step + 1});
  for (const MicroBatch& batch : batches) steps_.back().items.push_back(batch.items);
  totals_.assign(batches.size(), {});
}

void PendingMetrics::add_padding(const DataTables& tables, const MicroBatch& batch) {
  double values = 0;
  double padded = 0;
  for (const auto& [key, tensor] : batch.tensors) {
    if (!tables.contains(key) || !can_be_padded(tables, key, batch.time_dims.contains(key)))
      continue;
    values += static_cast<double>(tensor.numel());
    const auto axes = batch.true_lengths.find(key);
    if (axes == batch.true_lengths.end()) continue;
    Padding padding;
    for (const auto& [dim, lengths] : axes->second)
      padding.set(dim, at::tensor(lengths, at::kLong), tensor.size(dim));
    padded += static_cast<double>(tensor.numel()) - padding.count(tensor).known;
  }
  if (values > 0)
    meter_.add("padding", {at::scalar_tensor(padded / values, at::kDouble), {values}});
}

void PendingMetrics::add_result(size_t index, const PhaseResult& result) {
  for (const auto& [wrong, message] : result.refusals)
    meter_.refuse_if(wrong, fmt::format("step {}: {}", steps_.back().number, message));
  for (const auto& [name, term, is_of_batch] : result.metrics)
    losses_.push_back({name, index, meter_.add(name, term), is_of_batch});
  at::Tensor& sum = totals_[index];
  if (result.total.defined()) sum = sum.defined() ? sum + result.total : result.total;
}

void PendingMetrics::end_losses(Communicator& comm) {
  for (const at::Tensor& total : totals_) add_metric("loss", total);
  if (comm.size() > 1 && comm.device().is_cpu()) meter_.share(comm);
}

void PendingMetrics::end_step() {
  meter_.end_round();
  finished_steps_ = steps_.size();
  finished_entries_ = meter_.shared();
}

void PendingMetrics::add_update(const std::string& phase, const NamedTensors& parameters,
                                const GradientCheck& check, const at::Tensor& loss_scale) {
  steps_.back().updates.push_back(
      {phase, &parameters, std::exchange(losses_, {}), meter_.note(check.norm),
       meter_.note(check.squares),
       loss_scale.defined() ? std::optional(meter_.note(loss_scale.clone())) : std::nullopt});
}

std::vector<Skip> PendingMetrics::flush(Communicator& comm, Progress& progress) {
  const std::vector<double> values = meter_.gather_into(comm, progress.unlogged);
  std::vector<Skip> skips;
  is_explaining_ = true;
  for (const Step& step : steps_) {
    for (const Update& update : step.updates) {
      const double norm = values[update.norm];
      if (!std::isfinite(norm)) {
        Skip skip = blame_losses(comm, step, update, values);
        if (skip.cause.empty()) {
          if (is_only_overflow(update, values)) continue;
          skip.cause = blame_gradients(*update.parameters, &values[update.squares]);
        }
        skip.in_a_row = ++progress.skips_in_a_row[update.phase];
        skips.push_back(std::move(skip));
      }
      count_update(update, norm, progress);
    }
  }
  steps_.clear();
  finished_steps_ = finished_entries_ = 0;
  is_explaining_ = false;
  return skips;
}

bool PendingMetrics::flush_alone(Progress& progress) {
  if (is_explaining_) return false;
  const std::vector<double> values = meter_.add_shared_to(finished_entries_, progress.unlogged);
  for (const Step& step : std::span(steps_).first(finished_steps_)) {
    for (const Update& update : step.updates) {
      const double norm = values[update.norm];
      if (!std::isfinite(norm) && !is_only_overflow(update, values)) return false;
      if (std::isfinite(norm)) count_update(update, norm, progress);
    }
  }
  return true;
}

bool PendingMetrics::is_only_overflow(const Update& update, const std::vector<double>& values) {
  return update.loss_scale && values[*update.loss_scale] > LossScale::kLeast;
}

void PendingMetrics::count_update(const Update& update, double norm, Progress& progress) {
  if (std::isfinite(norm)) progress.skips_in_a_row.erase(update.phase);
  Mean& mean = progress.unlogged[update.phase + "/grad_norm"];
  mean.sum += norm;
  mean.count += 1;
}

// Collective. All items are suspect unless a micro-batch's own loss is to blame. Where every loss
// is finite, the cause is left empty.
Skip PendingMetrics::blame_losses(Communicator& comm, const Step& step, const Update& update,
                                  const std::vector<double>& values) const {
  std::string cause;
  std::string batch_cause;
  std::set<size_t> blamed;
  for (const Loss& loss : update.losses) {
    if (std::isfinite(values[loss.value])) continue;
    if (loss.spans_batch) {
      batch_cause = fmt::format("{} is {} over the whole batch", loss.name, values[loss.value]);
      continue;
    }
    blamed.insert(loss.index);
    if (!cause.empty()) continue;
    cause = fmt::format("{} is {} in micro-batch {}, on rank {}", loss.name, values[loss.value],
                        first_micro_batch_ + static_cast<int64_t>(loss.index), comm.rank());
  }
  std::vector<std::string> suspects;
  for (size_t index = 0; index < step.items.size(); ++index) {
    if (blamed.empty() || blamed.contains(index))
      std::ranges::copy(step.items[index], std::back_inserter(suspects));
  }

  const auto all = comm.all_gather(std::pair(cause, suspects));
  Skip skip{.step = step.number, .phase = update.phase};
  for (const auto& [theirs, items] : all) {
    if (skip.cause.empty()) skip.cause = theirs;
  }
  for (const auto& [theirs, items] : all) {
    if (skip.cause.empty() || !theirs.empty())
      std::ranges::copy(items, std::back_inserter(skip.items));
  }
  if (skip.cause.empty()) skip.cause = batch_cause;
  return skip;
}

}  // namespace lockstep
