#include "tools/tune_trial.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>

#include "device/gpus.h"
#include "engine/engine.h"
#include "engine/machine.h"
#include "engine/turns.h"
#include "recipe/classes.h"
#include "recipe/flow.h"
#include "recipe/preparation.h"
#include "recipe/python_session.h"
#include "recipe/run_length.h"
#include "run/clock.h"

namespace lockstep {
namespace {

// A batch job's control group may allow less than the host has.
double usable_host_memory() {
  const double installed =
      static_cast<double>(::sysconf(_SC_PHYS_PAGES)) * static_cast<double>(::sysconf(_SC_PAGESIZE));
  std::string line;
  std::getline(std::ifstream("/proc/self/cgroup"), line);
  double least = installed;
  for (fs::path group = line.substr(line.rfind(':') + 1);; group = group.parent_path()) {
    double limit = 0;
    if (std::ifstream("/sys/fs/cgroup" / group.relative_path() / "memory.max") >> limit)
      least = std::min(least, limit);
    if (!group.has_relative_path()) return least;
  }
}

double memory_headroom(Communicator& comm) {
  const at::Device device = comm.device();
  const double room = device.is_cpu()
                          ? usable_host_memory() / comm.local_size()
                          : static_cast<double>(survey_gpus().gpus.at(device.index()).memory_bytes);
  return std::ranges::min(comm.all_gather(room / static_cast<double>(peak_memory(device))));
}

}  // namespace

Trial run_trial(Recipe recipe, double seconds, Communicator& comm) {
  const Stopwatch whole;
  recipe.run.audit_every = 0;
  inherit_preparation(recipe, std::nullopt);
  const Machine machine = adapt_machine(recipe.run, comm);
  Dataset data(tables_for_new_run(recipe));
  settle_run_length(recipe, &data);
  const PythonSession python(recipe, std::nullopt, /*take_new_code=*/false);
  in_turns(recipe, &comm, [&] { python.load(); });
  data.start_transforms(machine.loader_threads, recipe.run.transform_timeout());
  Engine engine(recipe, data, comm, check_recipe_on_data(recipe, data), std::nullopt);
  DataLoader loader(data, engine.loader_plan(machine.loader_threads));
  const auto time_steps = [&](int64_t count) {
    const Stopwatch watch;
    for (int64_t i = 0; i < count; ++i) engine.advance(loader.next());
    engine.flush();
    return std::ranges::max(comm.all_gather(watch.seconds()));
  };
  time_steps(1);  // The first step allocates, compiles and plans the buckets.
  const double step = time_steps(1);
  const double left = std::max(comm.broadcast(seconds - whole.seconds()), seconds / 2);
  const int64_t count = std::clamp<int64_t>(std::llround(left / step), 1, 1000);
  // Ranks may differ in their cores, but must all go on to the same trials.
  return {static_cast<double>(count * recipe.run.batch) / time_steps(count),
          comm.broadcast(machine.threads), comm.broadcast(machine.loader_threads),
          memory_headroom(comm)};
}

}  // namespace lockstep
