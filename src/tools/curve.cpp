#include "tools/curve.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>

#include "core/text.h"

namespace lockstep {
namespace {

constexpr int64_t kCurveRows = 13;
constexpr int64_t kLabelWidth = 11;

// Maps an interval onto the places 0 to `count` - 1. An empty one goes to the middle.
int64_t place_in(double value, double low, double high, int64_t count) {
  const double fraction = (value - low) / (high - low);
  return std::llround((std::isfinite(fraction) ? std::clamp(fraction, 0.0, 1.0) : 0.5) *
                      static_cast<double>(count - 1));
}

struct StepAxis {
  int64_t first = INT64_MAX;
  int64_t last = INT64_MIN;

  int64_t place(int64_t step, int64_t count) const {
    return place_in(static_cast<double>(step), static_cast<double>(first),
                    static_cast<double>(last), count);
  }

  // Averages the finite values that fall on each place.
  std::map<int64_t, double> means(const std::vector<CurvePoint>& points, int64_t count) const {
    std::map<int64_t, double> result;
    std::map<int64_t, double> counts;
    for (const CurvePoint& point : points) {
      if (!std::isfinite(point.value)) continue;
      const int64_t x = place(point.step, count);
      result[x] = std::lerp(result[x], point.value, 1 / ++counts[x]);
    }
    return result;
  }
};

class ValueAxis {
 public:
  explicit ValueAxis(std::vector<double> values) {
    std::ranges::sort(values);
    logarithmic_ = values.front() > 0 && values.back() > 30 * values.front();
    low_ = scaled(values.front());
    high_ = scaled(values.back());
    // A few spikes, as the first steps often are, must not flatten all the rest.
    const double usual = scaled(values[values.size() - 1 - (values.size() / 20)]);
    if (usual > low_ && high_ - usual > 2 * (usual - low_)) high_ = usual;
  }

  bool logarithmic() const { return logarithmic_; }
  bool is_above(double value) const { return scaled(value) > high_; }
  /// Places are counted from the top.
  int64_t place(double value, int64_t count) const {
    return place_in(scaled(value), high_, low_, count);
  }

  std::string label(int64_t row) const {
    if (high_ == low_ ? row != kCurveRows / 2 : row % 3 != 0) return "";
    const double value = std::lerp(high_, low_, static_cast<double>(row) / (kCurveRows - 1));
    return fmt::format("{:.4g}", logarithmic_ ? std::exp(value) : value);
  }

 private:
  double scaled(double value) const { return logarithmic_ ? std::log(value) : value; }

  bool logarithmic_ = false;
  double low_ = 0;
  double high_ = 0;
};

// A grid of characters. In Unicode each is a Braille pattern of 2 x 4 dots; in ASCII, one dot.
class DotGrid {
 public:
  DotGrid(int64_t columns, bool unicode)
      : columns_(columns), unicode_(unicode), cells_(static_cast<size_t>(columns * kCurveRows)) {}

  int64_t width() const { return columns_ * (unicode_ ? 2 : 1); }
  int64_t height() const { return kCurveRows * (unicode_ ? 4 : 1); }

  void line(int64_t x0, int64_t y0, int64_t x1, int64_t y1) {
    const int64_t length = std::max({std::abs(x1 - x0), std::abs(y1 - y0), int64_t{1}});
    for (int64_t i = 0; i <= length; ++i) {
      const auto along = [&](int64_t from, int64_t to) {
        return from +
               std::llround(static_cast<double>((to - from) * i) / static_cast<double>(length));
      };
      constexpr unsigned kDots[4][2] = {{0x01, 0x08}, {0x02, 0x10}, {0x04, 0x20}, {0x40, 0x80}};
      const int64_t x = along(x0, x1);
      const int64_t y = along(y0, y1);
      cell(x, y).dots |= kDots[y % 4][x % 2];
    }
  }

  /// Covers the dots of the character that holds this one.
  void mark(int64_t x, int64_t y, char letter) { cell(x, y).letter = letter; }

  std::string row(int64_t row) const {
    std::string text;
    for (int64_t column = 0; column < columns_; ++column) {
      const auto [dots, letter] = cells_[(row * columns_) + column];
      if (letter != ' ' || dots == 0) {
        text += letter;
      } else if (unicode_) {  // U+2800 + dots, in UTF-8.
        text += {'\xe2', static_cast<char>(0xa0U | (dots >> 6U)),
                 static_cast<char>(0x80U | (dots & 0x3fU))};
      } else {
        text += '*';
      }
    }
    return text.erase(text.find_last_not_of(' ') + 1);
  }

 private:
  struct Cell {
    unsigned dots = 0;
    char letter = ' ';
  };

  Cell& cell(int64_t x, int64_t y) {
    return cells_[unicode_ ? (y / 4 * columns_) + (x / 2) : (y * columns_) + x];
  }

  int64_t columns_;
  bool unicode_;
  std::vector<Cell> cells_;
};

// Draws the line below the curve, with an x wherever a loss was not finite, and its labels.
std::string draw_step_axis(const StepAxis& steps, const std::vector<CurvePoint>& points,
                           int64_t columns, bool unicode) {
  std::vector<const char*> line(static_cast<size_t>(columns), unicode ? "─" : "-");
  for (const CurvePoint& point : points) {
    if (!std::isfinite(point.value)) line[steps.place(point.step, columns)] = "x";
  }
  std::string text = fmt::format("{:{}} {}", "", kLabelWidth, unicode ? "└" : "+");
  for (const char* piece : line) text += piece;
  text += fmt::format("\n{:>{}}  ", "step", kLabelWidth);
  const std::string first = format_count(steps.first);
  if (steps.first == steps.last) return text + fmt::format("{:>{}}\n", first, (columns / 2) + 1);
  return text +
         fmt::format("{}{:>{}}\n", first, format_count(steps.last), columns - std::ssize(first));
}

}  // namespace

std::string draw_losses(const std::vector<CurvePoint>& training,
                        const std::vector<CurvePoint>& validation, const TextStyle& style) {
  std::vector<CurvePoint> all = training;
  all.insert(all.end(), validation.begin(), validation.end());
  StepAxis steps;
  for (const CurvePoint& point : all)
    steps = {std::min(steps.first, point.step), std::max(steps.last, point.step)};

  const int64_t columns = std::clamp<int64_t>(style.columns, 60, 120) - kLabelWidth - 3;
  DotGrid grid(columns, style.unicode);
  const auto curve = steps.means(training, grid.width());
  const auto marks = steps.means(validation, grid.width());
  std::vector<double> shown;
  for (const auto* series : {&curve, &marks}) {
    for (const auto& [x, value] : *series) shown.push_back(value);
  }
  if (shown.empty()) return "";
  const ValueAxis values(shown);

  std::optional<std::pair<int64_t, int64_t>> before;
  for (const auto& [x, value] : curve) {
    const int64_t y = values.place(value, grid.height());
    const auto [x0, y0] = before.value_or(std::pair(x, y));
    grid.line(x0, y0, x, y);
    if (values.is_above(value)) grid.mark(x, y, '^');
    before = {x, y};
  }
  for (const auto& [x, value] : marks)
    grid.mark(x, values.place(value, grid.height()), values.is_above(value) ? '^' : 'o');

  std::string text = values.logarithmic() ? "log-scale loss" : "loss";
  if (!marks.empty()) text += "  o validation";
  if (std::ranges::any_of(shown, [&](double value) { return values.is_above(value); }))
    text += "  ^ off scale";
  if (std::ranges::any_of(all, [](const CurvePoint& point) { return !std::isfinite(point.value); }))
    text += "  x not finite";
  text += '\n';
  for (int64_t row = 0; row < kCurveRows; ++row) {
    const std::string label = values.label(row);
    const char* rule = label.empty() ? "│" : "┤";
    text +=
        fmt::format("{:>{}} {}{}\n", label, kLabelWidth, style.unicode ? rule : "|", grid.row(row));
  }
  return text + draw_step_axis(steps, all, columns, style.unicode);
}

}  // namespace lockstep
