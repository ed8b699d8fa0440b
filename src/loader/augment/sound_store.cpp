#include "loader/augment/sound_store.h"

#include <algorithm>
#include <array>

namespace lockstep {
namespace {

SampleReader open_sounds(const fs::path& folder, int64_t sample_rate) {
  const auto store = std::make_shared<const Store>(folder);
  if (store->kind() != StoreKind::kAudio) {
    fail_input("needs a store of audio, but {} is of kind \"{}\"", folder.string(),
               name_of(store->kind()));
  }
  if (store->size() == 0) fail_input("the store {} holds no items", folder.string());
  if (store->settings().sample_rate != sample_rate) {
    fail_input(
        "the table's audio is at {0} Hz, but {1} holds {2} Hz; pack it again with "
        "--sample-rate {0}",
        sample_rate, folder.string(), store->settings().sample_rate);
  }
  return {store, DataOptions(), std::array<int64_t, 1>{0}, std::nullopt};
}

}  // namespace

SoundStore::SoundStore(const fs::path& folder, int64_t sample_rate, int64_t channels)
    : reader_(open_sounds(folder, sample_rate)) {
  const int64_t own = reader_.sample_shape({1, 1}).front();
  if (own == 1 || own == channels) return;
  fail_input("{} has {} channels, but the table's audio has {}; pack it again with --channels 1",
             folder.string(), own, channels);
}

Sound SoundStore::read(int64_t item, int64_t first, int64_t count) const {
  const PixelSize extent = reader_.extent(item);
  const Pick pick{item, extent, {extent, {0, first, 1, count}}};
  return {reader_.read({&pick, 1}, {1, count}, false, false)};
}

}  // namespace lockstep
