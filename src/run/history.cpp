#include "run/history.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <fstream>

#include "core/error.h"
#include "run/metrics_file.h"

namespace lockstep {
namespace {

using LineJson = nlohmann::ordered_json;

double field_of(const MetricLine& line, const char* name) {
  return number_or_nan(line.fields.value(name, LineJson()));
}

}  // namespace

void for_each_metric_line(const fs::path& run,
                          const std::function<void(const MetricLine&)>& visit) {
  const fs::path file = run / "metrics.jsonl";
  std::ifstream lines = open_lines(file);
  for (std::string text; std::getline(lines, text);) {
    LineJson json = LineJson::parse(text, nullptr, false);
    if (!json.is_object() || !json["kind"].is_string() || !json["step"].is_number_integer() ||
        !json["time"].is_number())
      continue;
    MetricLine line{json["kind"].get<std::string>(),
                    json["step"].get<int64_t>(),
                    json["time"].get<double>(),
                    {}};
    json.erase("kind");
    json.erase("time");
    line.fields = std::move(json);
    visit(line);
  }
  if (lines.bad()) fail("cannot read {}: {}", file.string(), system_error_text());
}

double number_or_nan(const LineJson& value) {
  return value.is_number() ? value.get<double>() : NAN;
}

History read_history(const fs::path& run, std::optional<int64_t> best_step) {
  constexpr size_t kLinesTimed = 100;
  History history;
  std::deque<std::pair<int64_t, double>> timed;
  double lowest = INFINITY;
  for_each_metric_line(run, [&](const MetricLine& line) {
    const auto last = std::ranges::find(history.last, line.kind, &MetricLine::kind);
    (last != history.last.end() ? *last : history.last.emplace_back()) = line;
    if (line.kind == "train") {
      history.loss.push_back({line.step, field_of(line, "loss")});
      timed.emplace_back(line.step, line.time);
      if (timed.size() > kLinesTimed) timed.pop_front();
      const auto [step, time] = timed.front();
      if (line.step > step && line.time > time)
        history.steps_per_second = static_cast<double>(line.step - step) / (line.time - time);
    } else if (line.kind == "validation") {
      const double loss = field_of(line, "validation/loss");
      if (line.fields.contains("validation/loss"))
        history.validation_loss.push_back({line.step, loss});
      if (best_step ? line.step == *best_step : loss < lowest) history.best_validation = line;
      lowest = std::fmin(lowest, loss);
    } else if (line.fields.value("event", LineJson()) == "resume") {
      timed.clear();  // The wait in the queue is no part of the pace.
    }
  });
  return history;
}

}  // namespace lockstep
