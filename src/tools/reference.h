#pragma once

#include <string>
#include <vector>

namespace lockstep {

/// Lists the kinds that `reference` can describe: "keys", "networks", "injectors" and so on.
std::vector<std::string> reference_kinds();

/// Lists the names of every kind, on a few lines.
std::string reference_overview();

/// Describes the declared options of one kind's types, or of just `name`, as plain text or as the
/// page of docs/reference. An unknown kind or name is an `InputError`.
std::string reference(const std::string& kind, const std::string& name, bool markdown);

}  // namespace lockstep
