// The only file that sees toml++: everything else works on `Node`.
#define TOML_MAX_NESTED_VALUES 64
#include <toml++/toml.h>

#include <algorithm>

#include "core/error.h"
#include "core/node.h"

namespace lockstep {
namespace {

Node convert_toml(const toml::node& source, const Origin& file, int depth) {
  Origin origin{fmt::format("{}:{}", file.place, source.source().begin.line), file.folder};
  if (depth > TOML_MAX_NESTED_VALUES) {
    fail_input("{}: tables may nest at most {} deep", origin.place, TOML_MAX_NESTED_VALUES);
  }
  if (const auto* table = source.as_table()) {
    std::vector<std::pair<const toml::key*, const toml::node*>> written;
    for (const auto& [key, value] : *table) written.emplace_back(&key, &value);
    std::ranges::sort(written, [](const auto& a, const auto& b) {
      return a.first->source().begin < b.first->source().begin;
    });
    Node::Table entries;
    for (const auto& [key, value] : written) {
      entries.emplace_back(std::string(key->str()), convert_toml(*value, file, depth + 1));
    }
    return Node(std::move(entries), origin);
  }
  if (const auto* array = source.as_array()) {
    Node::Array items;
    for (const auto& item : *array) items.push_back(convert_toml(item, file, depth + 1));
    return Node(std::move(items), origin);
  }
  if (const auto* flag = source.as_boolean()) return Node(flag->get(), origin);
  if (const auto* integer = source.as_integer()) return Node(integer->get(), origin);
  if (const auto* number = source.as_floating_point()) return Node(number->get(), origin);
  if (const auto* text = source.as_string()) return Node(text->get(), origin);
  fail_input("{}: no option takes a TOML date or time; put the value in quotes", origin.place);
}

}  // namespace

Node parse_toml(std::string_view text, const std::string& name,
                const std::filesystem::path& folder) {
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) {
    fail_input("{}:1: the file is UTF-16; save it as UTF-8", name);
  }
  try {
    return convert_toml(toml::parse(text), {name, folder}, 0);
  } catch (const toml::parse_error& error) {
    fail_input("{}:{}: not valid TOML: {}", name, error.source().begin.line, error.description());
  }
}

}  // namespace lockstep
