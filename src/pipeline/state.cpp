#include "pipeline/state.h"

#include "core/error.h"
#include "core/text.h"

namespace lockstep {

const Value& State::at(const std::string& key) const {
  const auto found = values_.find(key);
  if (found == values_.end())
    fail_input("the state has no key '{}'; {}", key, suggest(key, keys()));
  return found->second;
}

const at::Tensor& State::tensor(const std::string& key) const {
  const Value& value = at(key);
  if (!value.is_tensor()) fail_input("'{}' must be a tensor, but is {}", key, value.describe());
  return value.tensor();
}

void State::set(const std::string& key, Value value, std::optional<int64_t> sample_rate) {
  values_[key] = std::move(value);
  if (sample_rate) {
    sample_rates_[key] = *sample_rate;
  } else {
    sample_rates_.erase(key);
  }
}

std::optional<int64_t> State::sample_rate(const std::string& key) const {
  const auto found = sample_rates_.find(key);
  return found == sample_rates_.end() ? std::nullopt : std::optional(found->second);
}

void State::erase(const std::string& key) {
  values_.erase(key);
  sample_rates_.erase(key);
}

std::vector<std::string> State::keys() const {
  std::vector<std::string> names;
  names.reserve(values_.size());
  for (const auto& [key, value] : values_) names.push_back(key);
  return names;
}

}  // namespace lockstep
