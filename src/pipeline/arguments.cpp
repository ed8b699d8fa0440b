#include "pipeline/arguments.h"

namespace lockstep {
namespace {

Values resolve_arguments(const std::vector<Argument>& items, const State& state, int64_t step) {
  Values values;
  for (const Argument& item : items) values.push_back(item.resolve(state, step));
  return values;
}

std::vector<std::string> keys_of_arguments(const std::vector<Argument>& items) {
  std::vector<std::string> keys;
  for (const Argument& item : items) {
    for (std::string& key : item.keys()) keys.push_back(std::move(key));
  }
  return keys;
}

}  // namespace

Value Argument::resolve(const State& state, int64_t step) const {
  if (const auto* key = std::get_if<std::string>(&source_)) return state.at(*key);
  if (const auto* scalar = std::get_if<Scalar>(&source_)) return scalar->at(step);
  if (const auto* constant = std::get_if<Value>(&source_)) return *constant;
  return resolve_arguments(std::get<std::vector<Argument>>(source_), state, step);
}

std::vector<std::string> Argument::keys() const {
  if (const auto* key = std::get_if<std::string>(&source_)) return {*key};
  const auto* items = std::get_if<std::vector<Argument>>(&source_);
  return items != nullptr ? keys_of_arguments(*items) : std::vector<std::string>();
}

void Argument::read(Node& node, const Place& place) {
  if (const auto* text = node.as<std::string>()) {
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

Values Arguments::resolve(const State& state, int64_t step) const {
  return resolve_arguments(items_, state, step);
}

Values Arguments::spread(const State& state, int64_t step) const {
  Values values = resolve(state, step);
  if (lone_ && values.front().is_list()) return values.front().list();
  return values;
}

std::vector<std::string> Arguments::keys() const {
  return keys_of_arguments(items_);
}

void Arguments::read(Node& node, const Place& place) {
  lone_ = node.as<Node::Array>() == nullptr;
  read_option(node, place, items_);
}

}  // namespace lockstep
