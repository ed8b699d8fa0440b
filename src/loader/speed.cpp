#include "loader/speed.h"

#include <chrono>
#include <ctime>

#include "core/host.h"
#include "loader/loader.h"

namespace lockstep {
namespace {

void merge_setting(Node& table, const Node& setting) {
  for (const auto& [key, value] : *setting.as<Node::Table>()) {
    Node* present = table.find(key);
    if (present != nullptr && present->as<Node::Table>() && value.as<Node::Table>()) {
      merge_setting(*present, value);
    } else {
      table.set(key, value);
    }
  }
}

Node parse_setting(const std::string& setting) {
  const size_t equals = setting.find('=');
  if (equals == std::string::npos) fail_input("--set {}: must be key=value", setting);
  try {
    return parse_toml(setting, "--set");
  } catch (const InputError&) {
    Node table;  // What is not TOML is a string.
    table.set(setting.substr(0, equals), Node(setting.substr(equals + 1), {"--set"}));
    return table;
  }
}

}  // namespace

DataOptions table_from_settings(const fs::path& store, const std::vector<std::string>& settings) {
  Node table(Node::Table{}, {"--set"});
  table.set("store", Node(store.string()));
  for (const std::string& setting : settings) merge_setting(table, parse_setting(setting));
  Problems problems;
  DataOptions options;
  read_option(table, Place{problems, ""}, options);
  problems.throw_if_any();
  return options;
}

LoaderSpeed measure_speed(const DataTables& tables, const SpeedTrial& trial) {
  using Clock = std::chrono::steady_clock;
  DataTables batched = tables;
  for (auto& [key, options] : batched) options.step_samples = trial.batch;
  const Dataset data(batched);
  DataLoader loader(data,
                    {.batch = trial.batch, .micro_batch = trial.batch, .threads = trial.threads});
  const auto draw_for = [&](double seconds) {
    LoaderSpeed speed{data.describe()};
    const std::clock_t cpu_start = std::clock();
    const Clock::time_point start = Clock::now();
    while (speed.seconds < seconds) {
      speed.samples += loader.next().front().samples;
      speed.seconds = std::chrono::duration<double>(Clock::now() - start).count();
    }
    speed.cpu_seconds = static_cast<double>(std::clock() - cpu_start) / CLOCKS_PER_SEC;
    speed.peak_memory = peak_resident_bytes();
    return speed;
  };
  draw_for(trial.seconds / 4);
  return draw_for(trial.seconds);
}

}  // namespace lockstep
