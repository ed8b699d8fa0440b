#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "config/options.h"

namespace lockstep {

/// How a column of the store is read: "text", or a table such as { type = "classes", separator =
/// "," }.
struct FieldOption {
  enum class Type : uint8_t { kText, kClass, kClasses, kNumber };

  std::string type_text;
  std::vector<std::string> column;  ///< Its titles in the stores, if they are not the field's name.
  std::string separator;
  std::vector<std::string> names;  ///< The classes by number; empty for all that occur, by name.

  Type type() const;
  bool has_classes() const { return type() == Type::kClass || type() == Type::kClasses; }
  static std::string type_name() { return "type or table"; }
  void read(Node& node, const Place& place);
  void declare(Options& options);
  void validate() const;
};

}  // namespace lockstep
