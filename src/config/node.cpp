#include "config/node.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <utility>

#include "core/error.h"

namespace lockstep {
namespace {

std::string toml_string(std::string_view text) {
  std::string result = "\"";
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    if (c == '"' || c == '\\') result += '\\';
    result += byte < 0x20 || byte == 0x7f ? fmt::format("\\u{:04x}", byte) : std::string(1, c);
  }
  return result + '"';
}

std::string toml_key(const std::string& key) {
  const bool bare = !key.empty() && std::ranges::all_of(key, [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '_' || c == '-';
  });
  return bare ? key : toml_string(key);
}

bool is_table_list(const Node& node) {
  const auto* array = node.as<Node::Array>();
  return array != nullptr && !array->empty() &&
         std::ranges::all_of(*array, [](const Node& n) { return n.as<Node::Table>() != nullptr; });
}

// Tables get a [header] down to this depth and are inline below it, as people write recipes.
constexpr int kHeaderDepth = 2;

void write_section(const Node& table, const std::string& path, int depth, std::string& out) {
  const auto gets_header = [depth](const Node& node) {
    return (depth < kHeaderDepth && node.as<Node::Table>() != nullptr) ||
           (depth == 0 && is_table_list(node));
  };
  const auto& entries = std::get<Node::Table>(table.data);
  for (const auto& [key, value] : entries) {
    if (value.is_default || gets_header(value)) continue;
    out += toml_key(key) + " = ";
    if (!is_table_list(value)) {
      out += value.text() + '\n';
      continue;
    }
    out += "[\n";
    for (const Node& item : std::get<Node::Array>(value.data)) out += "  " + item.text() + ",\n";
    out += "]\n";
  }
  for (const auto& [key, value] : entries) {
    if (value.is_default || !gets_header(value)) continue;
    const std::string name = path + toml_key(key);
    if (const auto* items = value.as<Node::Array>()) {
      for (const Node& item : *items) {
        out += "\n[[" + name + "]]\n";
        write_section(item, name + '.', kHeaderDepth, out);
      }
      continue;
    }
    std::string body;
    write_section(value, name + '.', depth + 1, body);
    out += body.starts_with("\n[") ? body : fmt::format("\n[{}]\n{}", name, body);
  }
}

}  // namespace

Node::Node() = default;

Node::Node(Data value, Origin where) : data(std::move(value)), origin(std::move(where)) {}

const Node* Node::find(std::string_view key) const {
  const auto* table = as<Table>();
  if (table == nullptr) return nullptr;
  const auto found = std::ranges::find(*table, key, &Entry::key);
  return found == table->end() ? nullptr : &found->value;
}

Node* Node::find(std::string_view key) {
  return const_cast<Node*>(std::as_const(*this).find(key));
}

Node& Node::set(std::string_view key, Node value) {
  if (Node* old = find(key)) return *old = std::move(value);
  return std::get<Table>(data).emplace_back(std::string(key), std::move(value)).value;
}

void Node::erase(std::string_view key) {
  std::erase_if(std::get<Table>(data), [key](const Entry& entry) { return entry.key == key; });
}

std::string Node::text() const {
  if (const auto* flag = as<bool>()) return *flag ? "true" : "false";
  if (const auto* integer = as<int64_t>()) return std::to_string(*integer);
  if (const auto* string = as<std::string>()) return toml_string(*string);
  if (const auto* number = as<double>()) {
    const std::string digits = fmt::format("{}", *number);
    return digits.find_first_of(".en") == std::string::npos ? digits + ".0" : digits;
  }
  std::vector<std::string> parts;
  if (const auto* array = as<Array>()) {
    for (const Node& item : *array) parts.push_back(item.text());
    return fmt::format("[{}]", fmt::join(parts, ", "));
  }
  for (const auto& [key, value] : std::get<Table>(data)) {
    if (!value.is_default) parts.push_back(toml_key(key) + " = " + value.text());
  }
  return parts.empty() ? "{}" : fmt::format("{{ {} }}", fmt::join(parts, ", "));
}

std::string to_toml(const Node& table) {
  std::string out;
  write_section(table, "", 0, out);
  return out.starts_with('\n') ? out.substr(1) : out;
}

}  // namespace lockstep
