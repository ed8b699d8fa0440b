#pragma once

#include <map>
#include <string>
#include <vector>

#include "cli/command.h"

namespace lockstep {

/// Maps an argument's name to the words to offer for it, although it takes others too.
using Suggestions = std::map<std::string, std::vector<std::string>>;

/// Returns a "bash", "zsh" or "fish" script that completes `program`, and lockstep-run if that is
/// lockstep. The script lists every argument, since loading LibTorch is too slow for a key press.
std::string completion_script(const std::string& shell, const std::string& program,
                              const std::vector<Command>& commands, const Suggestions& suggestions);

}  // namespace lockstep
