#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/tensor/value.h"

namespace lockstep {

/// The named values of one micro-batch. Copies share tensors, so nothing may change one in place.
class State {
 public:
  bool has(const std::string& key) const { return values_.contains(key); }
  /// A missing key, or a value of the wrong kind, throws `InputError`.
  const Value& at(const std::string& key) const;
  const at::Tensor& tensor(const std::string& key) const;

  /// `sample_rate` marks the value as audio of that many hertz.
  void set(const std::string& key, Value value, std::optional<int64_t> sample_rate = {});
  /// Known for audio from a store or a file, and for what injectors pass it on to.
  std::optional<int64_t> sample_rate(const std::string& key) const;

  void erase(const std::string& key);
  std::vector<std::string> keys() const;

 private:
  std::map<std::string, Value> values_;
  std::map<std::string, int64_t> sample_rates_;
};

}  // namespace lockstep
