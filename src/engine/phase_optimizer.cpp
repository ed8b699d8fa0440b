#include "engine/phase_optimizer.h"

#include <ATen/ATen.h>
#include <ATen/record_function.h>
#include <fmt/ranges.h>

#include <cmath>
#include <ranges>

#include "core/log.h"
#include "core/tensor/safetensors.h"
#include "engine/fault_origin.h"

namespace lockstep {
namespace {

// Returns a few patterns that cover `names`, with `*` where only a number varies.
std::vector<std::string> summarize_names(const std::vector<std::string>& names) {
  std::map<std::vector<std::string>, std::vector<std::string>> by_form;
  for (const std::string& name : names) {
    std::vector<std::string> parts;
    for (const auto part : std::views::split(name, '.'))
      parts.emplace_back(part.begin(), part.end());
    std::vector<std::string> form = parts;
    for (std::string& part : form) {
      if (part.find_first_not_of("0123456789") == std::string::npos) part.clear();
    }
    std::vector<std::string>& pattern = by_form.try_emplace(form, parts).first->second;
    for (size_t i = 0; i < parts.size(); ++i) {
      if (pattern[i] != parts[i]) pattern[i] = std::string(1, '*');
    }
  }
  std::vector<std::string> patterns;
  for (const auto& [form, pattern] : by_form)
    patterns.push_back(fmt::format("{}", fmt::join(pattern, ".")));
  return patterns;
}

}  // namespace

PhaseOptimizer::PhaseOptimizer(const RunOptions& run, const PhaseSpec& phase,
                               const Networks& networks, Communicator& comm)
    : phase_(phase),
      comm_(comm),
      gradients_(phase, networks, comm,
                 {.micro_batches = run.micro_batches(),
                  .bucket_bytes = static_cast<int64_t>(std::ceil(run.bucket_mb * 0x1p20)),
                  .exact = run.exact,
                  .compress = run.compress_gradients},
                 run.shard_optimizer && comm.size() > 1),
      shard_(shard()),
      optimizer_(build_optimizer(phase, gradients_.parameters(), shard_)) {
  if (run.half_type() == at::kHalf) loss_scale_.emplace(comm.device());
}

OptimizerShard PhaseOptimizer::shard() const {
  OptimizerShard shard{.rank = comm_.rank(), .ranks = comm_.size()};
  shard.broadcast = [&comm = comm_](const auto& tensors, const auto& owners) {
    comm.broadcast_from_owners(tensors, owners);
  };
  for (const int owner : gradients_.owners()) shard.holds.push_back(owner == comm_.rank());
  if (shard.holds.empty()) return shard;
  shard.sum = [&comm = comm_, reduction = Reduction{.plan = plan_sum(comm_.size(), comm_.size()),
                                                    .ordered = false}](const at::Tensor& tensor) {
    comm.all_reduce({tensor.view(-1)}, reduction)->wait();
  };
  return shard;
}

at::Tensor PhaseOptimizer::scaled(const at::Tensor& loss) const {
  return loss_scale_ && loss.defined() ? loss * loss_scale_->value() : loss;
}

void PhaseOptimizer::backward(const at::Tensor& loss, const Reducer::Tap& tap) {
  RECORD_USER_SCOPE("backward");
  watch_backward_pass(phase_.where, comm_.device(), backward_has_worked_,
                      [&] { gradients_.backward(scaled(loss), tap); });
  backward_has_worked_ = true;
}

GradientCheck PhaseOptimizer::prepare(const std::vector<at::Tensor>& gradients) {
  report_unused(gradients);
  GradientCheck check =
      check_gradients(gradients, phase_.clip_norm, comm_.device(), loss_scale(), shard_.sum);
  optimizer_->prepare(gradients, check);
  return check;
}

void PhaseOptimizer::step(const std::vector<at::Tensor>& gradients, double factor,
                          const GradientCheck& check) {
  optimizer_->step(gradients, factor, check);
  broadcast_parameters(gradients);
  if (loss_scale_) loss_scale_->follow(check.skip);
  unreported_factor_ = factor;
}

void PhaseOptimizer::report_unused(const std::vector<at::Tensor>& gradients) {
  std::vector<std::string> unused;
  for (size_t i = 0; i < gradients.size(); ++i) {
    const std::string& name = gradients_.parameters()[i].name;
    if (!gradients[i].defined() && reported_unused_.insert(name).second) unused.push_back(name);
  }
  if (unused.empty()) return;
  log::info("Phase {} leaves alone {} parameters that have no gradient:\n  {}", phase_.name,
            unused.size(), fmt::join(summarize_names(unused), "\n  "));
}

void PhaseOptimizer::broadcast_parameters(const std::vector<at::Tensor>& gradients) const {
  if (gradients_.owners().empty()) return;
  std::vector<at::Tensor> updated;
  std::vector<int> owners;
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (!gradients[i].defined()) continue;
    updated.push_back(gradients_.parameters()[i].tensor.detach());
    owners.push_back(gradients_.owners()[i]);
  }
  comm_.broadcast_from_owners(updated, owners);
}

std::map<std::string, double> PhaseOptimizer::take_rates() {
  const std::optional<double> factor = std::exchange(unreported_factor_, std::nullopt);
  if (!factor) return {};
  std::map<std::string, double> rates = {{phase_.name + "/lr", optimizer_->rate() * *factor}};
  for (const auto& [name, value] : optimizer_->learned()) rates[phase_.name + '/' + name] = value;
  if (loss_scale_) rates[phase_.name + "/loss_scale"] = loss_scale_->value().item<double>();
  return rates;
}

NamedTensors PhaseOptimizer::state() const {
  NamedTensors all = optimizer_->state();
  if (!loss_scale_) return all;
  for (NamedTensor& part : loss_scale_->state()) all.push_back(std::move(part));
  return all;
}

NamedTensors PhaseOptimizer::gather_state() const {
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
    if (comm_.rank() == 0) tensor = at::empty(tensor.sizes(), tensor.scalar_type());
    spread.push_back(tensor.is_meta() ? at::Tensor() : tensor);
    owners.push_back(owner->second);
  }
  comm_.gather_to_root(spread, owners);
  return all;
}

void PhaseOptimizer::load(const SafetensorsFile& file, StateSource source) {
  optimizer_->load(file, source);
  for (const auto& [name, tensor] : loss_scale_ ? loss_scale_->state() : NamedTensors()) {
    if (file.has(name)) file.read_into(name, tensor);
  }
}

}  // namespace lockstep
