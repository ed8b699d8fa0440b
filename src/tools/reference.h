#pragma once

#include <string>
#include <vector>

namespace lockstep {

/// "keys", "networks", "injectors" and so on: what `reference` can describe.
std::vector<std::string> reference_kinds();

/// The names of every kind, on a few lines.
std::string reference_overview();

/// The options of one kind's types, or of just `name`, from their declarations: plain text, or the
/// page of docs/reference. An unknown kind or name is an `InputError`.
std::string reference(const std::string& kind, const std::string& name, bool markdown);

}  // namespace lockstep
