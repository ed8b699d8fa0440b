// Some networks, such as those with ActNorm, set their parameters from the first data they see.
#include <c10/core/GradMode.h>

#include <algorithm>

#include "engine/engine.h"
#include "run/saver.h"

namespace lockstep {
namespace {

// Stops a pass at its first call of an uninitialised network. That call lies within an injector,
// which may be the user's, so only an exception can leave the pass there.
struct FirstCallFinder final : PassObserver {
  struct Found : std::exception {};

  explicit FirstCallFinder(const Progress& current) : progress(current) {}
  void before_call(const NetworkCall& made, const Values& given) override {
    if (!progress.uninitialized.contains(made.network)) return;
    call = made;
    arguments.push_back(given);
    throw Found();
  }

  const Progress& progress;
  NetworkCall call;
  std::vector<Values> arguments;  // The call's arguments in each local micro-batch.
};

}  // namespace

// Runs each micro-batch as far as the network's first call, then gives it all those arguments.
void Engine::initialize_from_data(const PhaseSpec& phase, const Step& step) {
  const c10::NoGradGuard no_grad;
  const auto waits = [&](const std::string& name) {
    return progress_.uninitialized.contains(name);
  };
  while (std::ranges::any_of(networks_called(phase, step.when), waits)) {
    FirstCallFinder first(progress_);
    for (size_t index = 0; index < step.states.size(); ++index) {
      State state = step.states[index];
      Pass pass = pass_for(step, index, &first);
      pass.eval_networks = true;
      try {
        runner_.run_losses(phase, state, pass);
        return;  // This step does not call the network after all.
      } catch (const FirstCallFinder::Found&) {
        continue;
      }
    }
    is_half_updated_ = true;
    if (step.saver != nullptr) step.saver->protect();
    const std::string& name = first.call.network;
    const auto sum = [&](const auto& parts) { return sum_over_micro_batches(comm_, parts); };
    with_error_place(recipe_.networks.at(name).where, [&] {
      networks_.at(name).network().initialize(first.call.method, first.arguments, sum,
                                              progress_.uninitialized.at(name));
    });
    networks_.at(name).adopt_weights();
    progress_.uninitialized.erase(name);
  }
}

}  // namespace lockstep
