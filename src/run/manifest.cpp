// A checkpoint's manifest.json. docs/runs.md describes the format.
#include <cmath>
#include <nlohmann/json.hpp>

#include "core/checksum.h"
#include "core/json.h"
#include "core/random.h"
#include "core/text.h"
#include "run/checkpoints.h"

namespace lockstep {

// Reading stays field by field, since the library would cast a count such as -1 or 1.5 in silence.
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_ONLY_SERIALIZE(Progress::Best, metric, mode, step, value)

namespace {

constexpr const char* kCheckpointFormat = "lockstep-checkpoint";
constexpr size_t kMaxCheckpointManifestBytes = 100'000'000;

// JSON has no NaN: such a value is written as null.
double number_or_nan(const nlohmann::json& value) {
  return value.is_null() ? NAN : value.get<double>();
}

std::string manifest_checksum(const nlohmann::json& body) {
  const std::string text = body.dump();
  return to_hex(checksum(text.data(), text.size()));
}

// A later format may compute its checksum in another way, so a mismatch alone proves no damage.
// A checksum that fits once a known version is put back does.
void refuse_newer(nlohmann::json body, const std::string& stated, const char* key, int known,
                  const fs::path& folder) {
  const int64_t version = json_count(body.at(key));
  if (version <= known) return;
  for (int earlier = 1; earlier <= known; ++earlier) {
    body[key] = earlier;
    if (manifest_checksum(body) != stated) continue;
    fail_input("has {} {}, but does not match its checksum, which is that of {}", key, version,
               earlier);
  }
  throw NewerCheckpoint(
      fmt::format("{} has {} {}, and this lockstep knows only up to {}; use a newer one",
                  folder.string(), key, version, known));
}

// The files are opened below the checkpoint's folder, and the networks' names are read off theirs.
void check_checkpoint_file_name(const std::string& name) {
  const bool is_plain = name.find_first_of(std::string_view("/\0", 2)) == std::string::npos;
  if (is_plain &&
      (!name.starts_with("network.") || matches_pattern("network.?*.safetensors", name)))
    return;
  fail_input("lists '{}', which is no file of a checkpoint", name);
}

// The first release wrote no record.
void read_record(const nlohmann::json& json, Progress& progress) {
  if (!json.contains("tables")) return;
  json.at("tables").get_to(progress.tables);
  json.at("validates_average").get_to(progress.validates_average);
  for (const auto& step : json.at("former_bests")) progress.kept_steps.insert(json_count(step));
  json.at("validation_pending").get_to(progress.validation_pending);
}

Progress progress_from(const nlohmann::json& json) {
  Progress progress;
  progress.step = json_count(json.at("step"));
  json.at("uninitialized").get_to(progress.uninitialized);
  for (const auto& [phase, skips] : json.at("skips_in_a_row").items()) {
    progress.skips_in_a_row[phase] = json_count(skips);
  }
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
                                json_count(state.at("stale")), json_count(state.at("resting"))};
  }
  if (const auto& best = json.at("best"); !best.is_null()) {
    progress.best = Progress::Best{best.at("metric"), best.at("mode"), json_count(best.at("step")),
                                   number_or_nan(best.at("value"))};
  }
  if (json.contains("early_stop")) {
    const auto& state = json.at("early_stop");
    const auto& best = state.at("best");
    progress.early_stop = {state.at("metric"), state.at("mode"),
                           best.is_null() ? std::nullopt : std::optional(best.get<double>()),
                           json_count(state.at("stale"))};
  }
  progress.unreported = json.value("unreported", false);
  if (json.contains("audited")) progress.audited = json_count(json.at("audited"));
  if (json.contains("bad_blocks")) json.at("bad_blocks").get_to(progress.bad_blocks);
  read_record(json, progress);
  return progress;
}

// The caller puts "manifest.json" before the text of each error.
Checkpoint parse_checkpoint_manifest(const std::string& text, const fs::path& folder) {
  if (text.size() > kMaxCheckpointManifestBytes) {
    fail_input("has more than {}", format_bytes(kMaxCheckpointManifestBytes));
  }
  if (json_nests_too_deeply(text)) fail_input("nests too deeply");
  auto json = nlohmann::json::parse(text);
  if (json.value("format", "") != kCheckpointFormat) fail_input("is not a checkpoint's");
  const std::string stated = json["xxh3"].is_string() ? json["xxh3"].get<std::string>() : "";
  json.erase("xxh3");
  refuse_newer(json, stated, "version", kCheckpointVersion, folder);
  refuse_newer(json, stated, "random_version", kRandomVersion, folder);
  if (stated != manifest_checksum(json)) fail_input("does not match its checksum");

  Checkpoint checkpoint{folder, progress_from(json), {}};
  for (const auto& [name, file] : json.at("files").items()) {
    check_checkpoint_file_name(name);
    const std::string sum = file.at("xxh3");
    checkpoint.files[name] = {static_cast<uint64_t>(json_count(file.at("bytes"))),
                              std::strtoull(sum.c_str(), nullptr, 16)};
  }
  return checkpoint;
}

}  // namespace

std::string Checkpoint::manifest() const {
  nlohmann::json json = {
      {"format", kCheckpointFormat},
      {"version", kCheckpointVersion},
      {"random_version", kRandomVersion},
      {"step", progress.step},
      {"uninitialized", progress.uninitialized},
      {"skips_in_a_row", progress.skips_in_a_row},
      {"stores", progress.stores},
      {"validation", progress.validation},
      {"unlogged", nlohmann::json::object()},
      {"best", progress.best ? nlohmann::json(*progress.best) : nlohmann::json()},
      {"plateaus", nlohmann::json::object()},
      {"platform", progress.platform},
      {"exact", progress.exact},
      {"save_seconds", progress.save_seconds},
      {"validation_seconds", progress.validation_seconds},
      {"tables", progress.tables},
      {"validates_average", progress.validates_average},
      {"former_bests", progress.kept_steps},
      {"validation_pending", progress.validation_pending},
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
  if (progress.unreported) json["unreported"] = true;
  if (progress.audited) json["audited"] = *progress.audited;
  if (!progress.bad_blocks.empty()) json["bad_blocks"] = progress.bad_blocks;
  if (const auto& state = progress.early_stop) {
    json["early_stop"] = {{"metric", state->metric},
                          {"mode", state->mode},
                          {"best", state->best.value_or(NAN)},
                          {"stale", state->stale}};
  }
  for (const auto& [name, file] : files) {
    json["files"][name] = {{"bytes", file.bytes}, {"xxh3", to_hex(file.checksum)}};
  }
  json["xxh3"] = manifest_checksum(json);
  return json.dump(2) + '\n';
}

Checkpoint Checkpoint::from_manifest(const std::string& text, const fs::path& folder) {
  try {
    return parse_checkpoint_manifest(text, folder);
  } catch (const NewerCheckpoint&) {
    throw;
  } catch (const InputError& error) {
    fail_input("manifest.json {}", error.what());
  } catch (const nlohmann::json::exception&) {
    fail_input("manifest.json is malformed");
  }
}

}  // namespace lockstep
