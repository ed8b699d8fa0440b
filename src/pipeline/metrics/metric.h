#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "config/registry.h"
#include "pipeline/metrics/weights.h"
#include "pipeline/state.h"

namespace lockstep {

/// One sample's prediction and target, without the batch's dimension and without padding.
struct MetricSample {
  Value prediction;
  Value target;
};

/// What a metric is shown of one item.
struct MetricItem {
  std::span<const MetricSample> parts;       ///< Its one sample, or its consecutive crops in order.
  std::span<const std::string> class_names;  ///< Empty for bare numbers.
};

/// How many positions of one class were taken for another.
struct ClassCell {
  /// With several labels an item, a missed label is taken for this, and a false one comes from it.
  static constexpr int64_t kNone = -1;

  int64_t target = 0;
  int64_t predicted = 0;
  int64_t count = 0;
};

/// A prediction or a target as the user sees it. The text is empty for one that is too large.
using ShownValue = std::variant<std::string, double>;

/// Shows a number that came from float32 with no more digits than that has.
ShownValue shown_number(double number);

/// All that is kept of one item until the set is complete. Its tensors are on the CPU, and share no
/// memory with a batch.
struct ItemResult {
  // The user sees these.
  ShownValue prediction;
  ShownValue target;
  std::optional<double> score;  ///< The item's own, which is better in the metric's direction.
  std::optional<double> loss;   ///< A classifier's cross-entropy, which ranks equal scores.

  // The metric is computed from these, and each type uses those that it needs.
  bool has_nan = false;  ///< A prediction that is not a number makes the whole metric NaN.
  double sum = 0;
  double count = 0;
  int64_t classes = 0;  ///< How many are scored, or 0 if the prediction does not say.
  bool multi_label = false;
  bool lone_score = false;  ///< Whether one score stands for two classes.
  std::vector<ClassCell> cells;
  Value kept;
};
using ItemResults = std::span<const ItemResult>;

/// A metric's results for each class.
struct ClassResults {
  struct Row {
    int64_t support = 0;         ///< How many targets are of this class.
    std::vector<double> values;  ///< One for each column; NaN where it is undefined.
  };
  std::vector<std::string> columns;
  std::map<int64_t, Row> rows;
  std::vector<ClassCell> confusion;  ///< In ascending order; empty if there is no such matrix.
};

/// A measure of a whole set. Each item is measured on the rank that ran it, one rank gets the
/// results in the set's order, and the value is computed there. Nothing here is collective. Wrong
/// shapes and values throw `InputError`.
class Metric : public Component {
 public:
  /// Gives the value for each resample, or NaN. It refers to the items that it was made from.
  using Statistic = std::function<Lanes(const ItemWeights&)>;

  /// An override must call this one first.
  void declare(Options& options) override;
  const std::string& prediction() const { return prediction_; }
  const std::string& target() const { return target_; }

  /// Returns "min" or "max", whichever is better, unless only the user knows.
  virtual std::optional<std::string> mode() const = 0;
  /// Tells it that a loss reads the same target as classes that exclude each other, and ignores
  /// one.
  virtual void follow_class_loss(int64_t /*ignored*/) {}

  /// Splits a micro-batch of `count` samples. By default each key loses its own padding.
  virtual std::vector<MetricSample> samples(const State& state, int64_t count) const;
  virtual ItemResult measure(const MetricItem& item) const = 0;
  /// By default the value is the items' total `sum` over their total `count`.
  virtual Statistic statistic(ItemResults items) const;
  virtual std::optional<ClassResults> by_class(ItemResults /*items*/) const { return {}; }

  /// Limits the bootstrap of a type whose every resample is costly. It must not depend on timing.
  virtual int64_t affordable_resamples(ItemResults /*items*/) const { return INT64_MAX; }
  /// Whether it is a distance that repeated items increase. Its interval is moved back onto it.
  virtual bool is_shifted_by_repeats() const { return false; }

  static const Registry<Metric>& registry();

 protected:
  /// Splits tensors [B, ...] whose last dimensions match, and cuts both where the target ends.
  std::vector<MetricSample> aligned_samples(at::Tensor prediction, at::Tensor target,
                                            const Padding& padding, int64_t count) const;

 private:
  std::string prediction_;
  std::string target_;
};

/// Computes the metric over the set.
double value_of(const Metric& metric, ItemResults items);

}  // namespace lockstep
