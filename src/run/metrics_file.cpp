#include "run/metrics_file.h"

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>
#include <optional>
#include <ranges>

#include "core/error.h"
#include "core/file_system.h"
#include "core/json.h"
#include "run/checkpoints.h"
#include "run/clock.h"

namespace lockstep {
namespace {

constexpr uint64_t kLineBlockBytes = 32'768;

struct LineHead {
  int64_t step = 0;
  bool is_event = false;
};

// Returns nothing for a torn line.
std::optional<LineHead> head_of(std::string_view line) {
  if (json_nests_too_deeply(line)) return std::nullopt;
  auto json = nlohmann::json::parse(line, nullptr, false);
  if (!json.is_object() || !json["step"].is_number_integer()) return std::nullopt;
  return LineHead{json["step"].get<int64_t>(), json["kind"] == "event"};
}

void overwrite_bytes(const fs::path& file, uint64_t offset, const std::string& bytes) {
  with_retries([&] {
    std::fstream stream(file, std::ios::binary | std::ios::in | std::ios::out);
    stream.seekp(static_cast<std::streamoff>(offset)).write(bytes.data(), std::ssize(bytes));
    if (!stream.flush()) fail_on_path("write", file);
  });
}

// What a rewind does to the file.
struct RewindPlan {
  uint64_t old_size = 0;
  uint64_t new_size = 0;
  bool lacks_newline = false;
  std::vector<std::pair<uint64_t, size_t>> holes;  // The dropped lines that precede kept ones.
  std::vector<std::string> later_lines;            // The last comes first.
};

RewindPlan plan_rewind(const fs::path& file, int64_t step, bool keeps_events) {
  RewindPlan plan;
  read_lines_backward(file, [&](uint64_t offset, std::string_view line) {
    plan.old_size = std::max(plan.old_size, offset + line.size());
    const std::optional<LineHead> head = head_of(line);
    if (head && head->step <= step + (keeps_events && head->is_event ? 1 : 0)) {
      if (plan.new_size == 0) {
        plan.new_size = offset + line.size();
        plan.lacks_newline = !line.ends_with('\n');
      }
      // A write that failed just before the save has left a torn line among the last kept ones.
      return head->step >= step || plan.new_size - offset < kLineBlockBytes;
    }
    if (head) plan.later_lines.push_back(std::string(line) + (line.ends_with('\n') ? "" : "\n"));
    if (plan.new_size > 0) plan.holes.emplace_back(offset, line.size());
    return true;
  });
  return plan;
}

}  // namespace

void read_lines(const fs::path& file, uint64_t offset, const LineVisitor& visit) {
  std::ifstream lines;
  retry_in_run_folder([&] {
    lines.open(file, std::ios::binary);
    if (lines.is_open() || errno == ENOENT || errno == ENOTDIR) return;
    throw fs::filesystem_error("open", file, {errno, std::generic_category()});
  });
  if (!lines.is_open()) return;
  // A stream, unlike an `InputFile`, takes no offence if a resume shortens the file meanwhile.
  lines.seekg(static_cast<std::streamoff>(offset));
  for (std::string line; std::getline(lines, line); offset += line.size()) {
    if (!lines.eof()) line += '\n';
    if (!visit(offset, line)) return;
  }
  if (lines.bad()) fail("cannot read {}: {}", file.string(), system_error_text());
}

void read_lines_backward(const fs::path& file, const LineVisitor& visit) {
  if (type_of_path(file) == fs::file_type::not_found) return;
  const InputFile input(file);
  std::string unvisited;
  for (uint64_t start = input.size(); start > 0;) {
    // The blocks grow with a line that outlasts them, which keeps the copying linear.
    std::string block(std::min(start, std::max(kLineBlockBytes, unvisited.size())), '\0');
    start -= block.size();
    input.read(start, block.data(), block.size());
    unvisited.insert(0, block);
    while (!unvisited.empty()) {
      const size_t newline =
          std::string_view(unvisited).substr(0, unvisited.size() - 1).rfind('\n');
      if (newline == std::string::npos && start > 0) break;
      const size_t first = newline == std::string::npos ? 0 : newline + 1;
      if (!visit(start + first, std::string_view(unvisited).substr(first))) return;
      unvisited.resize(first);
    }
  }
}

void MetricsFile::append(const std::string& kind, int64_t step, const MetricFields& fields) const {
  nlohmann::ordered_json line = {{"kind", kind}, {"step", step}, {"time", unix_time()}};
  for (const auto& field : fields) {
    std::visit([&](const auto& value) { line[field.first] = value; }, field.second);
  }
  append_to_file(file_, line.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + '\n');
}

void MetricsFile::rewind_to(int64_t step, bool keeps_events) const {
  const RewindPlan plan = plan_rewind(file_, step, keeps_events);
  if (!plan.later_lines.empty()) {
    std::string discarded;
    for (const std::string& line : std::views::reverse(plan.later_lines)) discarded += line;
    const fs::path aside = file_.parent_path() / "metrics.discarded.jsonl";
    append_to_file(aside, discarded);
    sync_path(aside);
  }
  // JSON may start with spaces, so a hole becomes part of the next line, and no kept byte moves.
  for (const auto& [offset, size] : plan.holes)
    overwrite_bytes(file_, offset, std::string(size, ' '));
  if (plan.new_size < plan.old_size)
    retry_in_run_folder([&] { fs::resize_file(file_, plan.new_size); });
  if (plan.lacks_newline) append_to_file(file_, "\n");
  sync();
}

void MetricsFile::sync() const {
  if (fs::exists(file_)) sync_path(file_);
}

}  // namespace lockstep
