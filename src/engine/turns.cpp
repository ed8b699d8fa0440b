#include "engine/turns.h"

#include <algorithm>

namespace lockstep {

void in_turns(const Recipe& recipe, Communicator* comm, const std::function<void()>& action) {
  if (comm == nullptr || !recipe.uses_python) return action();
  const int mine = comm->rank() == 0 ? 0 : comm->local_rank() == 0 ? 1 : 2;
  for (int turn = 0; turn < 3; ++turn) {
    if (turn == mine) action();
    await_start_up(recipe, comm);
  }
}

void await_start_up(const Recipe& recipe, Communicator* comm) {
  if (comm == nullptr) return;
  constexpr double kLeastSeconds = 3600;
  comm->set_timeout(std::max(recipe.run.timeout.seconds, kLeastSeconds));
  comm->barrier();
  comm->set_timeout(recipe.run.timeout.seconds);
}

}  // namespace lockstep
