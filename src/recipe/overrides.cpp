#include "recipe/overrides.h"

#include <algorithm>
#include <ranges>

#include "config/options.h"
#include "core/text.h"
#include "core/utf8.h"

namespace lockstep {
namespace {

// The sum of these depths stays within what `parse_toml` reads back.
constexpr size_t kMaxKeyDepth = 32;
constexpr size_t kMaxValueDepth = 16;

size_t depth_of_value(const Node& node) {
  size_t depth = 0;
  if (const auto* items = node.as<Node::Array>()) {
    for (const Node& item : *items) depth = std::max(depth, 1 + depth_of_value(item));
  } else if (const auto* entries = node.as<Node::Table>()) {
    for (const auto& entry : *entries) depth = std::max(depth, 1 + depth_of_value(entry.value));
  }
  return depth;
}

void merge_value(Node& base, Node over) {
  if (base.as<Node::Table>() == nullptr || over.as<Node::Table>() == nullptr ||
      over.find("type") != nullptr) {
    base = std::move(over);
    return;
  }
  for (auto& [key, value] : *over.as<Node::Table>()) {
    if (Node* old = base.find(key)) {
      merge_value(*old, std::move(value));
    } else {
      base.set(key, std::move(value));
    }
  }
}

void merge_phases(Node::Array& base, Node::Array over) {
  std::vector<std::string> unmatched;  // A name written twice stays twice, to be reported.
  for (size_t i = 0; i < base.size(); ++i) unmatched.push_back(element_name(base[i], i));
  for (Node& phase : over) {
    const auto old = std::ranges::find(unmatched, element_name(phase, base.size()));
    if (old == unmatched.end()) {
      base.push_back(std::move(phase));
    } else {
      old->clear();
      merge_value(base[old - unmatched.begin()], std::move(phase));
    }
  }
}

// A run's length is one setting with two spellings, so a later layer's replaces an earlier one's.
// Two on the command line both stay, to be refused.
void drop_replaced_length(Node& base, const Node& over) {
  Node* old = base.find("run");
  const Node* run = over.find("run");
  if (old == nullptr || run == nullptr) return;
  for (const auto& [key, other] : {std::pair("steps", "epochs"), std::pair("epochs", "steps")}) {
    const Node* replaced = old->find(other);
    if (run->find(key) != nullptr && replaced != nullptr &&
        !replaced->origin.place.starts_with("--set"))
      old->erase(other);
  }
}

Node nested_under(const std::vector<std::string>& keys, Node value) {
  for (const std::string& key : keys | std::views::reverse)
    value = Node(Node::Table{{key, std::move(value)}});
  return value;
}

std::vector<std::string> split_dotted_key(std::string_view key) {
  std::vector<std::string> parts(1);
  bool quoted = false;
  for (const char c : key) {
    if (c == '"') {
      quoted = !quoted;
    } else if (c == '.' && !quoted) {
      parts.emplace_back();
    } else if (c != ' ' || quoted) {
      parts.back() += c;
    }
  }
  if (parts.size() > kMaxKeyDepth) fail_input("a key may have at most {} parts", kMaxKeyDepth);
  if (quoted || std::ranges::count(parts, "") > 0) {
    fail_input("'{}' is not a dotted key such as run.batch", key);
  }
  return parts;
}

Node override_value(const std::string& text) {
  try {
    Node document = parse_toml("value = " + text);
    // "1 # note" and "1\nother = 2" are no single TOML values.
    const bool commented =
        text.find('#') != std::string::npos && text.find_first_of("\"'") == std::string::npos;
    if (document.as<Node::Table>()->size() == 1 && !commented) return *document.find("value");
  } catch (const InputError&) {
    return Node(text);
  }
  return Node(text);
}

Node& named_element(Node::Array& items, const std::string& name) {
  std::vector<std::string> names;
  for (size_t i = 0; i < items.size(); ++i) names.push_back(element_name(items[i], i));
  const auto matches = std::ranges::count(names, name);
  if (matches > 1) {
    fail_input("{} elements are called '{}'; use an index from 0, or give them names", matches,
               name);
  }
  if (matches == 1) return items[std::ranges::find(names, name) - names.begin()];
  for (size_t i = 0; i < items.size(); ++i) {
    if (name == std::to_string(i)) return items[i];
  }
  fail_input("the list has no element '{}'; {}", name, suggest(name, names));
}

}  // namespace

void merge_recipes(Node& base, Node over) {
  Node* old_phases = base.find("phases");
  Node* phases = over.find("phases");
  if (old_phases && phases && old_phases->as<Node::Array>() && phases->as<Node::Array>()) {
    merge_phases(*old_phases->as<Node::Array>(), std::move(*phases->as<Node::Array>()));
    over.erase("phases");
  }
  drop_replaced_length(base, over);
  merge_value(base, std::move(over));
}

void apply_override(Node& tree, const std::string& assignment) {
  const Origin origin{"--set " + assignment, fs::current_path()};
  try {
    const size_t equals = assignment.find('=');
    if (equals == std::string::npos) fail_input("must be written dotted.key=value");
    if (!is_utf8(assignment)) {
      fail_input(
          "must be UTF-8, or the run could not read its own recipe back; for a path, link "
          "to it under another name");
    }
    const std::vector<std::string> parts = split_dotted_key(assignment.substr(0, equals));
    Node value = override_value(assignment.substr(equals + 1));
    if (depth_of_value(value) > kMaxValueDepth) {
      fail_input("a value may nest at most {} deep", kMaxValueDepth);
    }
    visit_nodes(value, [&](Node& node) { node.origin = origin; });
    if (parts == std::vector<std::string>{"phases"}) {
      merge_recipes(tree, Node(Node::Table{{"phases", std::move(value)}}));
      return;
    }
    drop_replaced_length(tree, nested_under(parts, value));
    Node* target = &tree;
    for (const std::string& part : parts) {
      if (auto* items = target->as<Node::Array>()) {
        target = &named_element(*items, part);
      } else if (target->as<Node::Table>() == nullptr) {
        fail_input("{} is not a table, so it has no key '{}'", target->text(), part);
      } else {
        Node* child = target->find(part);
        target = child != nullptr ? child : &target->set(part, Node(Node::Table(), origin));
      }
    }
    merge_value(*target, std::move(value));
  } catch (const InputError& error) {
    fail_input("{}: {}", origin.place, error.what());
  }
}

}  // namespace lockstep
