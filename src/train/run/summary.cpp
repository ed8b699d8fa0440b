#include "train/run/summary.h"

#include <fmt/ranges.h>

#include <fstream>
#include <nlohmann/json.hpp>

#include "core/options.h"
#include "core/text.h"
#include "train/run/folder.h"

namespace lockstep {
namespace {

using Summary = nlohmann::ordered_json;

Summary summary_of_checkpoint(const Checkpoint& checkpoint) {
  const Progress& progress = checkpoint.progress;
  Summary summary = {{"kind", "checkpoint"},
                     {"step", progress.step},
                     {"networks", checkpoint.networks()},
                     {"exact", progress.exact}};
  for (const auto& [name, file] : checkpoint.files) summary["files"][name] = file.bytes;
  if (!progress.validation.empty()) summary["validation"] = progress.validation;
  if (const auto& best = progress.best)
    summary["best"] = {{"step", best->step}, {best->metric, best->value}};
  return summary;
}

Summary summary_of_run(const fs::path& run, bool verify) {
  const std::vector<int64_t> steps = checkpoint_steps(run);
  Summary summary = {{"kind", "run"}, {"step", 0}, {"steps", nullptr}, {"checkpoints", steps}};
  const Node recipe = parse_toml(read_file(run / "recipe.toml"), (run / "recipe.toml").string());
  const Node* length = recipe.find("run") != nullptr ? recipe.find("run")->find("steps") : nullptr;
  if (length != nullptr && length->as<int64_t>() != nullptr)
    summary["steps"] = *length->as<int64_t>();

  Problems damaged;
  for (const int64_t step : steps) {
    try {
      const Summary one = summary_of_checkpoint(find_checkpoint(
          checkpoint_folder(run, step), verify ? Verify::kAllFiles : Verify::kManifest));
      for (const char* key : {"step", "networks", "exact", "best"}) {
        if (one.contains(key)) summary[key] = one[key];
      }
    } catch (const InputError& error) {
      summary["damaged"].push_back(error.what());
      if (verify) damaged.add(error.what());
    }
  }
  damaged.throw_if_any();

  std::ifstream lines(run / "metrics.jsonl");
  for (std::string text; std::getline(lines, text);) {
    Summary line = Summary::parse(text, nullptr, false);
    if (!line.is_object() || !line["kind"].is_string()) continue;
    if (line["step"] > summary["step"]) summary["step"] = line["step"];
    const std::string kind = line["kind"];
    line.erase("kind");
    line.erase("time");
    summary["last_" + kind] = std::move(line);
  }
  return summary;
}

std::string plain_value(const Summary& value) {
  if (value.is_string()) return value;
  if (value.is_number_float()) return fmt::format("{:.6g}", value.get<double>());
  if (!value.is_array()) return value.dump();
  std::vector<std::string> parts;
  for (const Summary& item : value) parts.push_back(plain_value(item));
  return fmt::format("{}", fmt::join(parts, ", "));
}

}  // namespace

bool is_run_or_checkpoint(const fs::path& path) {
  std::error_code error;
  return names_a_run(path) && (!fs::exists(path, error) || fs::exists(path / "recipe.toml", error));
}

std::string summarize_run(const fs::path& path, bool json, bool verify) {
  const Summary summary = is_run_folder(path)
                              ? summary_of_run(path, verify)
                              : summary_of_checkpoint(find_checkpoint(
                                    path, verify ? Verify::kAllFiles : Verify::kManifest));
  if (json) return summary.dump(2, ' ', false, Summary::error_handler_t::replace) + '\n';
  std::string text;
  for (const auto& [key, value] : summary.items()) {
    text += value.is_object() ? key + ":\n" : fmt::format("{}: {}\n", key, plain_value(value));
    if (!value.is_object()) continue;
    for (const auto& [name, item] : value.items())
      text += fmt::format("  {}: {}\n", name, plain_value(item));
  }
  return printable(text, true) + (verify ? "Every checksum matches.\n" : "");
}

}  // namespace lockstep
