#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "pipeline/scalar.h"
#include "pipeline/state.h"

namespace lockstep {

/// An option that stands for one value. The string "None" is none, and any other string a key of
/// the state; a number or a boolean is itself; a table is a schedule; a list is a list of these.
class Argument {
 public:
  Argument() = default;  ///< None.
  explicit Argument(double number) : source_(Value(number)) {}

  Value resolve(const State& state, int64_t step) const;
  /// The state keys that it reads, in order.
  std::vector<std::string> keys() const;

  static std::string type_name() { return "key, constant or schedule"; }
  void read(Node& node, const Place& place);
  std::optional<Node> show() const;

 private:
  std::variant<Value, std::string, Scalar, std::vector<Argument>> source_;
};

/// An option that gives the positional arguments of a call: a list of `Argument`s, or a lone one.
class Arguments {
 public:
  /// One value for each that was written.
  Values resolve(const State& state, int64_t step) const;
  /// The same, except that a lone key, written without brackets, that holds a list gives its items.
  Values spread(const State& state, int64_t step) const;
  std::vector<std::string> keys() const;
  size_t size() const { return items_.size(); }

  static std::string type_name() { return "list of keys or constants"; }
  void read(Node& node, const Place& place);

 private:
  std::vector<Argument> items_;
  bool lone_ = false;
};

}  // namespace lockstep
