#include "tools/summary_text.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "core/text.h"
#include "run/clock.h"
#include "run/goodput.h"

namespace lockstep {
namespace {

using Facts = nlohmann::ordered_json;

std::string plain_value(const Facts& value) {
  if (value.is_string()) return printable(value.get<std::string>());
  if (value.is_null()) return "not finite";
  if (value.is_number_float()) return fmt::format("{:.6g}", value.get<double>());
  if (!value.is_array()) return value.dump();
  std::vector<std::string> parts;
  for (const Facts& item : value) parts.push_back(plain_value(item));
  return fmt::format("{}", fmt::join(parts, ", "));
}

std::string status_text(const Facts& summary) {
  std::string status = summary.at("status");
  const Facts event = summary.value("last_event", Facts::object());
  const auto detail = [&](const char* key) { return plain_value(event.value(key, Facts("?"))); };
  if (status == "running") return "running as " + plain_value(summary.at("job"));
  if (status == "stopped")
    return fmt::format("stopped ({}); train again to go on", detail("reason"));
  if (status == "diverged")
    return fmt::format("diverged in phase {}; `lockstep replay` finds why", detail("phase"));
  if (status == "interrupted")
    return "interrupted (killed, or see train.log); train again to go on";
  return summary.contains("stopped_early") ? "finished early (run.early_stop)" : status;
}

std::string progress_text(const Facts& summary) {
  const int64_t step = summary.at("step");
  std::string text = "step " + format_count(step);
  const int64_t steps = summary.at("steps").is_number() ? summary.at("steps").get<int64_t>() : 0;
  if (steps > 0) {
    // The percentage is rounded down, so that 100% means done.
    text += fmt::format(" of {} ({}%)", format_count(steps),
                        std::floor(100 * static_cast<double>(step) / static_cast<double>(steps)));
  }
  if (const double rate = summary.value("steps_per_second", 0.0); rate >= 1) {
    text += fmt::format(", {:.1f} steps/s", rate);
  } else if (rate > 0) {
    text += fmt::format(", {} a step", format_duration(1 / rate));
  }
  if (summary.contains("seconds_left"))
    text += fmt::format(", {} left", format_duration(summary.at("seconds_left").get<double>()));
  return text;
}

std::string checkpoints_text(const Facts& steps) {
  constexpr size_t kNewestShown = 6;
  if (steps.empty()) return "none yet";
  const size_t older = steps.size() - std::min(steps.size(), kNewestShown);
  const Facts newest(steps.begin() + static_cast<int64_t>(older), steps.end());
  return plain_value(newest) + (older > 0 ? fmt::format(" and {} older", older) : "");
}

std::string best_text(const Facts& summary) {
  const bool kept = summary.contains("best");
  const Facts& best = summary.at(kept ? "best" : "best_validation");
  std::string metric = "validation/loss";
  for (const auto& [name, value] : best.items()) {
    if (kept && name != "step") metric = name;
  }
  return fmt::format("{} {} at step {}{}", printable(metric), plain_value(best.at(metric)),
                     format_count(best.at("step").get<int64_t>()), kept ? ", kept as @best" : "");
}

// Lays out the metrics of the last line, and beside them those of the best, if there is one.
std::string metrics_table(const std::string& title, const Facts& last, const Facts& best) {
  size_t width = title.size();
  for (const auto& [name, value] : last.items()) width = std::max(width, name.size() + 2);
  std::string text = "\n";
  const auto row = [&](const std::string& name, const std::string& left, const std::string& right) {
    text += fmt::format("{:<{}}  {:>16}", printable(name), width, left);
    text += right.empty() ? "\n" : fmt::format("  {:>16}\n", right);
  };
  const auto heading = [](const char* word, const Facts& line) {
    if (line.is_null()) return std::string();
    return fmt::format("{} ({})", word, format_count(line.at("step").get<int64_t>()));
  };
  row(title, heading("last", last), heading("best", best));
  for (const auto& [name, value] : last.items()) {
    if (name == "step") continue;
    row("  " + name, metric_text(name, value),
        best.contains(name) ? metric_text(name, best.at(name)) : "");
  }
  return text;
}

}  // namespace

std::string showable(const std::string& text, const TextStyle& style) {
  std::string result;
  for (const char byte : printable(text, true)) {
    const auto code = static_cast<unsigned char>(byte);
    result += style.unicode || code < 0x80 ? std::string(1, byte) : fmt::format("\\x{:02x}", code);
  }
  return result;
}

std::string metric_text(const std::string& name, const Facts& value) {
  if (value.is_number() && name == "peak_memory") return format_bytes(value.get<double>());
  if (value.is_number() && (name == "data_wait" || name == "rank_wait"))
    return fmt::format("{:.1f}%", 100 * value.get<double>());
  return plain_value(value);
}

std::string run_text(const fs::path& run, const Facts& summary, const History& history,
                     const TextStyle& style) {
  std::string head;
  const auto line = [&](std::string_view label, const std::string& value) {
    head += fmt::format("{:<12} {}\n", label, value);
  };
  line("run", printable(run.string()));
  line("status", status_text(summary));
  line("progress", progress_text(summary));
  if (!history.last.empty()) {
    const double time = std::ranges::max(history.last, {}, &MetricLine::time).time;
    line("last logged", format_duration(std::max(unix_time() - time, 0.0)) + " ago");
  }
  if (summary.value("goodput", Facts()).is_number()) line("goodput", describe_goodput(summary));
  if (summary.contains("networks")) {
    line("networks", plain_value(summary.at("networks")) +
                         (summary.value("exact", false) ? " (exact mode)" : ""));
  }
  line("checkpoints", checkpoints_text(summary.at("checkpoints")));
  for (const Facts& cause : summary.value("damaged", Facts::array()))
    line("damaged", plain_value(cause));
  if (summary.contains("best") || summary.contains("best_validation"))
    line("best", best_text(summary));

  std::string tables;
  if (summary.contains("last_train"))
    tables += metrics_table("training", summary.at("last_train"), nullptr);
  if (summary.contains("last_validation")) {
    tables += metrics_table("validation", summary.at("last_validation"),
                            summary.value("best_validation", Facts()));
  }
  const std::string curve = draw_losses(history.loss, history.validation_loss, style);
  return showable(head, style) + (curve.empty() ? "" : '\n' + curve) + showable(tables, style);
}

std::string checkpoint_text(const Facts& summary, const TextStyle& style) {
  std::string text;
  for (const auto& [key, value] : summary.items()) {
    text += value.is_object() ? key + ":\n" : fmt::format("{}: {}\n", key, plain_value(value));
    if (!value.is_object()) continue;
    for (const auto& [name, item] : value.items())
      text += fmt::format("  {}: {}\n", printable(name), plain_value(item));
  }
  return showable(text, style);
}

}  // namespace lockstep
