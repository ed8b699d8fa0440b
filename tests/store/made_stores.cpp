#include "store/made_stores.h"

#include <fstream>
#include <numeric>

#include "store/shard_writer.h"

namespace lockstep::testing {

PackedItem ramp_clip(std::string name, int64_t length, int64_t first) {
  std::vector<int16_t> samples(length);
  std::iota(samples.begin(), samples.end(), static_cast<int16_t>(first));
  return numbers_item(std::move(name), Encoding::kInt16, {1, length}, samples);
}

Manifest write_store(const fs::path& folder, StoreKind kind, std::vector<PackedItem> items,
                     size_t per_shard, const std::vector<std::string>& label_names,
                     const std::vector<std::string>& fields) {
  make_folder(folder);
  const StoreSettings settings{kind, kind == StoreKind::kAudio ? 8000 : 0, label_names, {}, fields};
  std::vector<ShardSummary> shards;
  for (size_t first = 0; first < items.size(); first += per_shard) {
    ShardWriter writer(folder / shard_name(std::ssize(shards)));
    for (size_t i = first; i < std::min(first + per_shard, items.size()); ++i) {
      if (kind != StoreKind::kImage) measure(items[i], kind);
      writer.add(items[i]);
    }
    shards.push_back(writer.commit({settings}));
  }
  Manifest manifest = make_manifest(shards);
  write_manifest(folder, manifest);
  return manifest;
}

Manifest append_to_store(const fs::path& folder, std::vector<PackedItem> items,
                         const std::vector<std::string>& label_names) {
  const Manifest before = read_manifest(folder);
  StoreSettings settings = before.settings;
  if (!label_names.empty()) settings.label_names = label_names;
  ShardWriter writer(folder / shard_name(std::ssize(before.shards)));
  for (PackedItem& item : items) {
    measure(item, settings.kind);
    writer.add(item);
  }
  Manifest manifest = append_to_manifest(before, {writer.commit({settings})});
  write_manifest(folder, manifest);
  return manifest;
}

void flip_byte(const fs::path& file, uint64_t offset) {
  std::fstream stream(file, std::ios::in | std::ios::out | std::ios::binary);
  const int byte = stream.seekg(static_cast<std::streamoff>(offset)).get();
  stream.seekp(static_cast<std::streamoff>(offset)).put(static_cast<char>(byte ^ 0x10));
}

}  // namespace lockstep::testing
