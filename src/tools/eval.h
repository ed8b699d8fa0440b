#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "comm/communicator.h"
#include "core/files.h"
#include "engine/delivered.h"

namespace lockstep {

struct EvalRequest {
  fs::path source;                         ///< A run, one of its checkpoints, or a recipe.
  std::optional<std::string> recipe_text;  ///< If set, it stands in place of `source`.
  std::vector<std::string> overrides;
  std::vector<std::string> data;  ///< Each is KEY=STORE.
  fs::path predictions;
  WeightsChoice weights;
  std::optional<int64_t> resamples;
};

struct Evaluation {
  std::map<std::string, double> values;  ///< Validation's keys.
  std::string json;                      ///< All results, as docs/evaluation.md describes them.
};

/// Collective. Validates the source's weights, and gives every rank the results. It writes nothing
/// but the predictions, and takes no lock.
Evaluation evaluate(const EvalRequest& request, Communicator& comm);

/// Lays out `Evaluation::json` for a terminal.
std::string evaluation_text(const Evaluation& evaluation);

}  // namespace lockstep
