#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "tools/curve.h"

/// What `lockstep inspect --json` says of a run or a checkpoint, laid out for a person.
namespace lockstep {

std::string run_text(const fs::path& run, const nlohmann::ordered_json& summary,
                     const History& history, const TextStyle& style);
std::string checkpoint_text(const nlohmann::ordered_json& summary, const TextStyle& style);

}  // namespace lockstep
