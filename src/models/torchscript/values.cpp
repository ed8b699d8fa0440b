#include "models/torchscript/values.h"

#include <ATen/core/jit_type.h>
#include <ATen/ops/scalar_tensor.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "core/error.h"
#include "core/text.h"

namespace lockstep {
namespace {

// Converts one argument to the type that the method declares, or gives nothing if it does not fit.
// Wherever a container is declared, a lone value counts as a list of one.
struct ScriptConverter {
  using Result = std::optional<c10::IValue>;

  const std::vector<std::string>* keys;  // The argument's `dict_keys`, or null if it has none.
  at::Device device;

  Result operator()(const Value& value, const c10::TypePtr& type) const {
    if (value.is_none())
      return c10::NoneType::get()->isSubtypeOf(*type) ? Result(c10::IValue()) : std::nullopt;
    if (const auto* optional = type->castRaw<c10::OptionalType>())
      return (*this)(value, optional->getElementType());
    if (type->kind() == c10::TypeKind::UnionType) return one_of(value, type->containedTypes());
    if (const auto* list = type->castRaw<c10::ListType>())
      return to_list(value, list->getElementType());
    if (const auto* dict = type->castRaw<c10::DictType>()) return to_dict(value, *dict);
    if (const auto tuple = type->cast<c10::TupleType>()) return to_tuple(value, tuple);
    if (value.is_list() || value.is_dict()) return std::nullopt;
    if (!value.is_string()) return to_single(value, type->kind());
    return c10::StringType::get()->isSubtypeOf(*type) ? Result(c10::IValue(value.string()))
                                                      : std::nullopt;
  }

  Result to_single(const Value& value, c10::TypeKind kind) const {
    const bool any = kind == c10::TypeKind::AnyType;
    if (value.is_tensor() && (any || kind == c10::TypeKind::TensorType)) {
      // A method may change its arguments in place, but the engine may pass the same data again.
      return value.tensor().requires_grad() ? value.tensor() : value.tensor().clone();
    }
    if (value.is_tensor() && value.tensor().numel() != 1) return std::nullopt;
    at::Scalar number = scalar_of(value);
    const bool whole = number.isIntegral(/*includeBool=*/false);
    if (any || kind == c10::TypeKind::NumberType) return number;
    if (kind == c10::TypeKind::BoolType && number.isBoolean()) return number.toBool();
    if (kind == c10::TypeKind::IntType && whole) return number.toLong();
    if (kind == c10::TypeKind::FloatType && !number.isBoolean()) return number.toDouble();
    if (kind != c10::TypeKind::TensorType) return std::nullopt;
    // TorchScript takes an argument with no annotation for a tensor.
    const at::ScalarType type = number.isFloatingPoint() ? at::kFloat : number.type();
    return at::scalar_tensor(number, at::device(device).dtype(type));
  }

  static at::Scalar scalar_of(const Value& value) {
    if (value.is_tensor()) return value.tensor().item();
    if (value.is_flag()) return value.flag();
    return value.is_integer() ? at::Scalar(value.integer()) : at::Scalar(value.number());
  }

  // Of a union's types, this prefers the one that leaves the value as it is.
  Result one_of(const Value& value, at::ArrayRef<c10::TypePtr> choices) const {
    Result plain = (*this)(value, c10::AnyType::get());
    for (const c10::TypePtr& choice : choices) {
      if (plain && plain->type()->isSubtypeOf(*choice)) return plain;
      if (!value.is_dict() || choice->kind() != c10::TypeKind::DictType) continue;
      if (Result dict = (*this)(value, choice)) return dict;
    }
    for (const c10::TypePtr& choice : choices) {
      if (Result converted = (*this)(value, choice)) return converted;
    }
    return std::nullopt;
  }

  // Puts the values of a dict in the order of `names` if those are its keys. Otherwise the items
  // keep their own order.
  static Values items_by_name(const Value& value, const std::vector<std::string>& names) {
    if (!value.is_dict() || value.dict().size() != names.size()) return value.items();
    Values items;
    for (const std::string& name : names) {
      const auto found = std::ranges::find(value.dict(), name, &Value::Dict::value_type::first);
      if (found == value.dict().end()) return value.items();
      items.push_back(found->second);
    }
    return items;
  }

  Result to_list(const Value& value, const c10::TypePtr& element) const {
    c10::impl::GenericList list(element);
    for (const Value& item : value.items()) {
      Result converted = (*this)(item, element);
      if (!converted) return std::nullopt;
      list.push_back(std::move(*converted));
    }
    return list;
  }

  Result to_tuple(const Value& value, const c10::TupleTypePtr& type) const {
    std::vector<std::string> fields;
    if (const auto& schema = type->schema()) {
      for (const c10::Argument& field : schema->arguments()) fields.push_back(field.name());
    }
    const Values items = items_by_name(value, fields);
    if (items.size() != type->elements().size()) return std::nullopt;
    std::vector<c10::IValue> elements;
    for (size_t i = 0; i < items.size(); ++i) {
      Result converted = (*this)(items[i], type->elements()[i]);
      if (!converted) return std::nullopt;
      elements.push_back(std::move(*converted));
    }
    if (type->name()) return c10::ivalue::Tuple::createNamed(std::move(elements), type);
    return c10::ivalue::Tuple::create(std::move(elements));
  }

  Result to_dict(const Value& value, const c10::DictType& type) const {
    std::vector<std::string> names = keys != nullptr ? *keys : std::vector<std::string>();
    // A dict keeps its own keys, unless `dict_keys` has one for each of its values.
    if (value.is_dict() && value.dict().size() != names.size()) {
      names.clear();
      for (const auto& [name, item] : value.dict()) names.push_back(name);
    }
    const Values items = items_by_name(value, names);
    if (names.size() != items.size() || type.getKeyType()->kind() != c10::TypeKind::StringType)
      return std::nullopt;
    c10::impl::GenericDict dict(type.getKeyType(), type.getValueType());
    for (size_t i = 0; i < items.size(); ++i) {
      Result converted = (*this)(items[i], type.getValueType());
      if (!converted) return std::nullopt;
      dict.insert(names[i], std::move(*converted));
    }
    return dict;
  }
};

std::string signature_of(const c10::FunctionSchema& method) {
  std::vector<std::string> parts;
  for (const c10::Argument& argument : at::ArrayRef(method.arguments()).slice(1)) {
    parts.push_back(fmt::format("{}: {}{}", argument.name(), argument.type()->annotation_str(),
                                argument.default_value() ? " = ..." : ""));
  }
  return fmt::format("{}({})", method.name(), fmt::join(parts, ", "));
}

std::string advice_on(const c10::Argument& argument) {
  const std::string type = argument.type()->annotation_str();
  if (type.find("Dict[str") != std::string::npos) {
    return fmt::format(
        "; pass {{ dict = {{ NAME = \"KEY\", ... }} }}, or pass a list and give the network a key "
        "for each item: dict_keys.{} = [...]",
        argument.name());
  }
  return type == "str" || type == "Optional[str]" ? R"(; pass a string as { string = "TEXT" })"
                                                  : "";
}

using ScriptItems = std::vector<std::pair<std::string, c10::IValue>>;

bool has_names(const c10::IValue& value) {
  return value.isGenericDict() || (value.isTuple() && value.toTupleRef().type()->schema());
}

// Lists the items of a container, under their names or else their positions.
ScriptItems script_items(const c10::IValue& value) {
  ScriptItems items;
  if (value.isGenericDict()) {
    for (const auto& entry : value.toGenericDict()) {
      const c10::IValue& key = entry.key();
      items.emplace_back(key.isString() ? key.toStringRef() : c10::str(key), entry.value());
    }
  } else if (value.isTuple()) {
    const auto fields = value.toTupleRef().type()->schema();
    for (const c10::IValue& item : value.toTupleRef().elements()) {
      const size_t i = items.size();
      items.emplace_back(fields ? fields->arguments()[i].name() : std::to_string(i), item);
    }
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef())
      items.emplace_back(std::to_string(items.size()), item);
  }
  return items;
}

// A dict's key may hold dots itself, as a layer's name does, so a whole match comes first.
std::optional<c10::IValue> find_result(const c10::IValue& value, std::string_view path) {
  if (path == "*") return value;
  const ScriptItems items = script_items(value);
  for (const auto& [name, item] : items) {
    if (name == path) return item;
  }
  for (const auto& [name, item] : items) {
    if (!path.starts_with(name + '.')) continue;
    if (auto found = find_result(item, path.substr(name.size() + 1))) return found;
  }
  return std::nullopt;
}

void list_result_names(const c10::IValue& value, const std::string& prefix,
                       std::vector<std::string>& names) {
  for (const auto& [name, item] : script_items(value)) {
    names.push_back(prefix + name);
    if (has_names(item)) list_result_names(item, prefix + name + '.', names);
  }
}

[[noreturn]] void fail_missing_result(const c10::IValue& returned, const std::string& name) {
  std::vector<std::string> names;
  list_result_names(returned, "", names);
  if (names.empty()) {
    fail_input("'out' asks for the result '{}', but the method returns a {} with no named results",
               name, returned.type()->annotation_str());
  }
  const std::string nearest = nearest_name(name, names);
  fail_input(
      "'out' asks for the result '{}', but the method's results are {}; name those, or rename one "
      "with out = {{ KEY = \"{}\" }}",
      name, printable(fmt::format("'{}'", fmt::join(names, "', '"))),
      printable(nearest.empty() ? names.front() : nearest));
}

Value from_script(const c10::IValue& value) {
  if (value.isNone()) return {};
  if (value.isTensor()) return value.toTensor().defined() ? Value(value.toTensor()) : Value();
  if (value.isBool()) return value.toBool();
  if (value.isInt()) return value.toInt();
  if (value.isDouble()) return value.toDouble();
  if (value.isString()) return value.toStringRef();
  if (!value.isTuple() && !value.isList() && !value.isGenericDict()) {
    fail_input(
        "the method returns a {}, but may return only tensors, numbers, strings and None, and "
        "tuples, lists and dicts of those",
        value.type()->annotation_str());
  }
  Value::Dict items;
  for (const auto& [name, item] : script_items(value)) items.emplace_back(name, from_script(item));
  const Value dict = std::move(items);
  const bool has_string_keys =
      value.isGenericDict() && value.toGenericDict().keyType()->kind() == c10::TypeKind::StringType;
  return has_string_keys ? dict : Value(dict.items());
}

}  // namespace

std::vector<c10::IValue> script_arguments(const c10::FunctionSchema& method, const Values& given,
                                          const DictKeys& keys, at::Device device) {
  const auto declared = at::ArrayRef(method.arguments()).slice(1);
  if (given.size() > declared.size()) {
    fail_input("{} takes {} argument(s), but was given {}: {}", signature_of(method),
               declared.size(), given.size(), Value(given).describe());
  }
  std::vector<c10::IValue> arguments;
  for (const c10::Argument& argument : declared) {
    const Value value = arguments.size() < given.size() ? given[arguments.size()] : Value();
    const auto named = keys.find(argument.name());
    const ScriptConverter convert{named == keys.end() ? nullptr : &named->second, device};
    std::optional<c10::IValue> converted = value.is_none() && argument.default_value()
                                               ? argument.default_value()
                                               : convert(value, argument.type());
    if (!converted) {
      fail_input("{} was given {} for '{}'{}", signature_of(method),
                 value.is_none() ? "nothing" : value.describe(), argument.name(),
                 advice_on(argument));
    }
    arguments.push_back(std::move(*converted));
  }
  return arguments;
}

Values script_results(const c10::IValue& returned, const ResultChoice& choice) {
  if (choice.names.empty() || !(choice.always_by_name || has_names(returned)))
    return from_script(returned).items();
  Values results;
  for (const std::string& name : choice.names) {
    const std::optional<c10::IValue> found = find_result(returned, name);
    if (!found) fail_missing_result(returned, name);
    results.push_back(from_script(*found));
  }
  return results;
}

}  // namespace lockstep
