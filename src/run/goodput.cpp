#include "run/goodput.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <fstream>
#include <utility>
#include <vector>

#include "core/json.h"
#include "core/log.h"
#include "core/text.h"
#include "supervisor/attempt.h"

namespace lockstep {
namespace {

constexpr const char* kGoodputFile = "goodput.jsonl";

// The script that a supervisor launches may train several runs, and only the first waited for it.
std::atomic<bool> launch_is_booked = false;

double to_milliseconds(double seconds) {
  return std::round(seconds * 1000) / 1000;
}

// One line of the record. Its times are totals since the end of start-up.
struct TimeMark {
  int64_t step = 0;
  double training = 0;
  double saving = 0;
  double validation = 0;
  bool ended = false;
  NLOHMANN_DEFINE_TYPE_INTRUSIVE(TimeMark, step, training, saving, validation, ended)
};

struct RecordedStart {
  std::string supervisor;  // It is empty for ranks that had none.
  int64_t restart = 0;
  double job_began = 0;
  double launched = 0;
  double start_up = 0;
  std::vector<TimeMark> marks;
  NLOHMANN_DEFINE_TYPE_INTRUSIVE(RecordedStart, supervisor, restart, job_began, launched, start_up)

  double last_seen() const {
    const TimeMark& last = marks.back();
    return launched + start_up + last.training + last.saving + last.validation;
  }

  // Interpolates between marks, and goes on at the mean pace after the last.
  double training_until(int64_t step) const {
    if (step <= marks.front().step) return 0;
    const auto after = std::ranges::upper_bound(marks, step, {}, &TimeMark::step);
    const TimeMark& from = after == marks.end() ? marks.front() : *(after - 1);
    const TimeMark& to = after == marks.end() ? marks.back() : *after;
    if (to.step == from.step) return to.training;
    return from.training + ((to.training - from.training) * static_cast<double>(step - from.step) /
                            static_cast<double>(to.step - from.step));
  }
};

std::vector<RecordedStart> read_starts(const fs::path& file) {
  std::vector<RecordedStart> starts;
  std::ifstream lines(file);
  for (std::string text; std::getline(lines, text);) {
    if (json_nests_too_deeply(text)) continue;
    try {
      const nlohmann::json line = nlohmann::json::parse(text);
      auto start = line.get<RecordedStart>();
      const auto mark = line.get<TimeMark>();
      // Ranks that were cut off may write on for a moment, beside those that replaced them.
      const auto known = std::find_if(starts.rbegin(), starts.rend(), [&](const auto& other) {
        return other.launched == start.launched;
      });
      RecordedStart& owner = known != starts.rend() ? *known : starts.emplace_back(start);
      if (mark.step >= (owner.marks.empty() ? 0 : owner.marks.back().step)) {
        owner.marks.push_back(mark);
      }
    } catch (const nlohmann::json::exception&) {
      continue;  // A kill has torn the line.
    }
  }
  std::erase_if(starts, [](const RecordedStart& start) { return start.marks.empty(); });
  return starts;
}

bool share_a_supervisor(const RecordedStart& start, const RecordedStart& next) {
  return !start.supervisor.empty() && start.supervisor == next.supervisor;
}

std::array<std::pair<const char*, double>, 5> losses_of(const Goodput& goodput) {
  return {{{"start_up", goodput.start_up},
           {"repeated_steps", goodput.repeated_steps},
           {"failures", goodput.failures},
           {"saving", goodput.saving},
           {"validation", goodput.validation}}};
}

}  // namespace

GoodputLog::GoodputLog(const fs::path& run, int64_t first_step, double began) {
  std::optional<Attempt> attempt = Attempt::of_this_process();
  if (launch_is_booked.exchange(true) || !attempt) attempt = Attempt{"", 0, began, began};
  if (run.empty()) return;
  file_ = run / kGoodputFile;
  identity_ = {{"supervisor", attempt->supervisor},
               {"restart", attempt->restart},
               {"job_began", to_milliseconds(attempt->job_began)},
               {"launched", to_milliseconds(attempt->launched)},
               {"start_up", to_milliseconds(std::max(0.0, unix_time() - attempt->launched))}};
  write(first_step, false);
}

void GoodputLog::step_done(int64_t step) {
  if (since_start_up_.seconds() >= next_write_) write(step, false);
}

void GoodputLog::end(int64_t step) {
  write(step, true);
}

void GoodputLog::write(int64_t step, bool ended) {
  if (file_.empty()) return;
  const bool is_first = next_write_ == 0;
  const double seconds = since_start_up_.seconds();
  next_write_ = seconds + std::clamp(seconds / 100, 0.25, 60.0);
  nlohmann::ordered_json line = identity_;
  line["step"] = step;
  line["training"] = to_milliseconds(std::max(0.0, seconds - saving_ - validation_));
  line["saving"] = to_milliseconds(saving_);
  line["validation"] = to_milliseconds(validation_);
  line["ended"] = ended;
  try {
    // The newline in front ends a line that a kill may have torn.
    append_to_file(file_,
                   fmt::format("{}{}\n", is_first && fs::exists(file_) ? "\n" : "", line.dump()));
  } catch (const std::exception& error) {
    log::warning("the goodput of this job is no longer recorded: {}", error.what());
    file_.clear();
  }
}

std::optional<Goodput> read_goodput(const fs::path& run, std::optional<int64_t> last_kept_step) {
  const std::vector<RecordedStart> starts = read_starts(run / kGoodputFile);
  if (starts.empty()) return std::nullopt;
  Goodput goodput{.since_step = starts.front().marks.front().step};
  int64_t kept_step = last_kept_step.value_or(starts.back().marks.back().step);
  // A start keeps the steps up to the earliest one from which a later start went on.
  for (size_t i = starts.size(); i-- > 0;) {
    const RecordedStart& start = starts[i];
    const TimeMark& last = start.marks.back();
    const RecordedStart* next = i + 1 < starts.size() ? &starts[i + 1] : nullptr;
    const bool is_restarted = next != nullptr && share_a_supervisor(start, *next);
    const double gap = is_restarted ? std::max(0.0, next->launched - start.last_seen()) : 0;
    // The survivors of a failure save steps that the last mark has not seen.
    const int64_t reached = std::max(last.step, next != nullptr ? next->marks.front().step : 0);
    const double trained =
        std::clamp(start.training_until(reached), last.training, last.training + gap);
    const double kept =
        kept_step >= reached ? trained : std::min(trained, start.training_until(kept_step));
    goodput.kept += kept;
    goodput.repeated_steps += trained - kept;
    goodput.failures += gap - (trained - last.training);
    goodput.start_up += start.start_up;
    goodput.saving += last.saving;
    goodput.validation += last.validation;
    if (!is_restarted) goodput.restarts += start.restart + (next != nullptr && !last.ended ? 1 : 0);
    if (start.restart > 0 && (i == 0 || !share_a_supervisor(starts[i - 1], start))) {
      goodput.failures += std::max(0.0, start.launched - start.job_began);
    }
    kept_step = std::min(kept_step, start.marks.front().step);
  }
  return goodput;
}

nlohmann::ordered_json goodput_fields(const std::optional<Goodput>& goodput) {
  if (!goodput) return {{"goodput", nullptr}, {"restarts", nullptr}, {"wall_time", nullptr}};
  nlohmann::ordered_json time = {{"since_step", goodput->since_step},
                                 {"total", to_milliseconds(goodput->wall())},
                                 {"kept", to_milliseconds(goodput->kept)}};
  for (const auto& [name, seconds] : losses_of(*goodput)) time[name] = to_milliseconds(seconds);
  return {{"goodput", goodput->share()}, {"restarts", goodput->restarts}, {"wall_time", time}};
}

std::string describe_goodput(const nlohmann::ordered_json& fields) {
  const nlohmann::ordered_json& time = fields.at("wall_time");
  std::vector<std::string> losses;
  for (const auto& [key, unused] : losses_of({})) {
    const double seconds = time.at(key);
    std::string name = key;
    std::ranges::replace(name, '_', name == "start_up" ? '-' : ' ');
    if (seconds >= 0.05) losses.push_back(fmt::format("{} {}", name, format_duration(seconds)));
  }
  const int64_t since = time.at("since_step");
  const int64_t restarts = fields.at("restarts");
  return fmt::format(
      "{:.1f}% of {}{}, with {} restart{}{}{}", 100 * fields.at("goodput").get<double>(),
      format_duration(time.at("total").get<double>()),
      since > 0 ? fmt::format(" since step {}", since) : "", restarts, restarts == 1 ? "" : "s",
      losses.empty() ? "" : "; lost: ", fmt::join(losses, ", "));
}

}  // namespace lockstep
