#include "engine/worst_items.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <tuple>

namespace lockstep {
namespace {

constexpr size_t kWorstItemsKept = 32;
constexpr size_t kWorstTextBytes = 500;

std::string cut_short(const ShownValue& value) {
  std::string text = std::visit([](const auto& x) { return fmt::to_string(x); }, value);
  if (text.size() <= kWorstTextBytes) return text;
  size_t end = kWorstTextBytes - 3;
  while (end > 0 && (static_cast<unsigned char>(text[end]) & 0xC0U) == 0x80U) --end;
  return text.substr(0, end) + "...";
}

// Lists the numbers of the worst items. One that is not a number is the worst of all.
std::vector<size_t> worst_of(const std::vector<ItemResult>& results, bool less_is_better) {
  std::vector<std::tuple<double, double, size_t>> ranked;
  for (size_t i = 0; i < results.size(); ++i) {
    const ItemResult& item = results[i];
    const double loss = item.loss.value_or(0);
    if (item.has_nan) {
      ranked.emplace_back(-INFINITY, -INFINITY, i);
    } else if (item.score) {
      ranked.emplace_back(less_is_better ? -*item.score : *item.score,
                          std::isnan(loss) ? -INFINITY : -loss, i);
    }
  }
  const size_t count = std::min(kWorstItemsKept, ranked.size());
  std::ranges::partial_sort(ranked, ranked.begin() + static_cast<ptrdiff_t>(count));
  std::vector<size_t> numbers;
  for (size_t i = 0; i < count; ++i) numbers.push_back(std::get<2>(ranked[i]));
  return numbers;
}

}  // namespace

std::string describe_worst_items(const std::vector<MeasuredSet>& sets, int64_t step) {
  nlohmann::ordered_json metrics;
  for (const MeasuredSet& set : sets) {
    const std::string mode = set.metric->mode().value_or("min");
    nlohmann::ordered_json worst;
    for (const size_t i : worst_of(set.results, mode == "min")) {
      const ItemResult& item = set.results[i];
      worst.push_back({{"name", set.origins[i].name},
                       {"item", set.origins[i].item},
                       {"score", item.has_nan ? NAN : item.score.value_or(NAN)},
                       {"prediction", cut_short(item.prediction)},
                       {"target", cut_short(item.target)}});
      if (item.loss) worst.back()["loss"] = *item.loss;
    }
    if (worst.empty()) continue;
    metrics[set.key] = {
        {"mode", mode}, {"table", set.table}, {"items", set.results.size()}, {"worst", worst}};
  }
  if (metrics.empty()) return "";
  const nlohmann::ordered_json record = {{"step", step}, {"metrics", metrics}};
  return record.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + '\n';
}

}  // namespace lockstep
