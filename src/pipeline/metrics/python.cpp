// A metric that is a Python function. Its other half is python/lockstep/bridge/metric.py.

#include <ATen/ATen.h>

#include <algorithm>
#include <memory>

#include "config/code.h"
#include "core/tensor/map_tensors.h"
#include "core/tensor/python.h"
#include "pipeline/metrics/metric.h"

namespace lockstep {
namespace {

ShownValue shown_if_short(const Value& value) {
  if (value.is_string()) return value.string();
  if (value.is_number()) return value.number();
  if (!value.is_tensor() || value.tensor().numel() != 1) return {};
  const at::Tensor& x = value.tensor();
  if (x.is_floating_point()) return shown_number(x.item<double>());
  return static_cast<double>(x.item<int64_t>());
}

class PythonMetric final : public Metric {
 public:
  void declare(Options& options) override {
    Metric::declare(options);
    code_
        .declare(options, "function",
                 "Takes all predictions and all targets, and returns a number.")
        .required();
    options.add("mode", mode_, "Whether its least or greatest value is best.")
        .one_of({"min", "max"});
  }
  void validate() override { code_.validate("function"); }
  std::optional<std::string> mode() const override { return mode_; }

  ItemResult measure(const MetricItem& item) const override {
    Values pairs;
    for (const MetricSample& part : item.parts) {
      pairs.emplace_back(map_tensors(Values{part.prediction, part.target}, [](const at::Tensor& x) {
        return x.to(at::kCPU, x.scalar_type(), /*non_blocking=*/false, /*copy=*/true);
      }));
    }
    ItemResult result{.kept = pairs};
    if (pairs.size() > 1) return result;
    result.prediction = shown_if_short(pairs[0].list()[0]);
    result.target = shown_if_short(pairs[0].list()[1]);
    return result;
  }

  Statistic statistic(ItemResults items) const override {
    Values kept;
    for (const ItemResult& item : items) kept.push_back(item.kept);
    const auto set = std::make_shared<python::Object>("Metric", Values{code_.text(), kept});
    return [set](const ItemWeights& weights) {
      const at::Tensor counts = at::empty({std::ssize(weights.items)}, at::kLong);
      Lanes values{};
      for (size_t lane = 0; lane < weights.lanes; ++lane) {
        std::ranges::transform(weights.items, counts.data_ptr<int64_t>(),
                               [lane](const auto& item) { return item[lane]; });
        values[lane] = set->call("compute", {counts}).number();
      }
      return values;
    };
  }

  int64_t affordable_resamples(ItemResults items) const override {
    constexpr int64_t kElements = 200'000'000;
    constexpr int64_t kElementsForText = 200;
    int64_t each = 1;
    for (const ItemResult& item : items) {
      const std::vector<at::Tensor> tensors = item.kept.tensors();
      if (tensors.empty()) each += kElementsForText;
      for (const at::Tensor& tensor : tensors) each += tensor.numel();
    }
    return kElements / each;
  }

 private:
  Code code_;
  std::optional<std::string> mode_;
};

}  // namespace

void add_python_metric(Registry<Metric>& all) {
  all.add<PythonMetric>("python", "Calls a Python function on the whole set.");
}

}  // namespace lockstep
