#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>

#include "core/random.h"
#include "core/tensor/result_choice.h"
#include "pipeline/state.h"

namespace lockstep {

/// Which network to call, and how.
struct NetworkCall {
  std::string network;
  std::string method = "forward";
  bool ema = false;   ///< Use its averaged weights, in eval mode.
  bool eval = false;  ///< Use eval mode even while training.
  ResultChoice results;
};

/// What an injector or a loss may know beyond the state. It holds nothing of ranks.
struct Context {
  int64_t step = 0;  ///< Counted from 0.
  /// False in validation and inference.
  bool training = true;
  /// This injector's or loss's own key in this step and micro-batch; all its draws come from it.
  /// Outside training it does not depend on the step.
  Key key;
  at::Device device = at::kCPU;
  int64_t samples = 1;  ///< In this micro-batch.
  /// Those of a full micro-batch, if this one may have fewer, as the last of a validation does.
  int64_t full_samples = 0;
  std::span<const std::string> items;  ///< As `MicroBatch::items`; may be empty.

  /// Calls a network, with arguments by position and by name. Its randomness follows from `key`
  /// and the number of calls that this injector or loss has made. May throw anything: let it pass.
  std::function<Values(const NetworkCall&, Values, const std::map<std::string, Value>& named)> call;
  /// The padding of `results`, which `call` gave for the keys `arguments` of `inputs`.
  std::function<Paddings(const NetworkCall&, const State& inputs,
                         const std::vector<std::string>& arguments, const Values& results)>
      trace_padding;
  /// Logs a mean, over all that the micro-batches counted, as PHASE/NAME and validation/NAME.
  std::function<void(const std::string& name, const Term& term)> report;
  /// Ends the run with an `InputError` if a boolean on the device is true, without waiting for it.
  std::function<void(const at::Tensor& wrong, const std::string& message)> refuse_if;
};

}  // namespace lockstep
