// This file builds, loads and exposes the engine's state. step.cpp advances it.
#include "engine/engine.h"

#include <ATen/record_function.h>
#include <fmt/ranges.h>

#include "core/checksum.h"
#include "core/tensor/safetensors.h"
#include "engine/labels.h"
#include "engine/turns.h"
#include "engine/weights.h"
#include "models/python/python_network.h"

namespace lockstep {
namespace {

// This many samples give a mean and a deviation to about a per cent, quickly on any store.
constexpr int64_t kStatisticsSamples = 2048;

std::string ema_counter_name(const std::string& network) {
  return "ema_updates." + network;
}

StatisticsSample statistics_sample(const RunOptions& run, const Dataset& data, Communicator& comm) {
  const int64_t samples = std::clamp<int64_t>(data.training_items(), 1, kStatisticsSamples);
  const Range mine =
      partition((samples + run.micro_batch - 1) / run.micro_batch, comm.rank(), comm.size());
  StatisticsSample sample;
  for (int64_t i = mine.begin; i < mine.end; ++i) sample.indices.push_back(i);
  sample.micro_batch = [&data, samples, size = run.micro_batch](int64_t i) {
    return data.training(0, i * size, std::min(size, samples - (i * size)));
  };
  sample.sum = [&comm](const auto& parts) { return sum_over_micro_batches(comm, parts); };
  return sample;
}

// Collective. Python code may draw from generators of its own, so all ranks take rank 0's weights.
Networks build_replicas(const Recipe& recipe, Communicator& comm) {
  Networks networks;
  in_turns(recipe, &comm, [&] { networks = build_networks(recipe, comm.device(), true); });
  for (auto& [name, network] : networks) {
    if (network.python() == nullptr) continue;
    const std::vector<at::Tensor> tensors = network.python()->all_tensors();
    std::vector<int64_t> sizes;
    for (const at::Tensor& tensor : tensors) sizes.push_back(tensor.numel());
    if (comm.broadcast(sizes) != sizes) {
      fail_input("{}: rank {} has another module than rank 0", recipe.networks.at(name).where,
                 comm.rank());
    }
    comm.broadcast_from_root(tensors);
    network.adopt_weights();
  }
  return networks;
}

}  // namespace

Engine::Engine(const Recipe& recipe, const Dataset& data, Communicator& comm,
               const std::vector<StepInfo>& step_kinds, const std::optional<Checkpoint>& checkpoint,
               bool accept_changes)
    : recipe_(recipe),
      data_(data),
      comm_(comm),
      own_micro_batches_(partition(recipe.run.micro_batches(), comm.rank(), comm.size())),
      networks_(build_replicas(recipe, comm)),
      runner_(networks_, comm.device(), recipe.run.scalar_type()),
      pending_(own_micro_batches_.begin),
      device_time_(comm.device()) {
  for (const PhaseSpec& phase : recipe.phases) {
    weightings_.try_emplace(phase.name, comm, own_micro_batches_.begin, recipe.run.micro_batches());
    if (phase.trains.empty()) continue;
    learn_only(networks_, phase.trains);
    optimizers_.try_emplace(phase.name, recipe.run, phase, networks_, comm);
  }
  load_state(checkpoint, accept_changes);
  progress_.stores = data.identities();
  progress_.tables = data.records();
  progress_.validates_average.clear();
  for (const auto& [name, spec] : recipe.networks) {
    if (spec.ema.enabled) progress_.validates_average[name] = spec.ema.delivered;
  }
  complete_statistics(recipe, runner_, step_kinds, statistics_sample(recipe.run, data, comm),
                      statistics_);
  check_labels(recipe, networks_, runner_, step_kinds, data, recipe.run.micro_batch);
}

void Engine::load_state(const std::optional<Checkpoint>& checkpoint, bool accept_changes) {
  progress_.step = recipe_.run.first_step;
  if (checkpoint) {
    progress_ = checkpoint->progress;
    statistics_ = read_statistics(*checkpoint);
  }
  for (auto& [name, network] : networks_) {
    const auto loaded = load_network(name, network, checkpoint, accept_changes);
    if (network.python() != nullptr && comm_.rank() == 0)
      frozen_.try_emplace(name, network, recipe_.trains(name), loaded);
  }
  for (const PhaseSpec& phase : recipe_.phases) {
    if (phase.trains.empty()) continue;
    const std::string file = optimizer_file_name(phase.name);
    if (checkpoint && checkpoint->has(file)) {
      optimizer_of(phase)->load(SafetensorsFile(checkpoint->folder / file),
                                StateSource::kCheckpoint);
    } else if (!phase.optimizer_state.empty()) {
      with_error_place(phase.where + ".optimizer_state", [&] {
        optimizer_of(phase)->load(SafetensorsFile(phase.optimizer_state), StateSource::kHandedOver);
      });
    }
  }
}

// Returns the keys that it loaded.
std::vector<std::string> Engine::load_network(const std::string& name, ManagedNetwork& network,
                                              const std::optional<Checkpoint>& checkpoint,
                                              bool accept_changes) {
  if (!checkpoint || !checkpoint->has(network_file_name(name))) {
    std::vector<std::string> loaded = network.load_first_weights();
    if (network.network().initializes_from_data() &&
        loaded.size() < state_of(network.network()).size()) {
      progress_.uninitialized[name] = loaded;
    }
    return loaded;
  }
  const NetworkSpec& spec = recipe_.networks.at(name);
  const auto load = [&](const Network& copy, bool ema) {
    const fs::path file = checkpoint->weights_file(name, ema);
    return with_error_place(spec.where, [&] {
      return load_weights(copy, *spec.architecture, file, {.use_frozen_copy = accept_changes});
    });
  };
  std::vector<std::string> loaded = load(network.network(), false);
  if (network.ema() == nullptr) return loaded;
  network.adopt_weights();
  if (!checkpoint->has(ema_file_name(name))) return loaded;
  load(*network.averaged(), true);
  SafetensorsFile(checkpoint->folder / kEngineFileName)
      .read_into(ema_counter_name(name), network.ema()->updates());
  return loaded;
}

void Engine::keep_frozen_in(RunFolder& folder, bool resumes) const {
  for (const auto& [name, frozen] : frozen_) frozen.keep_in(folder, name, resumes);
}

StepResult Engine::flush() {
  RECORD_USER_SCOPE("read metrics");
  StepResult result{pending_.steps()};
  result.skips = pending_.flush(comm_, progress_);
  for (auto& [phase, optimizer] : optimizers_) result.rates.merge(optimizer.take_rates());
  result.device_seconds = device_time_.take_seconds();
  return result;
}

AuditVerdict Engine::judge_audit() {
  AuditVerdict verdict = audit_.value().judge(comm_);
  audit_.reset();
  if (verdict.kind == AuditVerdict::Kind::kClean) progress_.audited = progress_.step;
  return verdict;
}

bool Engine::abandon_step() {
  if (is_half_updated_ || awaits_verdict()) return false;
  if (buffers_) buffers_->restore();
  return true;
}

std::optional<StepResult> Engine::flush_alone() {
  if (!pending_.flush_alone(progress_)) return std::nullopt;
  StepResult result;
  for (auto& [phase, optimizer] : optimizers_) result.rates.merge(optimizer.take_rates());
  return result;
}

StepResult Engine::step(const std::vector<MicroBatch>& batches, StepObserver* observer) {
  advance(batches, nullptr, observer);
  return flush();
}

DataLoaderOptions Engine::loader_plan(int64_t threads) const {
  const RunOptions& run = recipe_.run;
  return {run.seed,
          run.batch,
          run.micro_batch,
          own_micro_batches_.begin,
          own_micro_batches_.end,
          progress_.step,
          threads,
          !comm_.device().is_cpu()};
}

Engine::StateFiles Engine::state_files() const {
  StateFiles files;
  NamedTensors own = named_statistics(statistics_);
  for (const auto& [name, network] : networks_) {
    NamedTensors& tensors = files[network_file_name(name)] = network.network().parameters();
    // Buffers change in the forward pass, before a saver is asked to copy anything.
    for (const auto& [key, buffer] : network.network().buffers())
      tensors.push_back({key, buffer.clone()});
    if (network.ema() == nullptr) continue;
    files[ema_file_name(name)] = state_of(*network.averaged());
    own.push_back({ema_counter_name(name), network.ema()->updates()});
  }
  for (const auto& [name, frozen] : frozen_) {
    const auto is_left_out = [keys = frozen.unchanged()](const NamedTensor& entry) {
      return keys.contains(entry.name);
    };
    for (const std::string& file : {network_file_name(name), ema_file_name(name)}) {
      if (files.contains(file)) std::erase_if(files.at(file), is_left_out);
    }
  }
  for (const auto& [phase, optimizer] : optimizers_)
    files[optimizer_file_name(phase)] = optimizer.state();
  if (!own.empty()) files[kEngineFileName] = std::move(own);
  return files;
}

Engine::StateFiles Engine::gather_state_files() const {
  StateFiles files = comm_.rank() == 0 ? state_files() : StateFiles();
  if (!recipe_.run.shard_optimizer) return files;
  for (const auto& [phase, optimizer] : optimizers_)
    files[optimizer_file_name(phase)] = optimizer.gather_state();
  return files;
}

void Engine::check_replicas(bool first_step) const {
  if (comm_.size() == 1) return;
  for (const auto& [name, network] : networks_) {
    Checksum sum;
    for (const auto& [key, tensor] : state_of(network.network())) {
      const at::Tensor host = tensor.detach().cpu().contiguous();
      sum.add(host.const_data_ptr(), host.nbytes());
    }
    const auto all = comm_.all_gather(std::pair(sum.value(), comm_.host()));
    std::vector<std::string> differing;
    for (size_t rank = 1; rank < all.size(); ++rank) {
      const auto& [theirs, host] = all[rank];
      if (theirs != all[0].first) differing.push_back(fmt::format("{} on {}", rank, host));
    }
    if (differing.empty()) continue;
    if (network.python() != nullptr && first_step) {
      fail_input(
          "after step {}, the weights of '{}' differ between rank 0 and rank {}. Its code changes "
          "a parameter from what one rank sees; make that a buffer, or set it in the factory",
          progress_.step, name, fmt::join(differing, ", "));
    }
    fail(
        "after step {}, the weights of '{}' differ between rank 0 and rank {}; suspect faulty "
        "memory, or hosts with different processors or builds",
        progress_.step, name, fmt::join(differing, ", "));
  }
}

}  // namespace lockstep
