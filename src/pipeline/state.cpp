#include "pipeline/state.h"

#include <algorithm>

#include "core/error.h"
#include "core/text.h"

namespace lockstep {

const State::Entry& State::entry(const std::string& key) const {
  const auto found = entries_.find(key);
  if (found == entries_.end())
    fail_input("the state has no key '{}'; {}", key, suggest(key, keys()));
  return found->second;
}

const at::Tensor& State::tensor(const std::string& key) const {
  const Value& value = at(key);
  if (!value.is_tensor()) fail_input("'{}' must be a tensor, but is {}", key, value.describe());
  return value.tensor();
}

void State::set(const std::string& key, Value value, std::optional<int64_t> sample_rate) {
  entries_[key] = {std::move(value), sample_rate};
}

std::optional<int64_t> State::sample_rate(const std::string& key) const {
  return has(key) ? entry(key).sample_rate : std::nullopt;
}

void State::set_padding(const std::string& key, Padding padding) {
  Entry& found = entries_.at(key);
  found.unpadded = padding.empty();
  found.paddings = {};
  if (found.unpadded) return;
  defer_paddings(key, [padding = std::move(padding)] { return Paddings{padding}; });
}

void State::defer_paddings(const std::string& key, std::function<Paddings()> find) {
  entries_.at(key).paddings = std::async(std::launch::deferred, std::move(find));
}

bool State::knows_padding(const std::string& key) const {
  return has_padding(key) || entry(key).unpadded;
}

bool State::has_padding(const std::string& key) const {
  return has(key) && entry(key).paddings.valid();
}

bool State::has_padding() const {
  return std::ranges::any_of(entries_, [](const auto& e) { return e.second.paddings.valid(); });
}

Paddings State::paddings(const std::string& key) const {
  return has_padding(key) ? entry(key).paddings.get() : Paddings();
}

Padding State::padding(const std::string& key) const {
  const Paddings all = paddings(key);
  return all.empty() ? Padding() : all.front();
}

void State::set_host_copy(const std::string& key, at::Tensor values, std::string data_key) {
  Entry& found = entries_.at(key);
  found.host_copy = std::move(values);
  found.data_key = std::move(data_key);
}

const at::Tensor& State::tensor_preferring_host(const std::string& key) const {
  const at::Tensor& copy = entry(key).host_copy;
  return copy.defined() ? copy : tensor(key);
}

void State::alias(const std::string& key, const std::string& source) {
  Entry copy = entry(source);
  entries_[key] = std::move(copy);
}

void State::detach(const std::string& key) {
  Value detached = at(key).detached();
  entries_.at(key).value = std::move(detached);
}

std::vector<std::string> State::keys() const {
  std::vector<std::string> names;
  names.reserve(entries_.size());
  for (const auto& [key, value] : entries_) names.push_back(key);
  return names;
}

}  // namespace lockstep
