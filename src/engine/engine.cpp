// This file builds, loads and exposes the engine's state. step.cpp advances it.
#include "engine/engine.h"

#include <ATen/record_function.h>
#include <fmt/ranges.h>

#include "core/checksum.h"
#include "core/tensor/safetensors.h"
#include "engine/labels.h"
#include "engine/weights.h"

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

}  // namespace

Engine::Engine(const Recipe& recipe, const Dataset& data, Communicator& comm,
               const std::vector<StepInfo>& step_kinds, const std::optional<Checkpoint>& checkpoint)
    : recipe_(recipe),
      comm_(comm),
      own_micro_batches_(partition(recipe.run.micro_batches(), comm.rank(), comm.size())),
      networks_(build_networks(recipe, comm.device(), true)),
      runner_(networks_, comm.device(), recipe.run.scalar_type()),
      pending_(own_micro_batches_.begin) {
  for (const PhaseSpec& phase : recipe.phases) {
    weightings_.try_emplace(phase.name, comm, own_micro_batches_.begin, recipe.run.micro_batches());
    if (phase.trains.empty()) continue;
    learn_only(networks_, phase.trains);
    optimizers_.try_emplace(phase.name, recipe.run, phase, networks_, comm);
  }
  load_state(checkpoint);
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

void Engine::load_state(const std::optional<Checkpoint>& checkpoint) {
  const auto saved = [&](const std::string& file) { return checkpoint && checkpoint->has(file); };
  if (checkpoint) {
    progress_ = checkpoint->progress;
    statistics_ = read_statistics(*checkpoint);
  }
  for (auto& [name, network] : networks_) {
    if (!saved(network_file_name(name))) {
      std::vector<std::string> loaded = network.load_first_weights();
      if (network.network().initializes_from_data() &&
          loaded.size() < state_of(network.network()).size()) {
        progress_.uninitialized[name] = std::move(loaded);
      }
      continue;
    }
    const Architecture& architecture = *recipe_.networks.at(name).architecture;
    load_weights(network.network(), architecture, checkpoint->weights_file(name, false));
    if (network.ema() == nullptr) continue;
    network.adopt_weights();
    if (!saved(ema_file_name(name))) continue;
    load_weights(*network.averaged(), architecture, checkpoint->weights_file(name, true));
    SafetensorsFile(checkpoint->folder / kEngineFileName)
        .read_into(ema_counter_name(name), network.ema()->updates());
  }
  for (auto& [phase, optimizer] : optimizers_) {
    if (saved(optimizer_file_name(phase)))
      optimizer.load(SafetensorsFile(checkpoint->folder / optimizer_file_name(phase)));
  }
}

StepResult Engine::flush() {
  RECORD_USER_SCOPE("read metrics");
  StepResult result{pending_.steps()};
  result.skips = pending_.flush(comm_, progress_);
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

void Engine::check_replicas() const {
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
    fail(
        "after step {}, the weights of '{}' differ between rank 0 and rank {}; suspect faulty "
        "memory, or hosts with different processors or builds",
        progress_.step, name, fmt::join(differing, ", "));
  }
}

}  // namespace lockstep
