#include "recipe/source.h"

#include <algorithm>
#include <set>

#include "config/code.h"
#include "config/options.h"
#include "core/file_system.h"
#include "core/host.h"
#include "core/text.h"
#include "recipe/overrides.h"
#include "store/table/text_file.h"

namespace lockstep {
namespace {

fs::path find_recipe(const fs::path& name, const fs::path& folder) {
  if (fs::path file = folder / name; type_of_path(file) == fs::file_type::regular) return file;
  if (!name.has_parent_path()) {
    const fs::path shipped = shipped_recipes_folder() / name;
    for (const fs::path& file : {shipped, fs::path(shipped.string() + ".toml")}) {
      if (type_of_path(file) == fs::file_type::regular) return file;
    }
  }
  fail_input("there is no recipe file {}, and no shipped recipe of that name; {}",
             (folder / name).string(), suggest(name.stem().string(), shipped_recipe_names()));
}

Node read_with_bases(const fs::path& file, std::vector<fs::path> chain);

// Lays `tree`, which was found in `folder`, over the recipes that it extends.
Node add_bases(Node tree, const fs::path& folder, std::vector<fs::path> chain) {
  const Node* extends = tree.find("extends");
  if (extends == nullptr) return tree;

  fs::path base_file;
  try {
    if (extends->as<std::string>() == nullptr) fail_type(*extends, "a file or a recipe's name");
    base_file = find_recipe(*extends->as<std::string>(), folder);
    const auto repeat = std::ranges::find(chain, fs::canonical(base_file));
    if (repeat != chain.end()) {
      std::string cycle;
      for (auto link = repeat; link != chain.end(); ++link) {
        cycle += link->filename().string() + " extends ";
      }
      fail_input("a cycle: {}{}", cycle, repeat->filename().string());
    }
  } catch (const InputError& error) {
    fail_input("{}: extends: {}", extends->origin.place, error.what());
  }
  Node base = read_with_bases(base_file, std::move(chain));
  tree.erase("extends");
  merge_recipes(base, std::move(tree));
  return base;
}

// `chain` holds the files that extend this one.
Node read_with_bases(const fs::path& file, std::vector<fs::path> chain) {
  chain.push_back(fs::canonical(file));
  return add_bases(
      parse_toml(read_text_file(file), file.string(), fs::absolute(file).parent_path()),
      file.parent_path(), std::move(chain));
}

struct SharedTables {
  Node tables;
  std::set<std::string> used;
  Problems problems;

  void expand(Node& node) {
    if (auto* items = node.as<Node::Array>()) {
      for (Node& item : *items) expand(item);
    }
    if (node.as<Node::Table>() == nullptr) return;
    const Node* type = node.find("type");
    const bool is_python = type != nullptr && type->text() == "\"python\"";
    for (auto& entry : *node.as<Node::Table>()) {
      if (!is_python || entry.key != "args") expand(entry.value);
    }
    if (const Node* found = node.find("use")) {
      const Node use = *found;
      node.erase("use");
      Place{problems, "use"}.guard(use, [&] { copy_into(node, use); });
    }
  }

  void copy_into(Node& table, const Node& use) {
    const auto* name = use.as<std::string>();
    if (name == nullptr) fail_type(use, "the name of a [shared] table");
    const Node* shared = tables.find(*name);
    if (shared == nullptr || shared->as<Node::Table>() == nullptr) {
      std::vector<std::string> names;
      for (const auto& entry : *tables.as<Node::Table>()) names.push_back(entry.key);
      fail_input("there is no table [shared.{}]; {}", *name, suggest(*name, names));
    }
    used.insert(*name);
    for (const auto& [key, value] : *shared->as<Node::Table>()) {
      if (table.find(key) == nullptr) table.set(key, value);
    }
  }
};

void expand_shared_tables(Node& tree) {
  SharedTables shared;
  if (const Node* tables = tree.find("shared"); tables && tables->as<Node::Table>() != nullptr) {
    shared.tables = *tables;
    tree.erase("shared");
  }
  shared.expand(tree);
  shared.problems.throw_if_any();
  for (const auto& [name, table] : *shared.tables.as<Node::Table>()) {
    if (shared.used.contains(name)) continue;
    fail_input("{}: shared.{}: no table says use = \"{}\", so this would have no effect",
               table.origin.place, name, name);
  }
}

}  // namespace

fs::path shipped_recipes_folder() {
  const fs::path prefix = fs::weakly_canonical(program_file()).parent_path().parent_path();
  const fs::path installed = prefix / "share" / "lockstep" / "configs";
  return fs::exists(installed) ? installed : prefix.parent_path() / "configs";
}

std::vector<std::string> shipped_recipe_names() {
  std::vector<std::string> names;
  std::error_code none_shipped;
  for (const auto& entry : fs::directory_iterator(shipped_recipes_folder(), none_shipped)) {
    if (entry.path().extension() == ".toml") names.push_back(entry.path().stem());
  }
  std::ranges::sort(names);
  return names;
}

Node load_recipe_tree(const fs::path& recipe, const std::vector<std::string>& overrides) {
  return complete_recipe_tree(read_with_bases(find_recipe(recipe, {}), {}), overrides);
}

Node complete_recipe_tree(Node tree, const std::vector<std::string>& overrides) {
  tree = add_bases(std::move(tree), {}, {});
  for (const std::string& assignment : overrides) apply_override(tree, assignment);
  expand_shared_tables(tree);
  locate_code(tree);
  return tree;
}

}  // namespace lockstep
