#include "optim/layer_decay.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <set>
#include <tuple>

#include "core/text.h"

namespace lockstep {
namespace {

// An entry of `layers`, and the digits that its # stood for. Shorter numbers sort first.
using LayerPlace = std::tuple<size_t, size_t, std::string>;

// Returns the digits of `name` that # stands for, or "" if the pattern matches without one.
std::optional<std::string> match_layer(const std::string& pattern, const std::string& name) {
  const size_t mark = pattern.find('#');
  if (mark == std::string::npos)
    return matches_pattern(pattern, name) ? std::optional(std::string()) : std::nullopt;
  constexpr const char* kDigits = "0123456789";
  for (size_t begin = name.find_first_of(kDigits); begin != std::string::npos;) {
    const size_t end = std::min(name.find_first_not_of(kDigits, begin), name.size());
    if (matches_pattern(pattern.substr(0, mark), name.substr(0, begin)) &&
        matches_pattern(pattern.substr(mark + 1), name.substr(end)))
      return name.substr(begin, end - begin);
    begin = name.find_first_of(kDigits, end);
  }
  return std::nullopt;
}

}  // namespace

void LayerDecay::declare(Options& options) {
  options.add("factor", factor, "Each layer has this share of the next one's rate.")
      .required()
      .above(0)
      .at_most(1);
  options
      .add("layers", layers,
           "A pattern or a list of patterns for each layer, from the input on. One with # stands "
           "for a layer for each number found there. All other parameters keep the full rate.")
      .required();
}

void LayerDecay::validate() const {
  if (layers.empty()) fail_option("layers", "is empty, which leaves nothing to decay");
  for (const auto& patterns : layers) {
    for (const std::string& pattern : patterns) {
      if (std::ranges::count(pattern, '#') > 1)
        fail_option("layers", "'{}' has more than one #; write an entry for each stage", pattern);
    }
  }
}

std::vector<double> LayerDecay::factors(const std::vector<std::string>& names) const {
  std::vector<std::optional<LayerPlace>> places(names.size());
  std::set<LayerPlace> found;
  for (size_t entry = 0; entry < layers.size(); ++entry) {
    for (const std::string& pattern : layers[entry]) {
      bool is_used = false;
      for (size_t i = 0; i < names.size(); ++i) {
        const auto number = places[i] ? std::nullopt : match_layer(pattern, names[i]);
        if (!number) continue;
        places[i] = *found.emplace(entry, number->size(), *number).first;
        is_used = true;
      }
      if (is_used) continue;
      fail_input(
          "the optimiser's layer_decay has '{}', which matches nothing that it updates, or only "
          "what is in an earlier layer; those have names such as '{}'",
          pattern, names.empty() ? "" : names[0]);
    }
  }
  std::vector<double> result;
  for (const auto& place : places)
    result.push_back(place ? std::pow(factor, std::distance(found.find(*place), found.end())) : 1);
  return result;
}

}  // namespace lockstep
