#include "store/packed_stores.h"

#include <algorithm>
#include <cstring>

#include "core/log.h"
#include "media/audio.h"

namespace lockstep::testing {

std::string ramp_wav(int first, int length, int64_t rate) {
  Audio audio{.sample_rate = rate};
  for (int t = 0; t < length; ++t) audio.samples.push_back(static_cast<float>(first + t) / 32768);
  return encode_wav(audio);
}

void PackTest::SetUp() {
  log::set_quiet(true);
}

void PackTest::TearDown() {
  log::set_quiet(false);
}

fs::path PackTest::put(const std::string& name, std::string_view bytes) const {
  fs::create_directories(path(name).parent_path());
  write_file(path(name), bytes, /*durable=*/false);
  return path(name);
}

void PackTest::put_clips(const std::vector<std::string>& names) {
  for (const std::string& name : names) put(name, ramp_wav(++clips_));
}

Manifest PackTest::pack(PackArguments given, const PackGroup& group) const {
  given.options.source = path(given.options.source.empty() ? "source" : given.options.source);
  given.options.store = path(given.options.store.empty() ? "store" : given.options.store);
  const PackOptions options = checked_options(given, 1);
  pack_store(options, group);
  return fs::exists(options.store / kManifestName) ? read_manifest(options.store) : Manifest{};
}

PackTest::Texts PackTest::column(const std::string& title) const {
  const Store store(path("store"));
  const std::vector<std::string>& titles = store.settings().fields;
  const auto place = static_cast<size_t>(std::ranges::find(titles, title) - titles.begin());
  Texts texts;
  for (int64_t item = 0; item < store.size(); ++item)
    texts[store.name(item)] = store.field(item, place);
  return texts;
}

PackTest::Texts PackTest::labels() const {
  const Store store(path("store"));
  const std::vector<std::string>& names = store.settings().label_names;
  Texts texts;
  for (int64_t item = 0; item < store.size(); ++item) {
    const int64_t label = store.label(item);
    texts[store.name(item)] = names.empty() ? std::to_string(label) : names.at(label);
  }
  return texts;
}

std::vector<int16_t> PackTest::samples(const std::string& name) const {
  const Store store(path("store"));
  for (int64_t item = 0; item < store.size(); ++item) {
    if (store.name(item) != name) continue;
    std::vector<uint8_t> buffer;
    const std::span<const uint8_t> bytes = store.read(item, buffer);
    std::vector<int16_t> levels(bytes.size() / 2);
    std::memcpy(levels.data(), bytes.data(), bytes.size());
    return levels;
  }
  return {};
}

}  // namespace lockstep::testing
