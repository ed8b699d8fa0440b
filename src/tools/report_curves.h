#pragma once

#include <cmath>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "run/history.h"

namespace lockstep {

/// A curve of any length in bounded memory. Neighbouring values are joined into spans, and each
/// span keeps its extremes and counts what was not finite, so that no spike or NaN is lost.
class ThinnedCurve {
 public:
  static constexpr size_t kMostSpans = 1000;

  struct Span {
    int64_t first_step = 0;
    int64_t last_step = 0;
    int64_t finite = 0;
    int64_t non_finite = 0;
    double mean = 0;  ///< This and the extremes are those of the finite values.
    CurvePoint lowest{0, INFINITY};
    CurvePoint highest{0, -INFINITY};

    void join(const Span& next);
  };

  void add(CurvePoint point);
  const std::vector<Span>& spans() const { return spans_; }

 private:
  std::vector<Span> spans_;
  int64_t values_a_span_ = 1;
};

/// The curves of some runs' training and validation lines.
class ReportCurves {
 public:
  static constexpr size_t kMostMetrics = 500;

  explicit ReportCurves(size_t runs) : runs_(runs) {}
  void add(size_t run, const MetricLine& line);

  /// Whether metrics were left out, because there were more than `kMostMetrics`.
  bool is_incomplete() const { return is_incomplete_; }
  /// Returns what report_page.js reads. It has no '<', and so may stand in a script element.
  std::string json() const;

 private:
  size_t runs_;
  std::vector<std::string> names_;  // The metrics, in the order in which they first came.
  std::map<std::string, std::vector<ThinnedCurve>> curves_;
  bool is_incomplete_ = false;
};

}  // namespace lockstep
