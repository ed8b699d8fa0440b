#include "config/code.h"

namespace lockstep {
namespace {

std::string text_at(const Node& table, const std::string& key) {
  const Node* value = table.find(key);
  return value != nullptr && value->as<std::string>() != nullptr ? *value->as<std::string>() : "";
}

// Calls `visit` with each table that names code, and the key under which it does.
template <class Visit>
void visit_code(Node& node, const Visit& visit) {
  if (auto* items = node.as<Node::Array>()) {
    for (Node& item : *items) visit_code(item, visit);
  } else if (text_at(node, "type") == "python") {
    visit(node, node.find("function") != nullptr ? "function" : "factory");
  } else if (auto* entries = node.as<Node::Table>()) {
    for (auto& [key, value] : *entries) visit_code(value, visit);
    for (const char* key : {"transform", "validation_transform"}) {
      if (node.find("store") != nullptr && text_at(node, key).find(':') != std::string::npos)
        visit(node, key);
    }
  }
}

}  // namespace

Option& Code::declare(Options& options, const std::string& key, const std::string& doc) {
  Option& option = options.add(key, reference, doc + " It is MODULE:NAME or FILE.py:NAME.");
  options.add("args", arguments, "A table of its constant keyword arguments. \"None\" is None.");
  declare_code_folder(options, folder);
  return option;
}

void Code::validate(const std::string& key) const {
  const size_t colon = reference.rfind(':');
  if (colon == std::string::npos || colon == 0 || colon + 1 == reference.size()) {
    fail_option(key, "must be MODULE:NAME or FILE.py:NAME, such as \"task.py:build\", but is {}",
                Node(reference).text());
  }
  if (arguments && arguments->as<Node::Table>() == nullptr)
    fail_option("args", "must be a table of keyword arguments, but is {}", arguments->text());
}

std::string Code::text() const {
  Node table;
  table.set("reference", Node(reference));
  table.set("folder", Node(folder.string()));
  table.set("arguments", arguments.value_or(Node()));
  return table.text();
}

void declare_code_folder(Options& options, fs::path& folder) {
  options
      .add("code_folder", folder, "Where its code is sought first. By default beside the recipe.")
      .on_resume(OnResume::kFree);
}

void locate_code(Node& tree) {
  visit_code(tree, [](Node& table, const std::string& key) {
    const Node* reference = table.find(key);
    if (reference == nullptr || table.find("code_folder") != nullptr) return;
    table.set("code_folder", Node(std::string("."), reference->origin));
  });
}

std::vector<CodeUse> code_uses(Node tree) {
  std::vector<CodeUse> uses;
  visit_code(tree, [&](const Node& table, const std::string& key) {
    CodeUse& use = uses.emplace_back(table.origin.place, key,
                                     Code{text_at(table, key), text_at(table, "code_folder")});
    if (const Node* arguments = table.find("args")) use.code.arguments = *arguments;
  });
  return uses;
}

}  // namespace lockstep
