// The metrics that rank all items by each class's score: average precision and the ROC's area.

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <memory>

#include "pipeline/metrics/class_metric.h"
#include "pipeline/metrics/ranking_kernel.h"

namespace lockstep {
namespace {

// One position of an item, viewed in what the item keeps.
struct ScoredRow {
  uint32_t item = 0;
  const float* floats = nullptr;  // The scores keep their own precision, to save memory.
  const double* doubles = nullptr;
  const int8_t* flags = nullptr;  // For each of several labels 0, 1, or -1 if it is ignored.
  int64_t label = 0;
  Softmax softmax;

  double score(int64_t column) const {
    return floats != nullptr ? floats[column] : doubles[column];
  }
};

// Every class's ranking, and what is needed to count its negatives.
struct Rankings {
  std::vector<ClassRanking> classes;
  std::vector<std::vector<uint32_t>> ignored;  // For each class, the item of each such position.
};

class RankingMetric final : public ClassMetric {
 public:
  explicit RankingMetric(bool is_auc) : is_auc_(is_auc) {}

  void declare(Options& options) override {
    ClassMetric::declare(options);
    options.add("softmax", softmax_,
                "Whether the scores of classes that exclude each other go through a softmax. By "
                "default they do, unless they are probabilities already.");
  }

  ItemResult measure(const MetricItem& given) const override {
    const ClassItem item = read(given);
    if (item.form == ClassItem::Form::kDecided)
      fail_input("'{}' must hold scores to rank, but holds integers", prediction());
    ItemResult result = result_for(item);
    at::Tensor scores = item.prediction.cpu();
    at::Tensor targets = item.target;
    if (result.multi_label) {
      const at::Tensor skipped = targets.eq(ignored());
      scores = scores.masked_fill(skipped, 0);
      targets = targets.masked_fill(skipped, -1).to(at::kChar);
    } else {
      const at::Tensor counted = targets.ne(ignored()).nonzero().flatten();
      scores = scores.index_select(0, counted);
      targets = targets.index_select(0, counted);
    }
    if (scores.scalar_type() != at::kDouble) scores = scores.to(at::kFloat);
    result.has_nan = scores.isnan().any().item<bool>();
    result.count = static_cast<double>(scores.size(0));
    result.kept = Values{scores.contiguous(), targets.contiguous()};
    if (item.target.size(0) == 1 && !result.has_nan) describe(item, given.class_names, result);
    return result;
  }

  Statistic statistic(ItemResults items) const override {
    return
        [this, items, all = std::make_shared<Rankings>(rank(items))](const ItemWeights& weights) {
          const Lanes positions = count_positions(items, weights);
          Lanes sums{};
          Lanes defined{};
          for (size_t column = 0; column < all->classes.size(); ++column) {
            const Lanes values = area(*all, column, positions, weights).first;
            for (size_t lane = 0; lane < weights.lanes; ++lane) {
              if (std::isnan(values[lane])) continue;
              sums[lane] += values[lane];
              ++defined[lane];
            }
          }
          for (size_t lane = 0; lane < weights.lanes; ++lane) sums[lane] /= defined[lane];
          return sums;
        };
  }

  std::optional<ClassResults> by_class(ItemResults items) const override {
    const Rankings all = rank(items);
    const ItemWeights weights = ItemWeights::once(items.size());
    const Lanes positions = count_positions(items, weights);
    ClassResults results{.columns = {is_auc_ ? "auc" : "ap"}};
    for (int64_t column = 0; column < std::ssize(all.classes); ++column) {
      const auto [values, positives] = area(all, column, positions, weights);
      results.rows[items[0].lone_score ? 1 : column] = {static_cast<int64_t>(positives[0]),
                                                        {values[0]}};
    }
    return results;
  }

 private:
  // An item's own score is the metric over its labels, which ranks them against each other.
  void describe(const ClassItem& item, std::span<const std::string> names,
                ItemResult& result) const {
    const std::vector<double> row = host_row(item.prediction);
    const std::span<const int64_t> targets = host_values(item.target);
    result.target = result.multi_label ? label_list(names, targets) : class_name(names, targets[0]);
    result.prediction = result.lone_score
                            ? shown_number(row[0])
                            : class_name(names, std::ranges::max_element(row) - row.begin());
    if (result.lone_score || result.count == 0) return;
    std::vector<ClassRanking::Position> labels;
    for (int64_t i = 0; i < std::ssize(row); ++i) {
      if (result.multi_label && targets[i] == ignored()) continue;
      labels.push_back({row[i], 0, result.multi_label ? targets[i] == 1 : targets[0] == i});
    }
    const auto count = static_cast<double>(labels.size());
    const double own = area_of(ClassRanking(labels).sums(ItemWeights::once(1)), count, 0);
    if (!std::isnan(own)) result.score = own;
  }

  static std::vector<ScoredRow> rows_of(ItemResults items) {
    std::vector<ScoredRow> rows;
    for (uint32_t i = 0; i < items.size(); ++i) {
      const at::Tensor& scores = items[i].kept.list()[0].tensor();
      const at::Tensor& targets = items[i].kept.list()[1].tensor();
      const int64_t columns = scores.size(1);
      for (int64_t position = 0; position < scores.size(0); ++position) {
        ScoredRow& row = rows.emplace_back(i);
        if (scores.scalar_type() == at::kFloat) {
          row.floats = scores.const_data_ptr<float>() + (position * columns);
        } else {
          row.doubles = scores.const_data_ptr<double>() + (position * columns);
        }
        if (items[i].multi_label) {
          row.flags = targets.const_data_ptr<int8_t>() + (position * columns);
        } else {
          row.label = host_values(targets)[position] - (items[i].lone_score ? 1 : 0);
        }
      }
    }
    return rows;
  }

  // Logits say nothing across items until each row is normalised.
  void normalise(std::vector<ScoredRow>& rows, int64_t columns) const {
    if (softmax_ == false) return;
    bool are_probabilities = !softmax_;
    std::vector<double> scores(columns);
    for (ScoredRow& row : rows) {
      for (int64_t column = 0; column < columns; ++column) scores[column] = row.score(column);
      row.softmax = Softmax::of(scores);
      if (!std::isfinite(row.softmax.log_sum))
        fail_input("'{}' holds infinite logits, which have no softmax", prediction());
      are_probabilities = are_probabilities && row.softmax.could_be_probabilities;
    }
    if (!are_probabilities) return;
    for (ScoredRow& row : rows) row.softmax = {};
  }

  Rankings rank(ItemResults items) const {
    check_alike(items);
    if (items.size() > ClassRanking::kMostItems)
      fail_input("it ranks at most {} items", ClassRanking::kMostItems);
    const int64_t columns = items[0].lone_score ? 1 : items[0].classes;
    std::vector<ScoredRow> rows = rows_of(items);
    if (columns > 1 && !items[0].multi_label) normalise(rows, columns);
    Rankings all;
    std::vector<ClassRanking::Position> positions;
    for (int64_t column = 0; column < columns; ++column) {
      positions.clear();
      all.ignored.emplace_back();
      for (const ScoredRow& row : rows) {
        if (row.flags != nullptr && row.flags[column] < 0) {
          all.ignored.back().push_back(row.item);
        } else {
          positions.push_back(
              {row.softmax.log_probability(row.score(column)), row.item,
               row.flags != nullptr ? row.flags[column] == 1 : row.label == column});
        }
      }
      all.classes.emplace_back(positions);
    }
    return all;
  }

  static Lanes count_positions(ItemResults items, const ItemWeights& weights) {
    Lanes positions{};
    for (size_t i = 0; i < items.size(); ++i) weights.add(i, items[i].count, positions);
    return positions;
  }

  // Returns a class's area and its number of positives.
  std::pair<Lanes, Lanes> area(const Rankings& all, size_t column, Lanes positions,
                               const ItemWeights& weights) const {
    for (const uint32_t item : all.ignored[column]) weights.add(item, -1, positions);
    const ClassRanking::Sums sums = all.classes[column].sums(weights);
    Lanes values{};
    for (size_t lane = 0; lane < weights.lanes; ++lane)
      values[lane] = area_of(sums, positions[lane], lane);
    return {values, sums.positives};
  }

  // It is 0/0 without a positive, and for the ROC also without a negative.
  double area_of(const ClassRanking::Sums& sums, double positions, size_t lane) const {
    const double positives = sums.positives[lane];
    return is_auc_ ? 1 - (sums.inversions[lane] / (positives * (positions - positives)))
                   : sums.precisions[lane] / positives;
  }

  bool is_auc_;
  std::optional<bool> softmax_;
};

}  // namespace

void add_ranking_metrics(Registry<Metric>& all) {
  all.add<RankingMetric>("map", "The mean over the classes of average precision.", false);
  all.add<RankingMetric>("auc", "The mean over the classes of the area under the ROC curve.", true);
}

}  // namespace lockstep
