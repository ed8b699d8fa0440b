#include "core/tensor/value.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/error.h"
#include "core/tensor/map_tensors.h"
#include "core/text.h"

namespace lockstep {
namespace {

void append_tensors(const Value& value, std::vector<at::Tensor>& all) {
  if (value.is_tensor()) {
    all.push_back(value.tensor());
  } else if (value.is_list()) {
    for (const Value& item : value.list()) append_tensors(item, all);
  } else if (value.is_dict()) {
    for (const auto& [key, item] : value.dict()) append_tensors(item, all);
  }
}

}  // namespace

const at::Tensor& Value::tensor() const {
  if (!is_tensor()) fail_input("expected a tensor, but found {}", describe());
  return std::get<at::Tensor>(data_);
}

bool Value::flag() const {
  if (!is_flag()) fail_input("expected true or false, but found {}", describe());
  return std::get<bool>(data_);
}

int64_t Value::integer() const {
  if (!is_integer()) fail_input("expected a whole number, but found {}", describe());
  return std::get<int64_t>(data_);
}

double Value::number() const {
  if (!is_number()) fail_input("expected a number, but found {}", describe());
  return is_integer() ? static_cast<double>(integer()) : std::get<double>(data_);
}

const Values& Value::list() const {
  if (!is_list()) fail_input("expected a list, but found {}", describe());
  return std::get<Values>(data_);
}

const Value::Dict& Value::dict() const {
  if (!is_dict()) fail_input("expected a dict, but found {}", describe());
  return std::get<Dict>(data_);
}

const std::string& Value::string() const {
  if (!is_string()) fail_input("expected a string, but found {}", describe());
  return std::get<std::string>(data_);
}

Values Value::items() const {
  if (!is_dict()) return is_list() ? list() : Values{*this};
  Values values;
  for (const auto& [key, item] : dict()) values.push_back(item);
  return values;
}

std::vector<at::Tensor> Value::tensors() const {
  std::vector<at::Tensor> all;
  append_tensors(*this, all);
  return all;
}

Value Value::detached() const {
  return map_value(*this, [](const at::Tensor& x) { return x.detach(); });
}

std::string Value::describe() const {
  if (is_none()) return "none";
  if (is_flag()) return flag() ? "true" : "false";
  if (is_number()) return fmt::format("{}", number());
  if (is_string()) return fmt::format("'{}'", printable(string()));
  if (is_tensor()) {
    return fmt::format("{} {}", c10::getDtypeNames(tensor().scalar_type()).first,
                       format_shape(tensor().sizes()));
  }
  std::vector<std::string> parts;
  if (is_dict()) {
    for (const auto& [key, item] : dict())
      parts.push_back(fmt::format("'{}': {}", printable(key), item.describe()));
    return fmt::format("{{{}}}", fmt::join(parts, ", "));
  }
  if (list().size() > 1 && std::ranges::all_of(list(), &Value::is_string))
    return fmt::format("text [{}]", list().size());
  for (const Value& item : list()) parts.push_back(item.describe());
  return fmt::format("({})", fmt::join(parts, ", "));
}

NamedTensors named_tensors(const Value& dict) {
  NamedTensors all;
  for (const auto& [name, item] : dict.dict()) all.push_back({name, item.tensor()});
  return all;
}

std::string format_shape(at::IntArrayRef shape) {
  return fmt::format("[{}]", fmt::join(shape, ", "));
}

}  // namespace lockstep
