#include "run/history.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <deque>

#include <memory>
#include "core/json.h"
#include "run/metrics_file.h"

namespace lockstep {
namespace {

using LineJson = nlohmann::ordered_json;

double field_of(const MetricLine& line, const char* name) {
  return number_or_nan(line.fields.value(name, LineJson()));
}

std::optional<LineJson> plain_number(std::string_view text) {
  if (text == "null") return LineJson();
  const char* end = text.data() + text.size();
  const auto is_whole = [&](std::from_chars_result read) {
    return read.ec == std::errc() && read.ptr == end;
  };
  if (int64_t integer = 0; is_whole(std::from_chars(std::to_address(text.begin()), end, integer)))
    return LineJson(integer);
  if (double real = 0;
      is_whole(std::from_chars(std::to_address(text.begin()), end, real)) && std::isfinite(real))
    return LineJson(real);
  return std::nullopt;
}

// Nearly all of a long log is training lines as `MetricsFile` writes them, and the JSON library
// would take most of the time to read it. This reads only those, and no escaped name.
std::optional<MetricLine> parse_training_line(std::string_view text) {
  constexpr std::string_view kStart = R"({"kind":"train",)";
  if (!text.starts_with(kStart) || !text.ends_with("}\n")) return std::nullopt;
  text.remove_prefix(kStart.size());
  MetricLine line{"train", 0, NAN, LineJson::object()};
  auto& fields = line.fields.get_ref<LineJson::object_t&>();
  constexpr size_t kUsualFields = 32;
  fields.reserve(kUsualFields);
  while (!text.empty()) {
    const size_t name_end = text.find("\":", 1);
    if (!text.starts_with('"') || name_end == std::string_view::npos) return std::nullopt;
    const std::string_view name = text.substr(1, name_end - 1);
    text.remove_prefix(name_end + 2);
    const size_t comma = text.find(',');
    const bool is_last = comma == std::string_view::npos;
    std::optional<LineJson> value = plain_number(text.substr(0, is_last ? text.size() - 2 : comma));
    const auto is_plain = [](char c) { return c >= ' ' && c <= '~' && c != '\\' && c != '"'; };
    if (!value || !std::ranges::all_of(name, is_plain)) return std::nullopt;
    text.remove_prefix(is_last ? text.size() : comma + 1);
    if (name == "time") {
      line.time = number_or_nan(*value);
    } else {
      fields.emplace_back(name, std::move(*value));
    }
  }
  const auto step = line.fields.find("step");
  if (step == line.fields.end() || !step->is_number_integer() || std::isnan(line.time))
    return std::nullopt;
  line.step = step->get<int64_t>();
  return line;
}

std::optional<MetricLine> parse_metric_line(std::string_view text) {
  if (auto line = parse_training_line(text)) return line;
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
    std::optional<MetricLine> line = parse_metric_line(text);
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
  read_metrics(run, [&](MetricLine& line) {
    if (watch) watch(line);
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
    const auto last = std::ranges::find(history.last, line.kind, &MetricLine::kind);
    (last != history.last.end() ? *last : history.last.emplace_back()) = std::move(line);
    return true;
  });
  return history;
}

}  // namespace lockstep
