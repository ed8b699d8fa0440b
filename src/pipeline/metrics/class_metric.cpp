#include "pipeline/metrics/class_metric.h"

#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <numeric>

namespace lockstep {
namespace {

// Turns [C, ...] into [P, C].
at::Tensor as_positions(const at::Tensor& x) {
  if (x.dim() > 1) return x.flatten(1).t();
  return x.dim() == 1 ? x.unsqueeze(0) : x.reshape({1, 1});
}

}  // namespace

int64_t ClassItem::classes() const {
  if (form == Form::kDecided) return 0;
  return form == Form::kBinary ? 2 : prediction.size(1);
}

bool ClassItem::take_as_one_hot() {
  if (!target.ne(0).sum(1).eq(1).logical_and(target.sum(1).eq(1)).all().item<bool>()) return false;
  form = Form::kScores;
  target = target.argmax(1);
  return true;
}

void ClassMetric::follow_class_loss(int64_t ignored) {
  ignored_ = ignored_.value_or(ignored);
  is_exclusive_ = true;
}

void ClassMetric::declare(Options& options) {
  Metric::declare(options);
  options.add("ignore_label", ignored_,
              "A target that counts in nothing. By default that of the loss on the same target, or "
              "-100.");
  options.add("class_dim", class_dim_,
              "Where the scores have their classes: 1 as in [B, C, T], or -1 as in [B, T, C].");
}

void ClassMetric::validate() {
  if (class_dim_ && std::abs(*class_dim_) != 1)
    fail_option("class_dim", "must be 1 or -1, but is {}", *class_dim_);
}

std::vector<MetricSample> ClassMetric::samples(const State& state, int64_t count) const {
  at::Tensor scores = state.tensor(prediction());
  at::Tensor labels = state.tensor_preferring_host(target());
  Padding padding = labels.dim() > 1 ? state.padding(target()) : Padding();
  if (class_dim_ == -1 && scores.dim() > 2 && scores.is_floating_point()) {
    if (labels.dim() == scores.dim()) {
      Padding moved;
      for (const auto& [dim, lengths] : padding.lengths())
        moved.set(dim + 1 == labels.dim() ? 1 : dim + 1, lengths, labels.size(dim));
      padding = moved;
      labels = labels.movedim(-1, 1);
    }
    scores = scores.movedim(-1, 1);
  }
  return aligned_samples(scores, labels, padding, count);
}

at::Tensor ClassMetric::whole_numbers(const at::Tensor& target) const {
  const at::Tensor host = target.cpu();
  if (host.is_floating_point() && !at::equal(host, host.round()))
    fail_input("'{}' must hold whole numbers, and not soft labels", this->target());
  return host.to(at::kLong).contiguous();
}

ClassItem ClassMetric::read_part(const MetricSample& sample) const {
  using enum ClassItem::Form;
  at::Tensor given = sample.prediction.tensor();
  at::Tensor wanted = sample.target.tensor();
  const bool has_scores = given.is_floating_point();
  const auto has_lone_channel = [](const at::Tensor& x) { return x.dim() > 0 && x.size(0) == 1; };
  if (has_lone_channel(wanted) && wanted.dim() >= given.dim()) wanted = wanted[0];
  if (has_lone_channel(given) && !has_scores && given.dim() > wanted.dim()) given = given[0];
  const auto labels = [&] { return whole_numbers(wanted.reshape(-1)); };

  if (has_scores && given.dim() > 0 && given.sizes().slice(1) == wanted.sizes())
    return {given.size(0) == 1 ? kBinary : kScores, as_positions(given), labels()};
  if (given.sizes() != wanted.sizes()) {
    fail_input(
        "a sample of '{}' is {}, and one of '{}' is {}. Scores [C, ...] need classes [...] or "
        "labels [C, ...], and integer classes need a target of their shape. If the classes come "
        "last, set class_dim = -1",
        prediction(), Value(given).describe(), target(), Value(wanted).describe());
  }
  if (!has_scores && (given.dim() != 1 || !wanted.is_floating_point()))
    return {kDecided, given.reshape(-1).to(at::kLong), labels()};
  if (given.dim() == 0) return {kBinary, as_positions(given), labels()};
  if (given.dim() > 1 && !class_dim_ && !is_exclusive_) {
    fail_input(
        "a sample of '{}' is {}, as one of '{}' is, so it may score several labels or just one. "
        "For several set class_dim, and for one give it a dimension of size 1 after the batch's",
        prediction(), format_shape(given.sizes()), target());
  }
  ClassItem item{kMultiLabel, as_positions(has_scores ? given : given.to(at::kFloat)),
                 whole_numbers(as_positions(wanted))};
  if (is_exclusive_) item.take_as_one_hot();
  return item;
}

void ClassMetric::check_targets(const ClassItem& item) const {
  const int64_t limit = item.form == ClassItem::Form::kMultiLabel ? 2 : item.classes();
  const int64_t skipped = ignored();
  for (const int64_t label : host_values(item.target)) {
    if (label == skipped || (label >= 0 && (limit == 0 || label < limit))) continue;
    fail_input("'{0}' holds {1}, but {2}; if that means no label, set ignore_label = {1}", target(),
               label,
               limit == 0 ? "classes start at 0"
                          : fmt::format("'{}' allows only 0 to {}", prediction(), limit - 1));
  }
}

ClassItem ClassMetric::read(const MetricItem& item) const {
  ClassItem whole = read_part(item.parts[0]);
  if (item.parts.size() > 1) {
    std::vector<at::Tensor> predictions;
    std::vector<at::Tensor> targets;
    bool share_label = whole.target.size(0) == 1;
    for (const MetricSample& sample : item.parts) {
      const ClassItem part = read_part(sample);
      if (part.form != whole.form || part.classes() != whole.classes())
        fail_input("its crops score different numbers of classes in '{}'", prediction());
      share_label = share_label && at::equal(part.target, whole.target);
      predictions.push_back(part.prediction);
      targets.push_back(part.target);
    }
    whole.prediction = at::cat(predictions);
    if (!share_label) {
      whole.target = at::cat(targets).contiguous();
    } else if (whole.form == ClassItem::Form::kDecided) {
      whole.prediction = std::get<0>(whole.prediction.cpu().mode(0, /*keepdim=*/true));
    } else {
      whole.prediction = whole.prediction.cpu().to(at::kDouble).mean(0, /*keepdim=*/true);
    }
  }
  check_targets(whole);
  return whole;
}

ItemResult ClassMetric::result_for(const ClassItem& item) {
  return {.classes = item.classes(),
          .multi_label = item.form == ClassItem::Form::kMultiLabel,
          .lone_score = item.form == ClassItem::Form::kBinary};
}

void ClassMetric::check_alike(ItemResults items) const {
  for (const ItemResult& item : items) {
    if (item.classes == items[0].classes && item.multi_label == items[0].multi_label) continue;
    fail_input("'{}' scores {} classes for one item and {} for another; it must be [B, C, ...]",
               prediction(), items[0].classes, item.classes);
  }
}

std::string class_name(std::span<const std::string> names, int64_t number) {
  return number >= 0 && number < std::ssize(names) ? names[number] : std::to_string(number);
}

std::string label_list(std::span<const std::string> names, std::span<const int64_t> flags) {
  std::vector<std::string> chosen;
  for (int64_t i = 0; i < std::ssize(flags); ++i) {
    if (flags[i] == 1) chosen.push_back(class_name(names, i));
  }
  return fmt::to_string(fmt::join(chosen, "; "));
}

std::vector<double> host_row(const at::Tensor& row) {
  if (row.is_cpu() && row.scalar_type() == at::kFloat && row.is_contiguous()) {
    const auto values = host_values<float>(row);
    return {values.begin(), values.end()};
  }
  const at::Tensor host = row.to(at::kCPU, at::kDouble).contiguous();
  const auto values = host_values<double>(host);
  return {values.begin(), values.end()};
}

Softmax Softmax::of(std::span<const double> scores) {
  constexpr double kRounding = 1e-2;  // Probabilities in bfloat16 add up no better.
  const auto [least, top] = std::ranges::minmax(scores);
  const double total = std::accumulate(scores.begin(), scores.end(), 0.0);
  double sum = 0;
  for (const double score : scores) sum += std::exp(score - top);
  return {top, std::log(sum), least >= 0 && std::abs(total - 1) < kRounding};
}

}  // namespace lockstep
