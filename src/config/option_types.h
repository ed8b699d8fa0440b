#pragma once

// The built-in option types. Include config/options.h, not this file.

#include "config/options.h"  // NOLINT(misc-header-include-cycle)

namespace lockstep {

#define LOCKSTEP_OPTION_TYPE(Type, text)                            \
  template <>                                                       \
  struct OptionType<Type> {                                         \
    using Value = Type;                                             \
    static std::string name() { return text; }                      \
    static void read(Node& node, const Place& place, Value& value); \
    static std::optional<Node> show(const Value& value);            \
  }
LOCKSTEP_OPTION_TYPE(bool, "boolean");
LOCKSTEP_OPTION_TYPE(int64_t, "integer");
LOCKSTEP_OPTION_TYPE(double, "number");
LOCKSTEP_OPTION_TYPE(std::string, "string");
LOCKSTEP_OPTION_TYPE(fs::path, "path");
LOCKSTEP_OPTION_TYPE(Duration, "duration");
LOCKSTEP_OPTION_TYPE(Node, "value");
#undef LOCKSTEP_OPTION_TYPE

template <class T>
concept DeclaresOptions = requires(T value, Options& options) { value.declare(options); };

/// Reads a table into a struct that declares its options, and validates it.
template <DeclaresOptions T>
void read_table(Node& node, const Place& place, T& value) {
  Options options;
  value.declare(options);
  options.read(node, place, [&] {
    if constexpr (requires { value.validate(); }) value.validate();
  });
}

/// A struct that also has `read` takes other forms beside its table, and calls `read_table` itself.
template <DeclaresOptions T>
struct OptionType<T> {
  static constexpr bool kReadsItself = requires { T::type_name(); };
  static std::string name() {
    if constexpr (kReadsItself) return T::type_name();
    return "table";
  }
  static void read(Node& node, const Place& place, T& value) {
    if constexpr (kReadsItself) {
      value.read(node, place);
    } else {
      read_table(node, place, value);
    }
  }
  /// An absent table is read as an empty one, which fills in its own defaults.
  static std::optional<Node> show(const T& value) {
    if constexpr (requires { value.show(); }) return value.show();
    return kReadsItself ? std::nullopt : std::optional(Node());
  }
  static std::deque<Option> nested() { return describe_options<T>(); }
};

/// Lets a container of tables be documented as its element is.
template <class T>
struct ContainerOption {
  static std::deque<Option> nested()
    requires requires { OptionType<T>::nested(); }
  {
    return OptionType<T>::nested();
  }
};

template <class T>
struct OptionType<std::optional<T>> : ContainerOption<T> {
  static std::string name() { return OptionType<T>::name(); }
  static void read(Node& node, const Place& place, std::optional<T>& value) {
    OptionType<T>::read(node, place, value.emplace());
  }
  static std::optional<Node> show(const std::optional<T>& value) {
    return value ? OptionType<T>::show(*value) : std::nullopt;
  }
};

/// A lone value is read as a list of one.
template <class T>
struct OptionType<std::vector<T>> : ContainerOption<T> {
  static std::string name() { return "list of " + OptionType<T>::name(); }
  static void read(Node& node, const Place& place, std::vector<T>& values) {
    values.clear();
    auto* items = node.as<Node::Array>();
    if (items == nullptr) return OptionType<T>::read(node, place, values.emplace_back());
    for (Node& item : *items) {
      const Place inner = place.child(element_name(item, values.size()));
      read_option(item, inner, values.emplace_back());
    }
  }
  static std::optional<Node> show(const std::vector<T>& values) {
    Node::Array items;
    for (const T& value : values) {
      if (auto item = OptionType<T>::show(value)) items.push_back(std::move(*item));
    }
    return Node(std::move(items));
  }
};

/// A map is read from a table whose keys the user chooses.
template <class T>
struct OptionType<std::map<std::string, T>> : ContainerOption<T> {
  static std::string name() { return "table of " + OptionType<T>::name(); }
  static void read(Node& node, const Place& place, std::map<std::string, T>& values) {
    auto* entries = node.as<Node::Table>();
    if (entries == nullptr) fail_type(node, "a table");
    values.clear();
    for (auto& [key, item] : *entries) read_option(item, place.child(key), values[key]);
  }
  static std::optional<Node> show(const std::map<std::string, T>& /*values*/) {
    return std::nullopt;
  }
};

}  // namespace lockstep
