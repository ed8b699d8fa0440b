#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <utility>
#include <variant>
#include <vector>

namespace lockstep {

class Value;
using Values = std::vector<Value>;

/// What a state holds and a network takes or returns: a tensor, a number, a bool, a string, a list
/// or dict of values, or none. Copies share tensors. The wrong accessor throws `InputError`.
class Value {
 public:
  /// A dict's keys are distinct and keep the order of their insertion, as in Python.
  using Dict = std::vector<std::pair<std::string, Value>>;

  Value() = default;
  // NOLINTBEGIN(google-explicit-constructor)
  Value(at::Tensor tensor) : data_(std::move(tensor)) {}
  Value(double number) : data_(number) {}
  Value(int64_t integer) : data_(integer) {}
  Value(bool flag) : data_(flag) {}
  Value(Values list) : data_(std::move(list)) {}
  Value(Dict dict) : data_(std::move(dict)) {}
  Value(std::string text) : data_(std::move(text)) {}
  Value(const char* text) : data_(std::string(text)) {}
  // NOLINTEND(google-explicit-constructor)

  bool is_none() const { return std::holds_alternative<std::monostate>(data_); }
  bool is_tensor() const { return std::holds_alternative<at::Tensor>(data_); }
  bool is_flag() const { return std::holds_alternative<bool>(data_); }
  bool is_integer() const { return std::holds_alternative<int64_t>(data_); }
  bool is_number() const { return is_integer() || std::holds_alternative<double>(data_); }
  bool is_list() const { return std::holds_alternative<Values>(data_); }
  bool is_dict() const { return std::holds_alternative<Dict>(data_); }
  bool is_string() const { return std::holds_alternative<std::string>(data_); }

  const at::Tensor& tensor() const;
  bool flag() const;
  int64_t integer() const;
  double number() const;  ///< An integer counts as a number.
  const Values& list() const;
  const Dict& dict() const;
  const std::string& string() const;

  /// Returns a list's items or a dict's values. Any other value counts as a list of one.
  Values items() const;
  /// Returns every tensor, through nested lists and dicts, in order.
  std::vector<at::Tensor> tensors() const;
  /// Returns a copy whose tensors have no autograd history.
  Value detached() const;
  /// Describes the value for a message, as in "(float32 [2], 0.5, {'mode': 'fast'})".
  std::string describe() const;

 private:
  std::variant<std::monostate, at::Tensor, bool, int64_t, double, std::string, Values, Dict> data_;
};

struct NamedTensor {
  std::string name;
  at::Tensor tensor;
};
using NamedTensors = std::vector<NamedTensor>;

/// Lists the items of a dict of tensors.
NamedTensors named_tensors(const Value& dict);

/// Writes a shape as "[3, 1, 4096]".
std::string format_shape(at::IntArrayRef shape);

}  // namespace lockstep
