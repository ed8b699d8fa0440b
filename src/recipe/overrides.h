#pragma once

#include <string>

#include "config/node.h"

namespace lockstep {

/// Calls `visit` on `node` and then on every value within it.
template <class Visit>
void visit_nodes(Node& node, const Visit& visit) {
  visit(node);
  if (auto* table = node.as<Node::Table>()) {
    for (Node::Entry& entry : *table) visit_nodes(entry.value, visit);
  } else if (auto* array = node.as<Node::Array>()) {
    for (Node& item : *array) visit_nodes(item, visit);
  }
}

/// Lays one recipe over another. Tables merge, except that one written with a `type` replaces the
/// old one; phases merge by name; other values are replaced.
void merge_recipes(Node& base, Node over);

/// Merges one "dotted.key=value" as `merge_recipes` would. A value that is not TOML is a string,
/// and a list's elements are addressed by name or index. Throws `InputError`.
void apply_override(Node& tree, const std::string& assignment);

}  // namespace lockstep
