#include "recipe/changes.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "config/options.h"

namespace lockstep {
namespace {

using NamedNodes = std::vector<std::pair<std::string, const Node*>>;

bool has_parts(const Node* node) {
  if (node == nullptr) return false;
  const auto* items = node->as<Node::Array>();
  return node->as<Node::Table>() != nullptr ||
         (items != nullptr && !items->empty() && items->front().as<Node::Table>() != nullptr);
}

const Node* part_named(const NamedNodes& parts, const std::string& name) {
  const auto found = std::ranges::find(parts, name, &NamedNodes::value_type::first);
  return found == parts.end() ? nullptr : found->second;
}

NamedNodes parts_of(const Node& node) {
  NamedNodes parts;
  if (const auto* entries = node.as<Node::Table>()) {
    for (const auto& [key, value] : *entries) parts.emplace_back(key, &value);
    return parts;
  }
  for (const Node& item : *node.as<Node::Array>()) {
    const std::string name = element_name(item, parts.size());
    parts.emplace_back(part_named(parts, name) ? std::to_string(parts.size()) : name, &item);
  }
  return parts;
}

// Describes the order in `parts` of the names that `others` has too.
std::string common_order(const NamedNodes& parts, const NamedNodes& others) {
  std::vector<std::string> names;
  for (const auto& [name, node] : parts) {
    if (part_named(others, name) != nullptr) names.push_back(name);
  }
  return fmt::format("the order {}", fmt::join(names, ", "));
}

// A lone value and a list of one mean the same.
std::string comparable_text(const Node* node) {
  if (node == nullptr) return "unset";
  const auto* items = node->as<Node::Array>();
  return items != nullptr && items->size() == 1 ? items->front().text() : node->text();
}

void compare_nodes(const Node* before, const Node* after, const std::string& key, OnResume rule,
                   std::vector<RecipeChange>& changes) {
  for (const Node* node : {before, after}) {
    if (node != nullptr && node->on_resume != OnResume::kInherit) rule = node->on_resume;
  }
  if (!has_parts(before) || !has_parts(after)) {
    const RecipeChange change{key, comparable_text(before), comparable_text(after), rule};
    if (change.before != change.after) changes.push_back(change);
    return;
  }
  const NamedNodes old_parts = parts_of(*before);
  const NamedNodes new_parts = parts_of(*after);
  const std::string prefix = key.empty() ? "" : key + '.';
  for (const auto& [name, node] : old_parts) {
    compare_nodes(node, part_named(new_parts, name), prefix + name, rule, changes);
  }
  for (const auto& [name, node] : new_parts) {
    if (!part_named(old_parts, name)) compare_nodes(nullptr, node, prefix + name, rule, changes);
  }
  if (after->as<Node::Array>() == nullptr) return;
  const RecipeChange order{key, common_order(old_parts, new_parts),
                           common_order(new_parts, old_parts), rule};
  if (order.before != order.after) changes.push_back(order);
}

}  // namespace

std::string RecipeChange::describe() const {
  return fmt::format("{} was {}, and is now {}", key, before, after);
}

std::vector<RecipeChange> recipe_changes(const Node& before, const Node& after) {
  std::vector<RecipeChange> changes;
  compare_nodes(&before, &after, "", OnResume::kAccept, changes);
  return changes;
}

}  // namespace lockstep
