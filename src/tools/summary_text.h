#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "tools/curve.h"

/// What `lockstep inspect --json` says of a run or a checkpoint, laid out for a person.
namespace lockstep {

/// Escapes what would drive the terminal or leave its character set. Newlines stay.
std::string showable(const std::string& text, const TextStyle& style);
/// Writes a metric's value in its unit.
std::string metric_text(const std::string& name, const nlohmann::ordered_json& value);

std::string run_text(const fs::path& run, const nlohmann::ordered_json& summary,
                     const History& history, const TextStyle& style);
std::string checkpoint_text(const nlohmann::ordered_json& summary, const TextStyle& style);

}  // namespace lockstep
