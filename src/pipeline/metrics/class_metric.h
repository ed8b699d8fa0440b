#pragma once

#include "pipeline/metrics/metric.h"

namespace lockstep {

/// An item as a table of P positions: one for a label, and one for each pixel of a mask.
struct ClassItem {
  enum class Form : uint8_t {
    kDecided,     ///< `prediction` is int64 [P].
    kScores,      ///< `prediction` is [P, C].
    kBinary,      ///< `prediction` is [P, 1], the score of class 1.
    kMultiLabel,  ///< `prediction` is [P, C], and so is `target`.
  };
  Form form = Form::kDecided;
  at::Tensor prediction;  ///< It may be on a device.
  at::Tensor target;      ///< Contiguous int64 [P] on the CPU. Each is in range, or ignored.

  /// Returns the number of classes, or 0 if only the decisions are known.
  int64_t classes() const;
  /// Reads several labels as one class, if each position has exactly one. Returns whether it did.
  bool take_as_one_hot();
};

/// What the metrics of classes share: the forms of their keys, and the label that is ignored.
class ClassMetric : public Metric {
 public:
  void declare(Options& options) override;
  void validate() override;
  std::optional<std::string> mode() const override { return "max"; }
  void follow_class_loss(int64_t ignored) override;
  std::vector<MetricSample> samples(const State& state, int64_t count) const override;

 protected:
  int64_t ignored() const { return ignored_.value_or(-100); }
  /// Crops that share one label become one position, with the mean of their scores or the most
  /// frequent of their decisions. Other crops' positions follow each other.
  ClassItem read(const MetricItem& item) const;
  /// Starts a result with what every such metric records of the item's form.
  static ItemResult result_for(const ClassItem& item);
  /// Throws unless all items have the same form and number of classes.
  void check_alike(ItemResults items) const;

 private:
  ClassItem read_part(const MetricSample& sample) const;
  at::Tensor whole_numbers(const at::Tensor& target) const;
  void check_targets(const ClassItem& item) const;

  std::optional<int64_t> ignored_;
  std::optional<int64_t> class_dim_;
  bool is_exclusive_ = false;
};

/// Returns the class's name, or its number if it has none.
std::string class_name(std::span<const std::string> names, int64_t number);
/// Names the classes whose flag is 1, as in "cat; dog".
std::string label_list(std::span<const std::string> names, std::span<const int64_t> flags);

/// Copies one row of scores to the host.
std::vector<double> host_row(const at::Tensor& row);

/// What a softmax needs of a row of scores.
struct Softmax {
  double top = 0;
  double log_sum = 0;
  /// No score is negative, and they add up to 1. A row of logits may do so by chance.
  bool could_be_probabilities = false;

  static Softmax of(std::span<const double> scores);
  double log_probability(double score) const { return (score - top) - log_sum; }
};

}  // namespace lockstep
