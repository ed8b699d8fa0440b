#include "run/history.h"

#include <algorithm>
#include <cmath>
#include <deque>

#include "core/json.h"
#include "run/metrics_file.h"

namespace lockstep {
namespace {

using LineJson = nlohmann::ordered_json;

double field_of(const MetricLine& line, const char* name) {
  return number_or_nan(line.fields.value(name, LineJson()));
}

std::optional<MetricLine> parse_metric_line(std::string_view text) {
  if (json_nests_too_deeply(text)) return std::nullopt;
  LineJson json = LineJson::parse(text, nullptr, false);
  if (!json.is_object() || !json["kind"].is_string() || !json["step"].is_number_integer() ||
      !json["time"].is_number())
    return std::nullopt;
  MetricLine line{
      json["kind"].get<std::string>(), json["step"].get<int64_t>(), json["time"].get<double>(), {}};
  json.erase("kind");
  json.erase("time");
  line.fields = std::move(json);
  return line;
}

LineVisitor parsing_for(const MetricLineVisitor& visit) {
  return [&visit](uint64_t /*offset*/, std::string_view text) {
    const std::optional<MetricLine> line = parse_metric_line(text);
    return !line || visit(*line);
  };
}

}  // namespace

void read_metrics(const fs::path& run, const MetricLineVisitor& visit) {
  read_lines(run / "metrics.jsonl", 0, parsing_for(visit));
}

void read_metrics_backward(const fs::path& run, const MetricLineVisitor& visit) {
  read_lines_backward(run / "metrics.jsonl", parsing_for(visit));
}

void read_metrics_from(const fs::path& run, int64_t step, const MetricLineVisitor& visit) {
  if (step <= 0) return read_metrics(run, visit);
  uint64_t start = 0;
  read_lines_backward(run / "metrics.jsonl", [&](uint64_t offset, std::string_view text) {
    const std::optional<MetricLine> line = parse_metric_line(text);
    // A skipped update is logged late, so the steps of events may fall.
    if (line && line->kind != "event" && line->step < step) start = offset + text.size();
    return start == 0;
  });
  read_lines(run / "metrics.jsonl", start, parsing_for(visit));
}

double number_or_nan(const LineJson& value) {
  return value.is_number() ? value.get<double>() : NAN;
}

History read_history(const fs::path& run, std::optional<int64_t> best_step,
                     const std::function<void(const MetricLine&)>& watch) {
  constexpr size_t kLinesTimed = 100;
  History history;
  std::deque<std::pair<int64_t, double>> timed;
  double lowest = INFINITY;
  read_metrics(run, [&](const MetricLine& line) {
    if (watch) watch(line);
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
    return true;
  });
  return history;
}

}  // namespace lockstep
