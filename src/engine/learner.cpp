#include "engine/learner.h"

#include <ATen/ATen.h>
#include <ATen/record_function.h>
#include <fmt/ranges.h>

#include <cmath>

#include "core/log.h"
#include "core/tensor/safetensors.h"
#include "engine/fault_origin.h"

namespace lockstep {

Learner::Learner(const RunOptions& run, const PhaseSpec& phase, const Networks& networks,
                 Communicator& ranks)
    : phase_(phase),
      ranks_(ranks),
      gradients_(phase, networks, ranks,
                 {.micro_batches = run.micro_batches(),
                  .bucket_bytes = static_cast<int64_t>(std::ceil(run.bucket_mb * 0x1p20)),
                  .exact = run.exact,
                  .compress = run.compress_gradients},
                 run.shard_optimizer && ranks.size() > 1),
      share_(share()),
      optimizer_(build_optimizer(phase, gradients_.parameters(), share_)) {
  if (run.half_type() == at::kHalf) loss_scale_.emplace(ranks.device());
}

OptimizerShare Learner::share() const {
  OptimizerShare share;
  for (const int owner : gradients_.owners()) share.holds.push_back(owner == ranks_.rank());
  if (share.holds.empty()) return share;
  share.sum = [&ranks = ranks_,
               reduction = Reduction{.plan = plan_sum(ranks_.size(), ranks_.size()),
                                     .ordered = false}](const at::Tensor& tensor) {
    ranks.all_reduce({tensor.view(-1)}, reduction)->wait();
  };
  return share;
}

void Learner::backward(const at::Tensor& loss) {
  RECORD_USER_SCOPE("backward");
  const FaultWatch watch(ranks_.device());
  try {
    gradients_.backward(loss_scale_ && loss.defined() ? loss * loss_scale_->value() : loss);
  } catch (const c10::Error& error) {
    throw_fault(
        watch.origin_of(error, backward_has_worked_),
        fmt::format("{}: in the backward pass: {}", phase_.where, error.what_without_backtrace()));
  }
  backward_has_worked_ = true;
}

at::Tensor Learner::update(double factor, const std::function<void()>& before_change,
                           Ledger& ledger) {
  const std::vector<at::Tensor> gradients = gradients_.finish();
  RECORD_USER_SCOPE("update");
  report_unused(gradients);
  const at::Tensor loss_scale = loss_scale_ ? loss_scale_->value() : at::Tensor();
  const UpdateGate gate =
      gate_update(gradients, phase_.clip_norm, ranks_.device(), loss_scale, share_.sum);
  ledger.add_update(phase_.name, gradients_.parameters(), gate, loss_scale);
  if (before_change) before_change();
  optimizer_->step(gradients, factor, gate);
  share_parameters(gradients);
  if (loss_scale_) loss_scale_->follow(gate.skip);
  unreported_factor_ = factor;
  return gate.skip;
}

void Learner::report_unused(const std::vector<at::Tensor>& gradients) {
  std::vector<std::string> unused;
  for (size_t i = 0; i < gradients.size(); ++i) {
    const std::string& name = gradients_.parameters()[i].name;
    if (!gradients[i].defined() && reported_unused_.insert(name).second) unused.push_back(name);
  }
  if (unused.empty()) return;
  log::info("Phase {} leaves alone {} parameters that have no gradient:\n  {}", phase_.name,
            unused.size(), fmt::join(summarize_names(unused), "\n  "));
}

void Learner::share_parameters(const std::vector<at::Tensor>& gradients) const {
  if (gradients_.owners().empty()) return;
  std::vector<at::Tensor> updated;
  std::vector<int> owners;
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (!gradients[i].defined()) continue;
    updated.push_back(gradients_.parameters()[i].tensor.detach());
    owners.push_back(gradients_.owners()[i]);
  }
  ranks_.share(updated, owners);
}

std::map<std::string, double> Learner::take_rates() {
  const std::optional<double> factor = std::exchange(unreported_factor_, std::nullopt);
  if (!factor) return {};
  std::map<std::string, double> rates = {{phase_.name + "/lr", optimizer_->rate() * *factor}};
  for (const auto& [name, value] : optimizer_->learned()) rates[phase_.name + '/' + name] = value;
  if (loss_scale_) rates[phase_.name + "/loss_scale"] = loss_scale_->value().item<double>();
  return rates;
}

NamedTensors Learner::state() const {
  NamedTensors all = optimizer_->state();
  if (!loss_scale_) return all;
  for (NamedTensor& part : loss_scale_->state()) all.push_back(std::move(part));
  return all;
}

NamedTensors Learner::collect_state() const {
  NamedTensors all = state();
  if (gradients_.owners().empty()) return all;
  const RuleState<std::string> arrays = phase_.optimizer->array_names();
  std::map<std::string, int> owner_of;
  for (size_t i = 0; i < gradients_.owners().size(); ++i) {
    for (const std::string& array : {arrays.first, arrays.second, arrays.extra})
      owner_of[gradients_.parameters()[i].name + '.' + array] = gradients_.owners()[i];
  }
  std::vector<at::Tensor> spread;
  std::vector<int> owners;
  for (auto& [name, tensor] : all) {
    const auto owner = owner_of.find(name);
    if (owner == owner_of.end() || owner->second == 0) continue;
    if (ranks_.rank() == 0) tensor = at::empty(tensor.sizes(), tensor.scalar_type());
    spread.push_back(tensor.is_meta() ? at::Tensor() : tensor);
    owners.push_back(owner->second);
  }
  ranks_.collect(spread, owners);
  return all;
}

void Learner::load(const SafetensorsFile& file) {
  for (const auto& [name, tensor] : state()) {
    if (!tensor.is_meta() && file.has(name)) file.read_into(name, tensor);
  }
  optimizer_->finish_loading();
}

}  // namespace lockstep
