#include "run/tensorboard.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>
#include <optional>
#include <ranges>
#include <set>

#include "core/error.h"
#include "core/log.h"
#include "core/text.h"
#include "run/clock.h"
#include "run/event_records.h"
#include "run/history.h"

namespace lockstep {
namespace {

constexpr std::string_view kEventFileStart = "events.out.tfevents.";
constexpr std::string_view kEventFileEnd = ".lockstep";

// Takes `start`, and the number after it, off the front of `text`.
std::optional<int64_t> take_numbered(std::string_view& text, std::string_view start) {
  if (!text.starts_with(start)) return std::nullopt;
  int64_t number = 0;
  const auto [end, error] =
      std::from_chars(text.data() + start.size(), text.data() + text.size(), number);
  if (error != std::errc()) return std::nullopt;
  text.remove_prefix(static_cast<size_t>(end - text.data()));
  return number;
}

// Returns lockstep's event files by the time in their names. Other programs' files are left alone.
std::map<int64_t, fs::path> own_event_files(const fs::path& folder) {
  std::map<int64_t, fs::path> files;
  for (const auto& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    std::string_view rest = name;
    const auto time = take_numbered(rest, kEventFileStart);
    if (time && rest == kEventFileEnd) files[*time] = entry.path();
  }
  return files;
}

struct SampleName {
  int64_t step;
  std::string tag;
};

// NAME/step-N.png has the tag samples/NAME, and NAME/step-N-I.wav has samples/NAME/I.
std::optional<SampleName> parse_sample_name(const fs::path& name) {
  if (name.extension() != ".png" && name.extension() != ".wav") return std::nullopt;
  const std::string stem = name.stem();
  std::string_view rest = stem;
  const auto step = take_numbered(rest, "step-");
  if (!step) return std::nullopt;
  std::string tag = "samples/" + printable(name.parent_path().string());
  if (const auto item = take_numbered(rest, "-")) tag += fmt::format("/{}", *item);
  return rest.empty() ? std::optional(SampleName{*step, tag}) : std::nullopt;
}

// The last step in the event files, which may lack some of its records.
struct EventsEnd {
  int64_t step = -1;
  std::set<std::string> tags;  // The first tag of each of the step's records.

  bool lacks(int64_t other, const std::string& tag) const {
    return other > step || (other == step && !tags.contains(tag));
  }
};

EventsEnd cut_events_after(const std::map<int64_t, fs::path>& files, int64_t last_step) {
  EventsEnd end;
  for (const auto& [time, file] : std::views::reverse(files)) {
    int64_t first = INT64_MAX;
    const auto note = [&](int64_t step, std::string_view tag) {
      first = std::min(first, step);
      if (step > end.step) end = {step, {}};
      if (step == end.step) end.tags.emplace(tag);
    };
    const uint64_t size =
        events::read_until(file, last_step, note, events::find_last_steps(file, last_step));
    if (size < fs::file_size(file)) fs::resize_file(file, size);
    if (first < end.step) break;  // Older files hold only earlier steps.
  }
  return end;
}

// Returns the sample files that the event files lack, by step and tag.
std::map<std::pair<int64_t, std::string>, fs::path> samples_lacking(const fs::path& folder,
                                                                    const EventsEnd& end,
                                                                    int64_t last_step) {
  std::map<std::pair<int64_t, std::string>, fs::path> files;
  std::error_code absent;
  for (const auto& entry : fs::recursive_directory_iterator(folder, absent)) {
    const auto name = parse_sample_name(entry.path().lexically_relative(folder));
    if (name && name->step <= last_step && end.lacks(name->step, name->tag))
      files[{name->step, name->tag}] = entry.path();
  }
  return files;
}

events::Scalars scalars_of_line(const MetricLine& line) {
  events::Scalars scalars;
  for (const auto& [name, value] : line.fields.items()) {
    if (name != "step" && (value.is_number() || value.is_null()))
      scalars.emplace_back(printable(name), number_or_nan(value));
  }
  return scalars;
}

// Appends to `file` what the run folder has between `end` and `last_step`, in the order of steps.
void catch_up(const fs::path& run, const EventsEnd& end, int64_t last_step, const fs::path& file) {
  auto samples = samples_lacking(run / "samples", end, last_step);
  std::string records;
  const auto add = [&](const std::string& record) {
    records += record;
    if (records.size() > 1'000'000) append_to_file(file, std::exchange(records, ""));
  };
  double time = unix_time();  // A sample takes the time of the line before it.
  const auto add_samples_before = [&](int64_t step) {
    while (!samples.empty() && samples.begin()->first.first < step) {
      const auto sample = samples.extract(samples.begin());
      const auto& [its_step, tag] = sample.key();
      add(events::media_record({time, its_step}, tag, read_file(sample.mapped())).value_or(""));
    }
  };
  read_metrics_from(run, end.step, [&](const MetricLine& line) {
    add_samples_before(line.step);
    time = line.time;
    if (line.kind == "event" || line.step < end.step || line.step > last_step) return true;
    const events::Scalars scalars = scalars_of_line(line);
    if (!scalars.empty() && end.lacks(line.step, scalars[0].first))
      add(events::scalars_record({time, line.step}, scalars));
    return true;
  });
  add_samples_before(INT64_MAX);
  append_to_file(file, records);
}

}  // namespace

TensorBoard::TensorBoard(const fs::path& run, int64_t step) {
  try {
    const fs::path folder = run / "tensorboard";
    make_folder(folder);
    const auto files = own_event_files(folder);
    const EventsEnd end = cut_events_after(files, step);
    // Readers go by the order of names, and this host's clock may be behind the last one's.
    const double now = unix_time();
    const int64_t time =
        std::max(static_cast<int64_t>(now), files.empty() ? 0 : files.rbegin()->first + 1);
    file_ = folder / fmt::format("{}{:010}{}", kEventFileStart, time, kEventFileEnd);
    append_to_file(file_, events::opening_records({now, end.step + 1}));
    catch_up(run, end, step, file_);
  } catch (const std::exception& error) {
    give_up(error);
  }
}

void TensorBoard::add_metrics(int64_t step, const MetricFields& fields) {
  events::Scalars scalars;
  for (const auto& [name, value] : fields) {
    if (const auto* real = std::get_if<double>(&value))
      scalars.emplace_back(printable(name), std::isfinite(*real) ? *real : NAN);
    if (const auto* whole = std::get_if<int64_t>(&value))
      scalars.emplace_back(printable(name), static_cast<double>(*whole));
  }
  if (!scalars.empty()) append(events::scalars_record({unix_time(), step}, scalars));
}

void TensorBoard::add_sample(const fs::path& name, std::string_view bytes) {
  const auto sample = parse_sample_name(name);
  if (!sample) return;
  if (const auto record = events::media_record({unix_time(), sample->step}, sample->tag, bytes))
    append(*record);
}

void TensorBoard::append(std::string_view records) {
  try {
    if (!file_.empty()) append_to_file(file_, records);
  } catch (const Error& error) {
    give_up(error);
  }
}

void TensorBoard::give_up(const std::exception& error) {
  file_.clear();
  log::warning("{}. The run goes on without TensorBoard's files, and a resume completes them",
               error.what());
}

}  // namespace lockstep
