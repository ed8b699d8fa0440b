#pragma once

#include <string>

#include "config/node.h"

namespace lockstep {

/// Lays one recipe over another. Tables merge, except that one written with a `type` replaces the
/// old one; phases merge by name; other values are replaced.
void merge_recipes(Node& base, Node over);

/// Applies one "dotted.key=value" by the same rules. A value that is not TOML is a string, and a
/// list's elements are addressed by name or index. Throws `InputError`.
void apply_override(Node& tree, const std::string& assignment);

}  // namespace lockstep
