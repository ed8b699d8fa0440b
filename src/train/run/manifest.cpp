// A checkpoint's manifest.json. docs/runs.md describes the format.
#include <cmath>
#include <nlohmann/json.hpp>

#include "core/checksum.h"
#include "core/random.h"
#include "train/run/checkpoints.h"

namespace lockstep {
namespace {

constexpr const char* kCheckpointFormat = "lockstep-checkpoint";

// JSON has no NaN: such a value is written as null.
double number_or_nan(const nlohmann::json& value) {
  return value.is_null() ? NAN : value.get<double>();
}

std::string manifest_checksum(const nlohmann::json& body) {
  const std::string text = body.dump();
  return to_hex(checksum(text.data(), text.size()));
}

void refuse_newer(const nlohmann::json& json, const char* key, int known, const fs::path& folder) {
  const auto version = json.at(key).get<int64_t>();
  if (version <= known) return;
  throw NewerCheckpoint(
      fmt::format("{} has {} {}, and this lockstep knows only up to {}; use a newer one",
                  folder.string(), key, version, known));
}

Progress progress_from(const nlohmann::json& json) {
  Progress progress;
  json.at("step").get_to(progress.step);
  json.at("uninitialized").get_to(progress.uninitialized);
  json.at("skips_in_a_row").get_to(progress.skips_in_a_row);
  json.at("stores").get_to(progress.stores);
  json.at("platform").get_to(progress.platform);
  json.at("exact").get_to(progress.exact);
  json.at("save_seconds").get_to(progress.save_seconds);
  json.at("validation_seconds").get_to(progress.validation_seconds);
  for (const auto& [name, mean] : json.at("unlogged").items()) {
    progress.unlogged[name] = {number_or_nan(mean.at("sum")), mean.at("count").get<double>()};
  }
  for (const auto& [name, value] : json.at("validation").items()) {
    progress.validation[name] = number_or_nan(value);
  }
  for (const auto& [phase, state] : json.at("plateaus").items()) {
    const auto& best = state.at("best");
    progress.plateaus[phase] = {state.at("factor"),
                                best.is_null() ? std::nullopt : std::optional(best.get<double>()),
                                state.at("stale"), state.at("resting")};
  }
  if (const auto& best = json.at("best"); !best.is_null()) {
    progress.best =
        Progress::Best{best.at("metric"), best.at("mode"), best.at("step"), best.at("value")};
  }
  return progress;
}

}  // namespace

std::string Checkpoint::manifest() const {
  nlohmann::json json = {{"format", kCheckpointFormat},
                         {"version", kCheckpointVersion},
                         {"random_version", kRandomVersion},
                         {"step", progress.step},
                         {"uninitialized", progress.uninitialized},
                         {"skips_in_a_row", progress.skips_in_a_row},
                         {"stores", progress.stores},
                         {"validation", progress.validation},
                         {"unlogged", nlohmann::json::object()},
                         {"best", nullptr},
                         {"plateaus", nlohmann::json::object()},
                         {"platform", progress.platform},
                         {"exact", progress.exact},
                         {"save_seconds", progress.save_seconds},
                         {"validation_seconds", progress.validation_seconds},
                         {"files", nlohmann::json::object()}};
  for (const auto& [name, mean] : progress.unlogged) {
    json["unlogged"][name] = {{"sum", mean.sum}, {"count", mean.count}};
  }
  for (const auto& [phase, state] : progress.plateaus) {
    json["plateaus"][phase] = {{"factor", state.factor},
                               {"best", state.best.value_or(NAN)},
                               {"stale", state.stale},
                               {"resting", state.resting}};
  }
  if (const auto& best = progress.best) {
    json["best"] = {{"metric", best->metric},
                    {"mode", best->mode},
                    {"step", best->step},
                    {"value", best->value}};
  }
  for (const auto& [name, file] : files) {
    json["files"][name] = {{"bytes", file.bytes}, {"xxh3", to_hex(file.checksum)}};
  }
  json["xxh3"] = manifest_checksum(json);
  return json.dump(2) + '\n';
}

Checkpoint Checkpoint::from_manifest(const std::string& text, const fs::path& folder) {
  const auto limit_depth = [](int depth, nlohmann::json::parse_event_t, nlohmann::json&) {
    if (depth > 16) fail_input("manifest.json nests too deeply");
    return true;
  };
  try {
    auto json = nlohmann::json::parse(text, limit_depth);
    if (json.value("format", "") != kCheckpointFormat)
      fail_input("manifest.json is not a checkpoint's");
    refuse_newer(json, "version", kCheckpointVersion, folder);
    refuse_newer(json, "random_version", kRandomVersion, folder);
    const std::string stated = json.at("xxh3");
    json.erase("xxh3");
    if (stated != manifest_checksum(json)) fail_input("manifest.json does not match its checksum");

    Checkpoint checkpoint{folder, progress_from(json), {}};
    for (const auto& [name, file] : json.at("files").items()) {
      const std::string sum = file.at("xxh3");
      checkpoint.files[name] = {file.at("bytes"), std::strtoull(sum.c_str(), nullptr, 16)};
    }
    return checkpoint;
  } catch (const nlohmann::json::exception&) {
    fail_input("manifest.json is malformed");
  }
}

}  // namespace lockstep
