#include "engine/pending_metrics.h"

#include <algorithm>
#include <cmath>
#include <set>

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

}  // namespace

void PendingMetrics::begin_step(int64_t step, const std::vector<MicroBatch>& batches) {
  steps_.push_back({step + 1});
  for (const MicroBatch& batch : batches) steps_.back().items.push_back(batch.items);
}

void PendingMetrics::add_loss(const std::string& name, const Term& term, size_t index) {
  losses_.push_back({name, index, meter_.add(name, term)});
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
  for (const Step& step : std::exchange(steps_, {})) {
    for (const Update& update : step.updates) {
      const double norm = values[update.norm];
      if (std::isfinite(norm)) {
        progress.skips_in_a_row.erase(update.phase);
      } else {
        Skip skip = blame_losses(comm, step, update, values);
        if (skip.cause.empty()) {
          if (update.loss_scale && values[*update.loss_scale] > LossScale::kLeast) continue;
          skip.cause = blame_gradients(*update.parameters, &values[update.squares]);
        }
        skip.in_a_row = ++progress.skips_in_a_row[update.phase];
        skips.push_back(std::move(skip));
      }
      Mean& mean = progress.unlogged[update.phase + "/grad_norm"];
      mean.sum += norm;
      mean.count += 1;
    }
  }
  return skips;
}

// Collective. Where every loss is finite, the cause is left empty and all items are suspect.
Skip PendingMetrics::blame_losses(Communicator& comm, const Step& step, const Update& update,
                                  const std::vector<double>& values) const {
  // Each rank sends its first bad loss, then the items that it suspects, each ended by a NUL.
  std::string cause;
  std::set<size_t> blamed;
  for (const Loss& loss : update.losses) {
    if (std::isfinite(values[loss.value])) continue;
    blamed.insert(loss.index);
    if (!cause.empty()) continue;
    cause = fmt::format("{} is {} in micro-batch {}, on rank {}", loss.name, values[loss.value],
                        first_micro_batch_ + static_cast<int64_t>(loss.index), comm.rank());
  }
  std::string message = cause + '\0';
  for (size_t index = 0; index < step.items.size(); ++index) {
    if (!blamed.empty() && !blamed.contains(index)) continue;
    for (const std::string& item : step.items[index]) message += item + '\0';
  }

  const std::vector<std::string> messages = comm.all_gather(message);
  const bool some_loss =
      std::ranges::any_of(messages, [](const auto& text) { return text[0] != '\0'; });
  Skip skip{.step = step.number, .phase = update.phase};
  for (const std::string& text : messages) {
    const size_t cause_end = text.find('\0');
    if (some_loss && cause_end == 0) continue;
    if (skip.cause.empty()) skip.cause = text.substr(0, cause_end);
    for (size_t at = cause_end + 1; at < text.size(); at += skip.items.back().size() + 1) {
      skip.items.emplace_back(text.c_str() + at);
    }
  }
  return skip;
}

}  // namespace lockstep
