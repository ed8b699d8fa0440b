#include "loader/field_option.h"

#include <algorithm>
#include <array>
#include <set>

#include "core/utf8.h"

namespace lockstep {
namespace {

// They are in the order of `FieldOption::Type`.
constexpr std::array<std::string_view, 4> kFieldTypes = {"text", "class", "classes", "number"};

}  // namespace

FieldOption::Type FieldOption::type() const {
  return static_cast<Type>(std::ranges::find(kFieldTypes, type_text) - kFieldTypes.begin());
}

void FieldOption::read(Node& node, const Place& place) {
  if (node.as<Node::Table>() != nullptr) return read_table(node, place, *this);
  OptionType<std::string>::read(node, place, type_text);
  Option().one_of({kFieldTypes.begin(), kFieldTypes.end()}).check(node);
}

void FieldOption::declare(Options& options) {
  options.add("type", type_text, "How the column's text is read.")
      .required()
      .one_of({kFieldTypes.begin(), kFieldTypes.end()});
  options.add("column", column,
              "The column's title, if it is not the field's name. Of several, each store gives the "
              "first that it has.");
  options.add("separator", separator, "What parts several classes that are not in a JSON list.");
  options
      .add("names", names,
           "The classes in the order of their numbers; by default all that occur, by name.")
      .on_resume(OnResume::kRefuse);
}

void FieldOption::validate() const {
  if (!separator.empty() && type() != Type::kClasses)
    fail_option("separator", "applies only to \"classes\"");
  if (!names.empty() && !has_classes()) fail_option("names", "applies only to classes");
  std::set<std::string> named;
  for (const std::string& name : names) {
    if (!named.insert(to_nfc(name)).second) fail_option("names", "has '{}' twice", name);
  }
}

}  // namespace lockstep
