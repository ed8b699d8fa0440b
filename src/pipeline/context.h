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

/// Says which network to call, and how.
struct NetworkCall {
  std::string network;
  std::string method = "forward";
  bool ema = false;   ///< Whether to use the network's EMA weights, in eval mode.
  bool eval = false;  ///< Whether to use eval mode even in training.
  ResultChoice results;
};

/// What an injector or a loss may know beyond the state. It holds nothing of ranks.
struct Context {
  int64_t step = 0;      ///< The step, counted from 0.
  bool training = true;  ///< It is false in validation and inference.
  /// The random key of this injector or loss, step and micro-batch. All draws must come from it.
  /// Outside training it does not depend on the step.
  Key key;
  at::Device device = at::kCPU;
  int64_t samples = 1;  ///< The number of samples in this micro-batch.
  /// The size of a full micro-batch, if this one may be shorter, as the last of a validation is.
  int64_t full_samples = 0;
  std::span<const std::string> items;  ///< The names of the samples' items, if known.

  /// Calls a network, with arguments by position and by name. Its randomness follows from `key`
  /// and the number of calls that this injector or loss has made. Let its exceptions pass.
  std::function<Values(const NetworkCall&, Values, const std::map<std::string, Value>& named)> call;
  /// Finds the padding of `results`, which `call` gave for the keys `arguments` of `inputs`.
  std::function<Paddings(const NetworkCall&, const State& inputs,
                         const std::vector<std::string>& arguments, const Values& results)>
      trace_padding;
  /// Logs a mean, over all that the micro-batches counted, as PHASE/NAME and validation/NAME.
  std::function<void(const std::string& name, const Term& term)> report;
  /// Ends the run with an `InputError` if a boolean on the device is true, without waiting for it.
  std::function<void(const at::Tensor& wrong, const std::string& message)> refuse_if;
};

}  // namespace lockstep
