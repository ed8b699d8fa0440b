#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

namespace lockstep {

class Value;
using Values = std::vector<Value>;

/// What a state holds and a network takes or gives: a tensor, a number, a list of values, or none.
/// Copies share tensors. An accessor of the wrong kind throws `InputError`.
class Value {
 public:
  Value() = default;
  // NOLINTBEGIN(google-explicit-constructor)
  Value(at::Tensor tensor) : data_(std::move(tensor)) {}
  Value(double number) : data_(number) {}
  Value(int64_t integer) : data_(integer) {}
  Value(bool flag) : data_(flag) {}
  Value(Values list) : data_(std::move(list)) {}
  // NOLINTEND(google-explicit-constructor)
  Value(const char*) = delete;

  bool is_none() const { return std::holds_alternative<std::monostate>(data_); }
  bool is_tensor() const { return std::holds_alternative<at::Tensor>(data_); }
  bool is_flag() const { return std::holds_alternative<bool>(data_); }
  bool is_integer() const { return std::holds_alternative<int64_t>(data_); }
  bool is_number() const { return is_integer() || std::holds_alternative<double>(data_); }
  bool is_list() const { return std::holds_alternative<Values>(data_); }

  const at::Tensor& tensor() const;
  bool flag() const;
  int64_t integer() const;
  double number() const;  ///< An integer counts as a number.
  const Values& list() const;

  /// Every tensor in it, through nested lists, in order.
  std::vector<at::Tensor> tensors() const;
  /// The same value with no autograd history.
  Value detached() const;
  /// For messages: "float32 [3, 1, 4096]", "0.5", "(float32 [2], int64 [2])".
  std::string describe() const;

 private:
  std::variant<std::monostate, at::Tensor, bool, int64_t, double, Values> data_;
};

struct NamedTensor {
  std::string name;
  at::Tensor tensor;
};
using NamedTensors = std::vector<NamedTensor>;

/// "[3, 1, 4096]".
std::string format_shape(at::IntArrayRef shape);

}  // namespace lockstep
