#include "pipeline/arguments.h"

#include "pipeline/injector.h"

namespace lockstep {

Value Argument::resolve(const State& state, int64_t step) const {
  if (const auto* key = std::get_if<std::string>(&source_)) return state.at(*key);
  if (const auto* scalar = std::get_if<Scalar>(&source_)) return scalar->at(step);
  if (const auto* constant = std::get_if<Value>(&source_)) return *constant;
  Values items;
  for (const Argument& item : std::get<std::vector<Argument>>(source_))
    items.push_back(item.resolve(state, step));
  if (!dict_keys_) return items;
  Value::Dict dict;
  for (const std::string& key : *dict_keys_) dict.emplace_back(key, items[dict.size()]);
  return dict;
}

std::vector<std::string> Argument::keys() const {
  if (const auto* key = std::get_if<std::string>(&source_)) return {*key};
  std::vector<std::string> all;
  if (const auto* items = std::get_if<std::vector<Argument>>(&source_)) {
    for (const Argument& item : *items) all = concat_keys(std::move(all), item.keys());
  }
  return all;
}

void Argument::read(Node& node, const Place& place) {
  auto* table = node.as<Node::Table>();
  const std::string only_key = table != nullptr && table->size() == 1 ? table->front().key : "";
  dict_keys_.reset();
  if (only_key == "string") {
    std::string literal;
    read_option(table->front().value, place.child(only_key), literal);
    source_.emplace<Value>(std::move(literal));
  } else if (only_key == "dict") {
    auto* entries = table->front().value.as<Node::Table>();
    if (entries == nullptr) fail_type(table->front().value, "{ dict = { NAME = ARGUMENT, ... } }");
    auto& items = source_.emplace<std::vector<Argument>>();
    dict_keys_.emplace();
    for (auto& [key, item] : *entries) {
      dict_keys_->push_back(key);
      read_option(item, place.child(only_key).child(key), items.emplace_back());
    }
  } else if (table != nullptr && node.find("type") == nullptr) {
    fail_input(
        "needs a 'type' to be a schedule; write a dict as {{ dict = {{ NAME = ARGUMENT, ... }} }}, "
        "and a string as {{ string = \"TEXT\" }}");
  } else if (const auto* text = node.as<std::string>()) {
    if (*text == "None") {
      source_.emplace<Value>();
    } else {
      source_.emplace<std::string>(*text);
    }
  } else if (const auto* flag = node.as<bool>()) {
    source_.emplace<Value>(*flag);
  } else if (const auto* integer = node.as<int64_t>()) {
    source_.emplace<Value>(*integer);
  } else if (node.as<Node::Array>() != nullptr) {
    read_option(node, place, source_.emplace<std::vector<Argument>>());
  } else {
    source_.emplace<Scalar>().read(node, place);
  }
}

std::optional<Node> Argument::show() const {
  const auto* constant = std::get_if<Value>(&source_);
  if (constant == nullptr || !constant->is_number()) return std::nullopt;
  return Node(constant->number());
}

std::map<std::string, Value> CallArguments::keywords(const State& state, int64_t step) const {
  std::map<std::string, Value> values;
  for (const auto& [name, argument] : keywords_) values[name] = argument.resolve(state, step);
  return values;
}

std::vector<std::string> CallArguments::keys() const {
  std::vector<std::string> all = positional_.keys();
  for (const auto& [name, argument] : keywords_) all = concat_keys(std::move(all), argument.keys());
  return all;
}

void CallArguments::read(Node& node, const Place& place) {
  const auto* table = node.as<Node::Table>();
  const bool is_one_argument =
      table != nullptr && (node.find("type") != nullptr ||
                           (table->size() == 1 && (node.find("dict") || node.find("string"))));
  if (table == nullptr || is_one_argument) return positional_.read(node, place);
  read_option(node, place, keywords_);
}

}  // namespace lockstep
