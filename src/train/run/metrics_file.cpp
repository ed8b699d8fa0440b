#include "train/run/metrics_file.h"

#include <fstream>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "train/run/clock.h"

namespace lockstep {

void MetricsFile::append(const std::string& kind, int64_t step, const MetricFields& fields) const {
  nlohmann::ordered_json line = {{"kind", kind}, {"step", step}, {"time", unix_time()}};
  for (const auto& field : fields) {
    std::visit([&](const auto& value) { line[field.first] = value; }, field.second);
  }
  append_to_file(file_, line.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + '\n');
}

void MetricsFile::rewind_to(int64_t step) const {
  if (!fs::exists(file_)) return;
  std::ifstream input(file_, std::ios::binary);
  if (!input) fail("cannot read {}: {}", file_.string(), system_error_text());
  // Rewritten rather than cut, since a crash can leave a torn line anywhere near the end.
  AtomicFile output(file_);
  std::string kept;
  for (std::string line; std::getline(input, line);) {
    const auto json = nlohmann::json::parse(line, nullptr, false);
    if (!json.is_object() || !json.contains("step") || json["step"] > step) continue;
    kept += line + '\n';
    if (kept.size() > 1'000'000) output.write(std::exchange(kept, ""));
  }
  if (input.bad()) fail("cannot read {}: {}", file_.string(), system_error_text());
  output.write(kept);
  output.commit();
}

void MetricsFile::sync() const {
  if (fs::exists(file_)) sync_path(file_);
}

}  // namespace lockstep
