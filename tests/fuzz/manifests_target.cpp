// An input is JSON text. Its first byte says whose: a checkpoint's manifest, a store's, or a
// shard's summary.
#include <nlohmann/json.hpp>

#include "core/checksum.h"
#include "core/json.h"
#include "fuzz/manifests.h"
#include "fuzz/target.h"
#include "run/checkpoints.h"
#include "store/manifest.h"

namespace lockstep::fuzz {
namespace {

bool check_checkpoint_manifest(const std::string& text) {
  Checkpoint checkpoint;
  if (!accepts([&] { checkpoint = Checkpoint::from_manifest(text, "step"); })) return false;
  require(checkpoint.progress.step >= 0, "steps count from 0");
  for (const auto& [name, file] : checkpoint.files) {
    require(name.find('/') == std::string::npos, "a checkpoint's files lie in its folder");
  }
  require(checkpoint.networks().size() <= checkpoint.files.size(), "each network has a file");
  const std::string written = checkpoint.manifest();
  require(Checkpoint::from_manifest(written, {}).manifest() == written, "a manifest reads back");
  return true;
}

bool check_store_manifest(std::string_view text) {
  scratch_file(std::string(kManifestName), text);
  Manifest manifest;
  if (!accepts([&] { manifest = read_manifest(scratch_folder()); })) return false;
  int64_t left = manifest.items;
  for (const Manifest::Shard& shard : manifest.shards) {
    require(shard.file.find('/') == std::string::npos, "a store's shards lie in its folder");
    require(shard.items >= 0 && shard.items <= left, "a shard has some of the store's items");
    left -= shard.items;
  }
  require(left == 0, "the shards have all the items");
  const bool has_sound = manifest.settings.kind == StoreKind::kAudio && manifest.items > 0;
  require(manifest.settings.sample_rate >= (has_sound ? 1 : 0), "sound has a sample rate");
  return true;
}

// Its one caller reports any exception as damage to the shard.
bool check_shard_summary(std::string_view text) {
  ShardSummary summary;
  try {
    summary = parse_shard_summary(text);
  } catch (const Error&) {
    return false;
  } catch (const nlohmann::json::exception&) {
    return false;
  }
  const ShardSummary again = parse_shard_summary(to_json(summary));
  require(again.origin.settings == summary.origin.settings && again.items == summary.items &&
              again.bytes == summary.bytes && again.content == summary.content &&
              again.origin.tallies == summary.origin.tallies,
          "a summary reads back");
  return true;
}

bool run_manifests(std::string_view input) {
  if (input.empty()) return false;
  const std::string text(input.substr(1));
  if (input[0] == 'c') return check_checkpoint_manifest(text);
  // A mutation never keeps the checksum, behind which lies most of the parser.
  if (input[0] == 'C') return check_checkpoint_manifest(with_fresh_checksum(text));
  return input[0] == 'S' ? check_store_manifest(text) : check_shard_summary(text);
}

std::vector<std::string> manifest_seeds() {
  const Checkpoint checkpoint{.progress = {.step = 20,
                                           .uninitialized = {{"net", {"bias"}}},
                                           .skips_in_a_row = {{"fit", 1}},
                                           .stores = {{"image", "ab"}},
                                           .unlogged = {{"loss", {1.5, 2}}},
                                           .validation = {{"loss", 0.25}},
                                           .best = Progress::Best{"loss", "min", 10, 0.25},
                                           .plateaus = {{"fit", {0.5, 0.25, 1, 2}}}},
                              .files = {{network_file_name("net"), {80, 7}}}};
  const ShardSummary summary{.origin = {{StoreKind::kAudio, 8000, {"cat"}, {{"rows", "no"}}},
                                        "f",
                                        {{"a.wav", "empty"}},
                                        {{"downmixed", 1}}},
                             .items = 2,
                             .bytes = 8,
                             .moments = {{4, 1, 2, -1, 1}},
                             .file = shard_name(0)};
  write_manifest(scratch_folder(), make_manifest({summary}));
  const auto compact = [](const std::string& text) { return nlohmann::json::parse(text).dump(); };
  return {'c' + compact(checkpoint.manifest()), 'C' + compact(checkpoint.manifest()),
          'C' + compact(Checkpoint().manifest()),
          'S' + compact(read_file(scratch_folder() / kManifestName)), 's' + to_json(summary)};
}

}  // namespace

std::string with_fresh_checksum(const std::string& manifest) {
  if (json_nests_too_deeply(manifest)) return manifest;
  auto json = nlohmann::json::parse(manifest, nullptr, false);
  if (!json.is_object()) return manifest;
  json.erase("xxh3");
  const std::string body = json.dump();
  json["xxh3"] = to_hex(checksum(body.data(), body.size()));
  return json.dump();
}

Target manifests_target() {
  return {"manifests",
          run_manifests,
          manifest_seeds,
          {"null", "true", "[]", "{}", "\"\"", "-1", "0.5", "1e99", "9223372036854775807",
           "18446744073709551615", "\\u0000", "../", "network.", ".safetensors", "image", "array",
           "[[[[[["}};
}

}  // namespace lockstep::fuzz
