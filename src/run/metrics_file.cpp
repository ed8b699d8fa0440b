#include "run/metrics_file.h"

#include <fstream>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "run/checkpoints.h"
#include "run/clock.h"

namespace lockstep {

std::ifstream open_lines(const fs::path& file) {
  std::ifstream lines;
  retry_in_run_folder([&] {
    lines.open(file, std::ios::binary);
    if (lines.is_open() || errno == ENOENT || errno == ENOTDIR) return;
    throw fs::filesystem_error("open", file, {errno, std::generic_category()});
  });
  return lines;
}

void MetricsFile::append(const std::string& kind, int64_t step, const MetricFields& fields) const {
  nlohmann::ordered_json line = {{"kind", kind}, {"step", step}, {"time", unix_time()}};
  for (const auto& field : fields) {
    std::visit([&](const auto& value) { line[field.first] = value; }, field.second);
  }
  append_to_file(file_, line.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + '\n');
}

void MetricsFile::rewind_to(int64_t step) const {
  std::ifstream input = open_lines(file_);
  if (!input.is_open()) return;
  // The file is rewritten, not truncated, since a crash can leave a torn line near the end.
  AtomicFile output(file_);
  std::string kept;
  std::string discarded;
  for (std::string line; std::getline(input, line);) {
    const auto json = nlohmann::json::parse(line, nullptr, false);
    if (!json.is_object() || !json.contains("step")) continue;
    (json["step"] > step ? discarded : kept) += line + '\n';
    if (kept.size() > 1'000'000) output.write(std::exchange(kept, ""));
  }
  if (input.bad()) fail("cannot read {}: {}", file_.string(), system_error_text());
  output.write(kept);
  if (!discarded.empty()) {
    const fs::path aside = file_.parent_path() / "metrics.discarded.jsonl";
    append_to_file(aside, discarded);
    sync_path(aside);
  }
  output.commit();
}

void MetricsFile::sync() const {
  if (fs::exists(file_)) sync_path(file_);
}

}  // namespace lockstep
