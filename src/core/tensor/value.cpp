#include "core/tensor/value.h"

#include <fmt/ranges.h>

#include "core/error.h"

namespace lockstep {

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

std::vector<at::Tensor> Value::tensors() const {
  if (is_tensor()) return {tensor()};
  std::vector<at::Tensor> all;
  if (!is_list()) return all;
  for (const Value& item : list()) {
    for (at::Tensor& tensor : item.tensors()) all.push_back(std::move(tensor));
  }
  return all;
}

Value Value::detached() const {
  if (is_tensor()) return tensor().detach();
  if (!is_list()) return *this;
  Values items;
  for (const Value& item : list()) items.push_back(item.detached());
  return items;
}

std::string Value::describe() const {
  if (is_none()) return "none";
  if (is_flag()) return flag() ? "true" : "false";
  if (is_number()) return fmt::format("{}", number());
  if (is_tensor()) {
    return fmt::format("{} {}", c10::getDtypeNames(tensor().scalar_type()).first,
                       format_shape(tensor().sizes()));
  }
  std::vector<std::string> parts;
  for (const Value& item : list()) parts.push_back(item.describe());
  return fmt::format("({})", fmt::join(parts, ", "));
}

std::string format_shape(at::IntArrayRef shape) {
  return fmt::format("[{}]", fmt::join(shape, ", "));
}

}  // namespace lockstep
