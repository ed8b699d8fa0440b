// The metrics that follow from which class was taken for which: accuracy, F1 and mean IoU.

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>

#include "pipeline/metrics/class_metric.h"

namespace lockstep {
namespace {

using CellCounts = std::map<std::pair<int64_t, int64_t>, int64_t>;

// One class's counts in each resample.
struct ClassCounts {
  Lanes hits{};
  Lanes misses{};
  Lanes false_alarms{};

  double support(size_t lane) const { return hits[lane] + misses[lane]; }
  double errors(size_t lane) const { return misses[lane] + false_alarms[lane]; }
  double f1(size_t lane) const { return 2 * hits[lane] / ((2 * hits[lane]) + errors(lane)); }
  double iou(size_t lane) const { return hits[lane] / (hits[lane] + errors(lane)); }
};
using ClassTotals = std::map<int64_t, ClassCounts>;

// Averages over the classes that are a target or a prediction, for which `score` is a number.
double mean_over_classes(const ClassTotals& totals, size_t lane,
                         double (ClassCounts::*score)(size_t) const, int64_t least_classes = 0) {
  double sum = 0;
  int64_t classes = 0;
  for (const auto& [number, counts] : totals) {
    const double value = (counts.*score)(lane);
    if (std::isnan(value)) continue;
    sum += value;
    ++classes;
  }
  return sum / static_cast<double>(std::max(classes, least_classes));
}

// What an item's thresholded scores could be. The greatest over the items holds for the set.
enum class ScoreRange : uint8_t { kZeroOrOne, kWithinZeroAndOne, kOutside };

ScoreRange range_of(const at::Tensor& scores) {
  if (scores.lt(0).logical_or(scores.gt(1)).any().item<bool>()) return ScoreRange::kOutside;
  return at::equal(scores, scores.round()) ? ScoreRange::kZeroOrOne : ScoreRange::kWithinZeroAndOne;
}

class ConfusionMetric : public ClassMetric {
 public:
  void declare(Options& options) override {
    ClassMetric::declare(options);
    options.add("threshold", threshold_,
                "A lone score, or each of several labels' scores, means yes above this. By default "
                "0, which suits logits; probabilities need 0.5.");
  }

  std::optional<ClassResults> by_class(ItemResults items) const override {
    ClassResults results{.columns = {"precision", "recall", "f1", "iou"}};
    ClassTotals totals = add_up(items, ItemWeights::once(items.size()));
    for (int64_t number = 0; number < items[0].classes; ++number) {
      if (number != ignored() || items[0].multi_label) totals.try_emplace(number);
    }
    for (const auto& [number, counts] : totals) {
      const double hits = counts.hits[0];
      results.rows[number] = {static_cast<int64_t>(counts.support(0)),
                              {hits / (hits + counts.false_alarms[0]), hits / counts.support(0),
                               counts.f1(0), counts.iou(0)}};
    }
    if (items[0].multi_label) return results;
    CellCounts cells;
    for (const ItemResult& item : items) {
      for (const ClassCell& cell : item.cells) cells[{cell.target, cell.predicted}] += cell.count;
    }
    results.confusion = listed(cells);
    return results;
  }

 protected:
  // Fills in the cells, the hits as `sum` and the positions that count as `count`.
  ItemResult decide(const ClassItem& item, std::span<const std::string> names) const {
    ItemResult result = result_for(item);
    const std::span<const int64_t> targets = host_values(item.target);
    const std::vector<int64_t> decisions = decisions_of(item, result);
    result.cells = listed(result.multi_label ? count_labels(targets, decisions, result.classes)
                                             : count_classes(targets, decisions));
    for (const ClassCell& cell : result.cells) {
      if (cell.target == cell.predicted) result.sum += static_cast<double>(cell.count);
      result.count += static_cast<double>(cell.count);
    }
    if (item.target.size(0) != 1) return result;
    const auto show = [&](std::span<const int64_t> row) {
      return result.multi_label ? label_list(names, row) : class_name(names, row[0]);
    };
    result.prediction = show(decisions);
    result.target = show(targets);
    return result;
  }

  // A class that is ignored as a target is no class, though taking another for it is a miss.
  ClassTotals add_up(ItemResults items, const ItemWeights& weights) const {
    ClassTotals totals;
    for (size_t i = 0; i < items.size(); ++i) {
      for (const ClassCell& cell : items[i].cells) {
        const auto count = static_cast<double>(cell.count);
        if (cell.target == cell.predicted) {
          weights.add(i, count, totals[cell.target].hits);
          continue;
        }
        if (cell.target != ClassCell::kNone) weights.add(i, count, totals[cell.target].misses);
        if (cell.predicted >= 0 && (items[i].multi_label || cell.predicted != ignored()))
          weights.add(i, count, totals[cell.predicted].false_alarms);
      }
    }
    return totals;
  }

  void check_set(ItemResults items) const {
    check_alike(items);
    auto range = ScoreRange::kZeroOrOne;
    for (const ItemResult& item : items) {
      if (item.kept.is_integer())
        range = std::max(range, static_cast<ScoreRange>(item.kept.integer()));
    }
    if (range != ScoreRange::kWithinZeroAndOne) return;
    fail_input(
        "all scores in '{}' lie between 0 and 1; set threshold = 0.5 if they are probabilities, or "
        "threshold = 0 if they are logits",
        prediction());
  }

  // Makes a statistic of a function of one resample's totals.
  template <class Score>
  Statistic from_totals(ItemResults items, Score score) const {
    check_set(items);
    return [this, items, score](const ItemWeights& weights) {
      const ClassTotals totals = add_up(items, weights);
      Lanes values{};
      for (size_t lane = 0; lane < weights.lanes; ++lane) values[lane] = score(totals, lane);
      return values;
    };
  }

 private:
  std::vector<int64_t> decisions_of(const ClassItem& item, ItemResult& result) const {
    const at::Tensor& given = item.prediction;
    const std::span<const int64_t> targets = host_values(item.target);
    // Most items are one row, for which a loop costs far less than several operators.
    if (item.form == ClassItem::Form::kScores && targets.size() == 1) {
      const std::vector<double> row = host_row(given);
      if (targets[0] != ignored()) {
        result.has_nan = std::ranges::any_of(row, [](double x) { return std::isnan(x); });
        result.loss = -Softmax::of(row).log_probability(row[targets[0]]);
      }
      return {std::ranges::max_element(row) - row.begin()};
    }
    at::Tensor decided = given;
    if (item.form != ClassItem::Form::kDecided) {
      const at::Tensor counted = item.target.ne(ignored()).to(given.device());
      const at::Tensor scores =
          given.masked_fill((counted.dim() == 1 ? counted.unsqueeze(1) : counted).logical_not(), 0);
      result.has_nan = scores.isnan().any().item<bool>();
      const bool thresholded = item.form != ClassItem::Form::kScores;
      if (thresholded && !threshold_) result.kept = static_cast<int64_t>(range_of(scores));
      decided = thresholded ? given.gt(threshold_.value_or(0)) : given.argmax(1);
    }
    decided = decided.cpu().to(at::kLong).contiguous();
    const std::span<const int64_t> values = host_values(decided);
    return {values.begin(), values.end()};
  }

  CellCounts count_classes(std::span<const int64_t> targets,
                           const std::vector<int64_t>& decisions) const {
    CellCounts cells;
    // Neighbouring pixels are mostly alike, so they are counted in runs.
    for (size_t start = 0, end = 0; start < targets.size(); start = end) {
      while (end < targets.size() && targets[end] == targets[start] &&
             decisions[end] == decisions[start])
        ++end;
      if (targets[start] == ignored()) continue;
      if (decisions[start] < 0)
        fail_input("'{}' holds {}, but classes start at 0", prediction(), decisions[start]);
      cells[{targets[start], decisions[start]}] += static_cast<int64_t>(end - start);
    }
    return cells;
  }

  CellCounts count_labels(std::span<const int64_t> targets, const std::vector<int64_t>& decisions,
                          int64_t classes) const {
    CellCounts cells;
    for (int64_t i = 0; i < std::ssize(targets); ++i) {
      if (targets[i] == ignored() || (targets[i] == 0 && decisions[i] == 0)) continue;
      const auto label = [&](int64_t flag) { return flag == 1 ? i % classes : ClassCell::kNone; };
      ++cells[{label(targets[i]), label(decisions[i])}];
    }
    return cells;
  }

  static std::vector<ClassCell> listed(const CellCounts& cells) {
    std::vector<ClassCell> list;
    for (const auto& [pair, count] : cells) list.push_back({pair.first, pair.second, count});
    return list;
  }

  std::optional<double> threshold_;
};

class AccuracyMetric final : public ConfusionMetric {
 public:
  void declare(Options& options) override {
    ConfusionMetric::declare(options);
    options.add("top_k", top_k_, "A target counts as found among this many highest scores.")
        .at_least(1);
  }

  ItemResult measure(const MetricItem& given) const override {
    ClassItem item = read(given);
    if (item.form == ClassItem::Form::kMultiLabel && !item.take_as_one_hot()) {
      fail_input("accuracy needs one class an item, but '{}' has several or none; use f1 or map",
                 target());
    }
    ItemResult result = decide(item, given.class_names);
    if (top_k_ > 1) result.sum = hits_among_highest(item);
    if (result.count > 0) result.score = result.sum / result.count;
    return result;
  }

  Statistic statistic(ItemResults items) const override {
    check_set(items);
    return ConfusionMetric::statistic(items);
  }

 private:
  // Of equal scores the later class ranks higher, as in scikit-learn's top_k_accuracy_score.
  double hits_among_highest(const ClassItem& item) const {
    if (item.form != ClassItem::Form::kScores)
      fail_input("'top_k' needs a score for each class in '{}'", prediction());
    const at::Tensor& scores = item.prediction;
    const at::Tensor labels = item.target.to(scores.device()).unsqueeze(1);
    const at::Tensor own = scores.gather(1, labels.clamp(0, scores.size(1) - 1));
    const at::Tensor later = at::arange(scores.size(1), labels.options()).gt(labels);
    const at::Tensor rank =
        scores.gt(own).logical_or(scores.eq(own).logical_and(later)).sum(1, /*keepdim=*/true);
    return rank.lt(top_k_).logical_and(labels.ne(ignored())).sum().item<double>();
  }

  int64_t top_k_ = 1;
};

class F1Metric final : public ConfusionMetric {
 public:
  void declare(Options& options) override {
    ConfusionMetric::declare(options);
    options
        .add("average", average_,
             "How the classes are combined, as in scikit-learn. By default \"binary\", which is "
             "class 1 alone, for a lone score, and otherwise \"macro\".")
        .one_of({"macro", "micro", "weighted", "binary"});
  }

  ItemResult measure(const MetricItem& given) const override {
    const ClassItem item = read(given);
    ItemResult result = decide(item, given.class_names);
    if (result.count > 0) result.score = micro(add_up({&result, 1}, ItemWeights::once(1)), 0);
    return result;
  }

  Statistic statistic(ItemResults items) const override {
    const std::string average = average_.value_or(items[0].lone_score ? "binary" : "macro");
    if (average == "micro") return from_totals(items, micro);
    if (average == "weighted") return from_totals(items, weighted);
    if (average == "binary") {
      const ClassTotals all = add_up(items, ItemWeights::once(items.size()));
      if (items[0].multi_label || (!all.empty() && all.rbegin()->first > 1))
        fail_input("average = \"binary\" needs just the classes 0 and 1 in '{}'", target());
      return from_totals(items, binary);
    }
    // As in scikit-learn, one of several labels that never occurs counts as 0.
    const int64_t labels = items[0].multi_label ? items[0].classes : 0;
    return from_totals(items, [labels](const ClassTotals& totals, size_t lane) {
      return mean_over_classes(totals, lane, &ClassCounts::f1, labels);
    });
  }

 private:
  static double micro(const ClassTotals& totals, size_t lane) {
    double hits = 0;
    double errors = 0;
    for (const auto& [number, counts] : totals) {
      hits += counts.hits[lane];
      errors += counts.errors(lane);
    }
    return 2 * hits / ((2 * hits) + errors);
  }

  static double weighted(const ClassTotals& totals, size_t lane) {
    double sum = 0;
    double support = 0;
    for (const auto& [number, counts] : totals) {
      if (counts.support(lane) > 0) sum += counts.support(lane) * counts.f1(lane);
      support += counts.support(lane);
    }
    return sum / support;
  }

  static double binary(const ClassTotals& totals, size_t lane) {
    const auto positive = totals.find(1);
    return positive == totals.end() || positive->second.hits[lane] == 0 ? 0
                                                                        : positive->second.f1(lane);
  }

  std::optional<std::string> average_;
};

class MeanIouMetric final : public ConfusionMetric {
 public:
  ItemResult measure(const MetricItem& given) const override {
    ItemResult result = decide(read(given), given.class_names);
    if (result.count > 0) result.score = mean_iou(add_up({&result, 1}, ItemWeights::once(1)), 0);
    return result;
  }
  Statistic statistic(ItemResults items) const override { return from_totals(items, mean_iou); }

 private:
  static double mean_iou(const ClassTotals& totals, size_t lane) {
    return mean_over_classes(totals, lane, &ClassCounts::iou);
  }
};

}  // namespace

void add_confusion_metrics(Registry<Metric>& all) {
  all.add<AccuracyMetric>("accuracy", "The share of the labels, or pixels, that are found.");
  all.add<F1Metric>("f1", "The harmonic mean of precision and recall.");
  all.add<MeanIouMetric>("miou", "The mean over the classes of intersection over union.");
}

}  // namespace lockstep
