#pragma once

#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "pipeline/scalar.h"
#include "pipeline/state.h"

namespace lockstep {

/// An option that stands for one value. The string "None" is none, and any other string a key of
/// the state. A number or a boolean is itself, and `{ string = "text" }` is that text. A list, or
/// `{ dict = { name = ... } }`, holds further arguments. Any other table is a schedule.
class Argument {
 public:
  Argument() = default;  ///< The default argument is none.
  explicit Argument(double number) : source_(Value(number)) {}

  Value resolve(const State& state, int64_t step) const;
  /// Lists the state keys that `resolve` reads, in order.
  std::vector<std::string> keys() const;

  static std::string type_name() { return "key, constant or schedule"; }
  void read(Node& node, const Place& place);
  std::optional<Node> show() const;

 protected:
  std::variant<Value, std::string, Scalar, std::vector<Argument>> source_;
  std::optional<std::vector<std::string>> dict_keys_;  // If set, they name the items of `source_`.
};

/// An option that gives the positional arguments of a call: a list of `Argument`s, or a lone one.
class Arguments : private Argument {
 public:
  Arguments() { source_.emplace<std::vector<Argument>>(); }

  Values resolve(const State& state, int64_t step) const {
    return Argument::resolve(state, step).list();
  }
  using Argument::keys;

  static std::string type_name() { return "list of keys or constants"; }
  void read(Node& node, const Place& place) {
    read_option(node, place, std::get<std::vector<Argument>>(source_));
  }
};

/// The option `in` of a call: `Arguments`, or a table of them by keyword.
class CallArguments {
 public:
  static constexpr const char* kDoc = "Its arguments: a list by position, or a table by keyword.";

  Values positional(const State& state, int64_t step) const {
    return positional_.resolve(state, step);
  }
  std::map<std::string, Value> keywords(const State& state, int64_t step) const;
  std::vector<std::string> keys() const;

  static std::string type_name() { return "list or table of keys or constants"; }
  void read(Node& node, const Place& place);

 private:
  Arguments positional_;
  std::map<std::string, Argument> keywords_;
};

}  // namespace lockstep
