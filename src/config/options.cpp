#include "config/options.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstdlib>

#include "core/text.h"

namespace lockstep {

void Problems::throw_if_any() const {
  if (messages_.empty()) return;
  if (messages_.size() == 1) throw InputError(messages_.front());
  fail_input("{} problems:\n  {}", messages_.size(), fmt::join(messages_, "\n  "));
}

Place Place::child(std::string_view key) const {
  return {problems, path.empty() ? std::string(key) : fmt::format("{}.{}", path, key)};
}

void Place::report(const Node& node, std::string_view message) const {
  problems.add(
      fmt::format("{}: {}{}{}", node.origin.place, path, path.empty() ? "" : ": ", message));
}

void Place::guard(const Node& node, const std::function<void()>& action) const {
  try {
    action();
  } catch (const OptionError& error) {
    const Node* blamed = node.find(error.key);
    child(error.key).report(blamed != nullptr ? *blamed : node, error.what());
  } catch (const InputError& error) {
    report(node, error.what());
  }
}

Option& Option::required() {
  is_required = true;
  default_value.reset();
  return *this;
}

Option& Option::at_least(double bound) {
  lower = {bound, true};
  return *this;
}
Option& Option::above(double bound) {
  lower = {bound, false};
  return *this;
}
Option& Option::at_most(double bound) {
  upper = {bound, true};
  return *this;
}
Option& Option::below(double bound) {
  upper = {bound, false};
  return *this;
}
Option& Option::one_of(std::vector<std::string> names) {
  choices = std::move(names);
  return *this;
}
Option& Option::on_resume(OnResume rule) {
  resume_rule = rule;
  return *this;
}

std::string Option::rule() const {
  if (!choices.empty()) return fmt::format("one of \"{}\"", fmt::join(choices, "\", \""));
  std::vector<std::string> parts;
  if (lower)
    parts.push_back(fmt::format("{} {}", lower->included ? "at least" : "above", lower->value));
  if (upper)
    parts.push_back(fmt::format("{} {}", upper->included ? "at most" : "below", upper->value));
  return fmt::format("{}", fmt::join(parts, " and "));
}

void Option::check(const Node& value) const {
  if (const auto* items = value.as<Node::Array>()) {
    for (const Node& item : *items) check(item);
  } else if (const auto* text = value.as<std::string>()) {
    if (choices.empty() || std::ranges::find(choices, *text) != choices.end()) return;
    fail_input("must be {}, but is {}", rule(), value.text());
  } else if (value.as<int64_t>() != nullptr || value.as<double>() != nullptr) {
    const double n = value.as<double>() != nullptr ? *value.as<double>()
                                                   : static_cast<double>(*value.as<int64_t>());
    const bool low = lower && (lower->included ? n < lower->value : n <= lower->value);
    const bool high = upper && (upper->included ? n > upper->value : n >= upper->value);
    if (low || high) fail_input("must be {}, but is {}", rule(), value.text());
  }
}

Option& Options::add_untyped(std::string key, std::string doc, std::string type) {
  if (std::ranges::find(options_, key, &Option::key) != options_.end()) {
    fail("the option '{}' is declared twice", key);
  }
  Option& option = options_.emplace_back();
  option.key = std::move(key);
  option.doc = std::move(doc);
  option.type = std::move(type);
  return option;
}

void Options::read(Node& table, const Place& place, const std::function<void()>& validate) const {
  if (table.as<Node::Table>() == nullptr) fail_type(table, "a table");
  const size_t problems_before = place.problems.count();
  std::vector<std::string> keys;
  keys.reserve(options_.size());
  for (const Option& option : options_) keys.push_back(option.key);

  std::vector<std::string> misspelt;  // Reported as unknown, so not again as missing.
  for (const auto& [key, value] : *table.as<Node::Table>()) {
    if (std::ranges::find(keys, key) != keys.end()) continue;
    place.report(value, fmt::format("unknown key '{}'; {}", key, suggest(key, keys)));
    misspelt.push_back(nearest_name(key, keys));
  }
  for (const Option& option : options_) {
    Node* value = table.find(option.key);
    if (value == nullptr && option.default_value) {
      value = &table.set(option.key, *option.default_value);
      value->origin = table.origin;
      value->is_default = true;
    }
    const bool excused = std::ranges::find(misspelt, option.key) != misspelt.end();
    if (value == nullptr) {
      if (option.is_required && !excused) {
        place.report(table, fmt::format("'{}' is missing. {}", option.key, option.doc));
      }
      continue;
    }
    if (option.resume_rule != OnResume::kInherit) value->on_resume = option.resume_rule;
    if (value->is_default && (value->as<Node::Table>() == nullptr || excused)) continue;
    const Place inner = place.child(option.key);
    inner.guard(*value, [&] {
      option.read(*value, inner);
      option.check(*value);
    });
  }
  if (validate && place.problems.count() == problems_before) place.guard(table, validate);
}

void fail_type(const Node& node, std::string_view expected) {
  if (node.as<Node::Table>() != nullptr) fail_input("must be {}, but is a table", expected);
  const auto* text = node.as<std::string>();
  if (text == nullptr) fail_input("must be {}, but is {}", expected, node.text());
  char* end = nullptr;
  std::strtod(text->c_str(), &end);
  const bool quoted_value = (!text->empty() && *end == '\0') || *text == "true" || *text == "false";
  fail_input("must be {}, but is the string {}{}", expected, node.text(),
             quoted_value ? "; write it without quotes" : "");
}

std::string element_name(const Node& element, size_t index) {
  for (const char* key : {"name", "out", "key", "type"}) {
    const Node* value = element.find(key);
    if (value == nullptr) continue;
    if (const auto* list = value->as<Node::Array>(); list != nullptr && !list->empty()) {
      value = &list->front();
    }
    if (const auto* table = value->as<Node::Table>(); table != nullptr && !table->empty()) {
      return table->front().key;
    }
    if (const auto* text = value->as<std::string>()) return *text;
  }
  return std::to_string(index);
}

}  // namespace lockstep
