#include "pipeline/injectors/common.h"

#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include <algorithm>

namespace lockstep {

void InOutInjector::declare_keys(Options& o, std::string in_doc, std::string out_doc) {
  o.add("in", in_, std::move(in_doc)).required();
  o.add("out", out_, std::move(out_doc)).required();
}

void UnaryInjector::run(State& state, const Context& context) const {
  const auto rate = keeps_sample_rate() ? state.sample_rate(in_) : std::nullopt;
  state.set(out_, apply(state.tensor(in_), context), rate);
}

void OutputKeys::assign(State& state, Values values, std::string_view source) const {
  if (lone && values.size() > 1) return state.set(names.front(), std::move(values));
  if (values.size() != names.size()) {
    fail_input("{} gives {} value{}, but 'out' names {} ({}); name one key for each", source,
               values.size(), values.size() == 1 ? "" : "s", names.size(), fmt::join(names, ", "));
  }
  for (size_t i = 0; i < names.size(); ++i) state.set(names[i], std::move(values[i]));
}

void CallOutputs::read(Node& node, const Place& place) {
  auto* renames = node.as<Node::Table>();
  if (renames == nullptr) {
    keys.read(node, place);
    choice = {keys.names};
    return;
  }
  if (renames->empty()) fail_input("must name at least one key, but is empty");
  keys = {};
  choice = {.always_by_name = true};
  for (auto& [key, result] : *renames) {
    keys.names.push_back(key);
    read_option(result, place.child(key), choice.names.emplace_back());
  }
}

void OutputKeys::require_one_for_each(const std::vector<std::string>& in) const {
  if (names.size() == in.size()) return;
  fail_option("out", "must name {} keys, as 'in' does, but names {}", in.size(), names.size());
}

void OutputKeys::read(Node& node, const Place& place) {
  lone = node.as<Node::Array>() == nullptr;
  OptionType<std::vector<std::string>>::read(node, place, names);
  if (names.empty()) fail_input("must name at least one key, but is empty");
  for (const std::string& name : names) {
    if (std::ranges::count(names, name) > 1) fail_input("names the key '{}' twice", name);
  }
}

void fail_shape(const std::string& key, const at::Tensor& x, std::string_view expected) {
  fail_input("'{}' must be {}, but is {}", key, expected, Value(x).describe());
}

int64_t checked_dim(const std::string& key, const at::Tensor& x, int64_t dim) {
  if (dim < -x.dim() || dim >= x.dim()) {
    fail_input("'{}' has no dimension {}: it is {}", key, dim, Value(x).describe());
  }
  return dim < 0 ? dim + x.dim() : dim;
}

std::vector<at::Tensor> matching_tensors(const State& state, const std::vector<std::string>& keys,
                                         std::optional<int64_t> free_dim) {
  const at::Tensor& first = state.tensor(keys.front());
  const int64_t free = free_dim ? checked_dim(keys.front(), first, *free_dim) : -1;
  std::vector<at::Tensor> tensors;
  for (const std::string& key : keys) {
    const at::Tensor& x = tensors.emplace_back(state.tensor(key));
    bool matches = x.dim() == first.dim() && x.is_floating_point() == first.is_floating_point();
    for (int64_t d = 0; matches && d < x.dim(); ++d) {
      matches = d == free || x.size(d) == first.size(d);
    }
    if (matches) continue;
    fail_shape(key, x,
               fmt::format("like '{}' ({}){}", keys.front(), Value(first).describe(),
                           free_dim ? fmt::format(" outside dimension {}", free) : ""));
  }
  return tensors;
}

std::optional<int64_t> common_sample_rate(const State& state,
                                          const std::vector<std::string>& keys) {
  std::optional<int64_t> common;
  for (const std::string& key : keys) {
    const auto rate = state.sample_rate(key);
    if (rate && common && *rate != *common) {
      fail_input("'{}' is audio of {} Hz, but the keys before it have {} Hz; resample it", key,
                 *rate, *common);
    }
    if (rate) common = rate;
  }
  return common;
}

void lose_padding(State& state, const std::string& key, const State& before,
                  const std::string& source, std::string_view why) {
  if (before.padding(source).empty()) return;
  state.defer_paddings(key, [key, why = std::string(why)]() -> Paddings {
    fail_input("'{}' holds padding that {}; give the data a `crop` that every item fills", key,
               why);
  });
}

at::Tensor along_dim(const at::Tensor& index, const at::Tensor& x, int64_t dim) {
  std::vector<int64_t> shape(x.dim(), 1);
  shape[0] = index.size(0);
  shape[dim] = index.size(1);
  return index.view(shape);
}

at::Tensor gather_per_sample(const at::Tensor& x, int64_t dim, const at::Tensor& index) {
  std::vector<int64_t> shape = x.sizes().vec();
  shape[dim] = index.size(1);
  return x.gather(dim, along_dim(index, x, dim).expand(shape));
}

}  // namespace lockstep
