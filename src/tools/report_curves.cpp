#include "tools/report_curves.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "core/text.h"

namespace lockstep {
namespace {

// One value is [step, value], with null if it is not finite. Several are [first step, last step,
// count, count of those not finite], and then the mean and each extreme's step and value, if any.
std::string span_json(const ThinnedCurve::Span& span) {
  const int64_t count = span.finite + span.non_finite;
  if (count == 1 && span.finite == 0) return fmt::format("[{},null]", span.first_step);
  if (count == 1) return fmt::format("[{},{:.7g}]", span.first_step, span.mean);
  const std::string start =
      fmt::format("[{},{},{},{}", span.first_step, span.last_step, count, span.non_finite);
  if (span.finite == 0) return start + ']';
  return fmt::format("{},{:.7g},{},{:.7g},{},{:.7g}]", start, span.mean, span.lowest.step,
                     span.lowest.value, span.highest.step, span.highest.value);
}

std::string script_safe_string(const std::string& text) {
  std::string safe;
  for (const char letter : nlohmann::ordered_json(printable(text)).dump())
    safe += letter == '<' ? "\\u003c" : std::string(1, letter);
  return safe;
}

}  // namespace

void ThinnedCurve::Span::join(const Span& next) {
  last_step = next.last_step;
  non_finite += next.non_finite;
  if (next.finite == 0) return;
  finite += next.finite;
  mean = std::lerp(mean, next.mean, static_cast<double>(next.finite) / static_cast<double>(finite));
  if (next.lowest.value < lowest.value) lowest = next.lowest;
  if (next.highest.value > highest.value) highest = next.highest;
}

void ThinnedCurve::add(CurvePoint point) {
  const Span span = std::isfinite(point.value)
                        ? Span{point.step, point.step, 1, 0, point.value, point, point}
                        : Span{point.step, point.step, 0, 1};
  if (!spans_.empty() && spans_.back().finite + spans_.back().non_finite < values_a_span_)
    return spans_.back().join(span);
  if (spans_.size() == kMostSpans) {
    for (size_t i = 0; i < kMostSpans / 2; ++i) {
      spans_[i] = spans_[2 * i];
      spans_[i].join(spans_[(2 * i) + 1]);
    }
    spans_.resize(kMostSpans / 2);
    values_a_span_ *= 2;
  }
  spans_.push_back(span);
}

void ReportCurves::add(size_t run, const MetricLine& line) {
  if (line.kind != "train" && line.kind != "validation") return;
  for (const auto& [name, value] : line.fields.get_ref<const nlohmann::ordered_json::object_t&>()) {
    if (name == "step" || (!value.is_number() && !value.is_null())) continue;
    auto found = curves_.find(name);
    if (found == curves_.end() && names_.size() == kMostMetrics) {
      is_incomplete_ = true;
      continue;
    }
    if (found == curves_.end()) {
      found = curves_.emplace(name, std::vector<ThinnedCurve>(runs_)).first;
      names_.push_back(name);
    }
    found->second[run].add({line.step, number_or_nan(value)});
  }
}

std::string ReportCurves::json() const {
  std::vector<std::string> metrics;
  for (const std::string& name : names_) {
    std::vector<std::string> runs;
    for (const ThinnedCurve& curve : curves_.at(name)) {
      std::vector<std::string> spans;
      for (const ThinnedCurve::Span& span : curve.spans()) spans.push_back(span_json(span));
      runs.push_back(fmt::format("[{}]", fmt::join(spans, ",")));
    }
    metrics.push_back(fmt::format(R"({{"name":{},"runs":[{}]}})", script_safe_string(name),
                                  fmt::join(runs, ",")));
  }
  return fmt::format("[{}]", fmt::join(metrics, ",\n"));
}

}  // namespace lockstep
