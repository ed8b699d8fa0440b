#include <charconv>
#include <cstdlib>
#include <cstring>
#include <optional>

#include "comm/launch.h"

namespace lockstep {
namespace {

std::optional<int> number_in(const char* variable) {
  const char* text = std::getenv(variable);
  int value = 0;
  if (text == nullptr || std::from_chars(text, text + std::strlen(text), value).ec != std::errc()) {
    return std::nullopt;
  }
  return value;
}

}  // namespace

// The innermost launcher is tried first, since under Slurm mpirun starts its daemons through srun.
Launcher find_launcher() {
  if (const auto count = number_in("OMPI_COMM_WORLD_SIZE")) {
    return {"mpirun", *count, number_in("OMPI_COMM_WORLD_RANK").value_or(0),
            number_in("OMPI_COMM_WORLD_LOCAL_SIZE") == count};
  }
  if (const auto count = number_in("WORLD_SIZE");
      count && std::getenv("TORCHELASTIC_RUN_ID") != nullptr) {
    return {"torchrun", *count, number_in("RANK").value_or(0), true};
  }
  const auto tasks = number_in("SLURM_STEP_NUM_TASKS");
  if (const auto count = number_in("PMI_SIZE"); count && count != tasks) {
    return {"mpiexec", *count, number_in("PMI_RANK").value_or(0), false};
  }
  if (tasks) {
    return {"srun", *tasks, number_in("SLURM_PROCID").value_or(0),
            number_in("SLURM_STEP_NUM_NODES") == 1};
  }
  return {.one_host = !number_in("PMIX_RANK")};
}

bool launched_on_several_ranks() {
  return find_launcher().processes > 1;
}

}  // namespace lockstep
