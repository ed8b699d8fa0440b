#include "store/manifest.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <sstream>
#include <utility>

#include "core/checksum.h"
#include "core/file_system.h"
#include "core/json.h"
#include "core/shape_limits.h"
#include "core/text.h"

namespace lockstep {
namespace {

using StoreJson = nlohmann::ordered_json;

constexpr std::string_view kFormatName = "lockstep-store";
constexpr uint64_t kContentBase = 0x9e3779b97f4a7c15ULL;
constexpr uint64_t kMaxStoreManifestBytes = 1'000'000'000;  // Millions of rejects fit.

// Damage is a plain `Error` here, to which the callers add the file and the cure.
StoreJson parse_store_json(std::string_view text) {
  if (json_nests_too_deeply(text)) fail("it nests too deeply");
  StoreJson json = StoreJson::parse(text, nullptr, false);
  if (!json.is_object()) fail("it is not a JSON object");
  return json;
}

int64_t count_at(const StoreJson& json, const std::string& key) {
  try {
    return json_count(json.at(key));
  } catch (const InputError& error) {
    fail("\"{}\" {}", key, error.what());
  }
}

uint64_t size_at(const StoreJson& json, const std::string& key) {
  return static_cast<uint64_t>(count_at(json, key));
}

uint64_t from_hex(const StoreJson& value) {
  const auto& text = value.get_ref<const std::string&>();
  if (text.size() != 16 || text.find_first_not_of("0123456789abcdef") != std::string::npos) {
    fail("\"{}\" is no checksum", text);
  }
  return std::stoull(text, nullptr, 16);
}

// JSON has no infinity, which the squares of huge numbers reach.
double number_or_infinity(const StoreJson& value) {
  return value.is_null() ? std::numeric_limits<double>::infinity() : value.get<double>();
}

// Names need not be UTF-8, as JSON must be.
std::string dump_store_json(const StoreJson& json, int indent) {
  return json.dump(indent, ' ', false, StoreJson::error_handler_t::replace);
}

/// The fields that a manifest and a shard's summary share.
StoreJson common_fields(const ShardOrigin& origin, int64_t items, const std::vector<Moments>& all) {
  const StoreSettings& settings = origin.settings;
  StoreJson json = {{"format", kFormatName},
                    {"version", kStoreVersion},
                    {"kind", name_of(settings.kind)},
                    {"items", items},
                    {"sample_rate", settings.sample_rate},
                    {"label_names", settings.label_names},
                    {"fields", settings.fields},
                    {"options", settings.options},
                    {"tallies", origin.tallies},
                    {"moments", StoreJson::array()},
                    {"rejected", StoreJson::array()}};
  for (const Moments& moments : all) {
    if (moments.count == 0) continue;
    json["moments"].push_back({{"count", moments.count},
                               {"sum", moments.sum},
                               {"sum_of_squares", moments.sum_of_squares},
                               {"min", moments.min},
                               {"max", moments.max}});
  }
  for (const Reject& reject : origin.rejected) {
    json["rejected"].push_back(
        {{"name", printable(reject.name)}, {"reason", printable(reject.reason)}});
  }
  return json;
}

ShardSummary parse_common_fields(const StoreJson& json) {
  ShardSummary summary;
  StoreSettings& settings = summary.origin.settings;
  const auto kind = store_kind_named(json.at("kind").get<std::string>());
  if (!kind) fail("{} is no kind of store", json.at("kind").dump());
  settings.kind = *kind;
  summary.items = count_at(json, "items");
  settings.sample_rate = count_at(json, "sample_rate");
  json.at("label_names").get_to(settings.label_names);
  json.at("options").get_to(settings.options);
  if (json.contains("fields")) json.at("fields").get_to(settings.fields);
  for (const auto& tally : json.at("tallies").items()) {
    summary.origin.tallies[tally.key()] = count_at(json.at("tallies"), tally.key());
  }
  for (const StoreJson& moments : json.at("moments")) {
    summary.moments.push_back({count_at(moments, "count"), number_or_infinity(moments.at("sum")),
                               number_or_infinity(moments.at("sum_of_squares")), moments.at("min"),
                               moments.at("max")});
  }
  for (const StoreJson& reject : json.at("rejected")) {
    summary.origin.rejected.push_back({reject.at("name"), reject.at("reason")});
  }
  return summary;
}

// An extreme is a line of text, "ITEM ENCODING LABEL SIDES...", which keeps a manifest short.
void add_index_facts(StoreJson& json, const std::optional<IndexFacts>& facts) {
  if (!facts) return;
  json["item_bytes"] = facts->item_bytes;
  json["axes"] = facts->axes;
  json["are_numbers"] = facts->are_numbers;
  StoreJson& extremes = json["extremes"] = StoreJson::array();
  for (const ItemForm& form : facts->extremes) {
    extremes.push_back(fmt::format("{} {} {} {}", form.item, name_of(form.encoding), form.label,
                                   fmt::join(form.shape, " ")));
  }
}

ItemForm parse_extreme(const std::string& text) {
  std::istringstream words(text);
  ItemForm form;
  std::string name;
  const bool has_head = static_cast<bool>(words >> form.item >> name >> form.label);
  for (int64_t side = 0; words >> side;) form.shape.push_back(side);
  const auto encoding = encoding_named(name);
  if (!has_head || !words.eof() || !encoding || form.label < kNoLabel ||
      !bytes_of_shape(1, form.shape)) {
    fail("\"{:.80}\" describes no item", text);
  }
  form.encoding = *encoding;
  return form;
}

std::optional<IndexFacts> parse_index_facts(const StoreJson& json, const StoreSettings& settings) {
  if (!json.contains("item_bytes")) {
    if (!settings.fields.empty()) fail("it has fields, but a shard of format 1");
    return std::nullopt;
  }
  IndexFacts facts{size_at(json, "item_bytes"), count_at(json, "axes")};
  json.at("are_numbers").get_to(facts.are_numbers);
  const int64_t items = count_at(json, "items");
  for (const StoreJson& text : json.at("extremes")) {
    const int64_t least = facts.extremes.empty() ? 0 : facts.extremes.back().item + 1;
    const ItemForm& form = facts.extremes.emplace_back(parse_extreme(text));
    if (form.item < least || form.item >= items) fail("{} is out of place", text.dump());
  }
  if (facts.item_bytes > size_at(json, "bytes") || std::cmp_greater(facts.axes, kMaxAxes) ||
      facts.are_numbers.size() != settings.fields.size() ||
      facts.extremes.empty() != (items == 0)) {
    fail("what it says of a shard's index cannot be so");
  }
  return facts;
}

void parse_editions(const StoreJson& json, Manifest& manifest) {
  for (const StoreJson& entry : json.value("editions", StoreJson::array())) {
    const Manifest::Edition edition{entry.at("identity"), count_at(entry, "shards"),
                                    count_at(entry, "classes")};
    const int64_t least = manifest.editions.empty() ? 0 : manifest.editions.back().shards;
    if (edition.shards <= least || edition.shards > std::ssize(manifest.shards) ||
        edition.classes > std::ssize(manifest.settings.label_names)) {
      fail("its edition {} has more than the store", edition.identity);
    }
    manifest.editions.push_back(edition);
  }
}

Manifest parse_manifest(const StoreJson& json) {
  ShardSummary common = parse_common_fields(json);
  Manifest manifest{.settings = std::move(common.origin.settings),
                    .identity = json.at("identity"),
                    .items = common.items,
                    .moments = std::move(common.moments),
                    .rejected = std::move(common.origin.rejected),
                    .tallies = std::move(common.origin.tallies)};
  int64_t items = 0;
  for (const StoreJson& entry : json.at("shards")) {
    const Manifest::Shard shard{entry.at("file"),
                                entry.at("fingerprint"),
                                count_at(entry, "items"),
                                size_at(entry, "bytes"),
                                size_at(entry, "file_size"),
                                from_hex(entry.at("checksum")),
                                parse_index_facts(entry, manifest.settings)};
    if (shard.file.find_first_of(std::string_view("/\0", 2)) != std::string::npos) {
      fail("\"{}\" is no shard's name", shard.file);
    }
    if (__builtin_add_overflow(items, shard.items, &items)) {
      fail("{} cannot have {} items", shard.file, shard.items);
    }
    manifest.shards.push_back(shard);
  }
  if (items != manifest.items) fail("it counts {} items, but its shards {}", manifest.items, items);
  if (manifest.settings.kind == StoreKind::kAudio && items > 0 &&
      manifest.settings.sample_rate == 0) {
    fail("its audio has no sample rate");
  }
  parse_editions(json, manifest);
  return manifest;
}

bool has_shards(const fs::path& folder) {
  try {
    return std::ranges::any_of(names_in_folder(folder), [](const std::string& name) {
      return matches_pattern("shard-*.h5", name);
    });
  } catch (const InputError&) {
    return false;
  }
}

void require_manifest(const fs::path& store) {
  // Reading it will say what else is wrong.
  if (type_of_path(store / kManifestName) != fs::file_type::not_found) return;
  if (!path_exists(store)) {
    fail_input("there is no store at {}; make one with `lockstep pack`", store.string());
  }
  if (type_of_path(store) != fs::file_type::directory) {
    fail_input("{} is a file, but a store is a folder that `lockstep pack` makes", store.string());
  }
  if (has_shards(store)) {
    fail_input("the store {} is unfinished: it has no {}; run the same `lockstep pack` again",
               store.string(), kManifestName);
  }
  fail_input("{} is not a store: it has no {}; make one from it with `lockstep pack`",
             store.string(), kManifestName);
}

}  // namespace

std::string shard_name(int64_t number) {
  return fmt::format("shard-{:05}.h5", number);
}

int64_t channels_of(const StoreSettings& settings) {
  if (settings.kind != StoreKind::kAudio) return 0;
  const auto stated = settings.options.find("channels");
  return stated == settings.options.end() ? 1 : std::strtoll(stated->second.c_str(), nullptr, 10);
}

std::string describe_kind(const StoreSettings& settings) {
  std::string text = fmt::format("of kind \"{}\"", name_of(settings.kind));
  if (settings.sample_rate > 0) text += fmt::format(" at {} Hz", settings.sample_rate);
  if (channels_of(settings) > 1) text += fmt::format(" in {} channels", channels_of(settings));
  return text;
}

uint64_t join_contents(uint64_t before, uint64_t after, int64_t items_after) {
  uint64_t power = kContentBase;
  for (auto exponent = static_cast<uint64_t>(items_after); exponent != 0; exponent >>= 1U) {
    if ((exponent & 1U) != 0) before *= power;
    power *= power;
  }
  return before + after;
}

Manifest make_manifest(const std::vector<ShardSummary>& shards) {
  Manifest manifest;
  const auto model = std::ranges::max_element(
      shards, {}, [](const ShardSummary& shard) { return shard.items > 0; });
  if (model != shards.end()) manifest.settings = model->origin.settings;
  uint64_t content = 0;
  for (const ShardSummary& shard : shards) {
    StoreSettings settings = shard.origin.settings;
    if (shard.items == 0) settings.sample_rate = manifest.settings.sample_rate;
    if (settings.sample_rate != manifest.settings.sample_rate) {
      fail_input("{} is at {} Hz, but {} at {} Hz; choose one rate with --sample-rate", model->file,
                 manifest.settings.sample_rate, shard.file, settings.sample_rate);
    }
    if (settings != manifest.settings) {
      fail_input("{} and {} were packed with different settings; pack into an empty folder",
                 model->file, shard.file);
    }
    manifest.items += shard.items;
    content = join_contents(content, shard.content, shard.items);
    manifest.shards.push_back({shard.file, shard.origin.fingerprint, shard.items, shard.bytes,
                               shard.file_size, shard.checksum, shard.index});
    merge_moments(manifest.moments, shard.moments);
    const std::vector<Reject>& rejected = shard.origin.rejected;
    manifest.rejected.insert(manifest.rejected.end(), rejected.begin(), rejected.end());
    for (const auto& [what, count] : shard.origin.tallies) manifest.tallies[what] += count;
  }
  StoreJson identity = {name_of(manifest.settings.kind), manifest.settings.sample_rate,
                        manifest.settings.label_names, manifest.items, to_hex(content)};
  if (!manifest.settings.fields.empty()) identity.push_back(manifest.settings.fields);
  const std::string text = dump_store_json(identity, -1);
  manifest.identity = to_hex(checksum(text.data(), text.size()));
  return manifest;
}

Manifest append_to_manifest(const Manifest& before, const std::vector<ShardSummary>& added) {
  const Manifest more = make_manifest(added);
  const std::vector<std::string>& known = before.settings.label_names;
  StoreSettings settings = more.settings;
  settings.label_names.resize(known.size());
  if (more.items == 0) settings.sample_rate = before.settings.sample_rate;
  if (settings != before.settings || (known.empty() && !more.settings.label_names.empty()))
    fail_input("the new items differ from the store's in kind, rate, labels, fields or options");

  Manifest manifest = before;
  manifest.editions.push_back({before.identity, std::ssize(before.shards), std::ssize(known)});
  manifest.settings.label_names = more.settings.label_names;
  const std::string both = before.identity + more.identity;
  manifest.identity = to_hex(checksum(both.data(), both.size()));
  manifest.items += more.items;
  manifest.shards.insert(manifest.shards.end(), more.shards.begin(), more.shards.end());
  merge_moments(manifest.moments, more.moments);
  manifest.rejected.insert(manifest.rejected.end(), more.rejected.begin(), more.rejected.end());
  for (const auto& [what, count] : more.tallies) manifest.tallies[what] += count;
  return manifest;
}

Manifest remake_manifest(const std::vector<ShardSummary>& shards,
                         const std::vector<Manifest::Edition>& editions) {
  const auto added_after = [&](size_t done) {
    return std::vector(
        shards.begin() + (done == 0 ? 0 : editions[done - 1].shards),
        done < editions.size() ? shards.begin() + editions[done].shards : shards.end());
  };
  Manifest manifest = make_manifest(added_after(0));
  for (size_t done = 1; done <= editions.size(); ++done)
    manifest = append_to_manifest(manifest, added_after(done));
  return manifest;
}

void write_manifest(const fs::path& store, const Manifest& manifest) {
  StoreJson json = common_fields({manifest.settings, "", manifest.rejected, manifest.tallies},
                                 manifest.items, manifest.moments);
  json["identity"] = manifest.identity;
  json["shards"] = StoreJson::array();
  for (const Manifest::Shard& shard : manifest.shards) {
    json["shards"].push_back({{"file", shard.file},
                              {"items", shard.items},
                              {"bytes", shard.bytes},
                              {"file_size", shard.file_size},
                              {"checksum", to_hex(shard.checksum)},
                              {"fingerprint", shard.fingerprint}});
    add_index_facts(json["shards"].back(), shard.index);
  }
  for (const Manifest::Edition& edition : manifest.editions) {
    json["editions"].push_back(
        {{"identity", edition.identity}, {"shards", edition.shards}, {"classes", edition.classes}});
  }
  write_file(store / kManifestName, dump_store_json(json, 1) + "\n");
}

Manifest read_manifest(const fs::path& store) {
  require_manifest(store);
  const fs::path file = store / kManifestName;
  const uint64_t size = InputFile(file).size();
  const std::string text = size <= kMaxStoreManifestBytes ? read_file(file) : "";
  try {
    if (size > kMaxStoreManifestBytes)
      fail("it has more than {}", format_bytes(kMaxStoreManifestBytes));
    const StoreJson json = parse_store_json(text);
    if (json.value("format", "") != kFormatName) {
      fail_input("{} is not a store: its {} describes something else", store.string(),
                 kManifestName);
    }
    if (const int64_t version = count_at(json, "version"); version > kStoreVersion) {
      fail_input("the store {} has format version {}, but this lockstep reads up to {}; upgrade it",
                 store.string(), version, kStoreVersion);
    }
    return parse_manifest(json);
  } catch (const InputError&) {
    throw;
  } catch (const std::bad_alloc&) {
    throw;
  } catch (const std::exception& error) {
    std::string_view reason = error.what();
    if (reason.starts_with("[json")) reason.remove_prefix(reason.find("] ") + 2);
    fail_input("{} is damaged ({}); delete it and run the same `lockstep pack` again",
               file.string(), reason);
  }
}

std::string to_json(const ShardSummary& summary) {
  StoreJson json = common_fields(summary.origin, summary.items, summary.moments);
  json["fingerprint"] = summary.origin.fingerprint;
  json["bytes"] = summary.bytes;
  json["content"] = to_hex(summary.content);
  add_index_facts(json, summary.index);
  return dump_store_json(json, -1);
}

ShardSummary parse_shard_summary(std::string_view text) {
  const StoreJson json = parse_store_json(text);
  ShardSummary summary = parse_common_fields(json);
  json.at("fingerprint").get_to(summary.origin.fingerprint);
  summary.bytes = size_at(json, "bytes");
  summary.content = from_hex(json.at("content"));
  summary.index = parse_index_facts(json, summary.origin.settings);
  return summary;
}

}  // namespace lockstep
