#include <algorithm>
#include <cmath>

#include "loader/augment/augmentation.h"
#include "loader/augment/colours.h"
#include "loader/augment/sound_store.h"
#include "loader/augment/sounds.h"

namespace lockstep {
namespace {

class Reverberation : public Augmentation {
 public:
  Reverberation() : Augmentation({.kinds = {StoreKind::kAudio}}) {}

  void declare_own(Options& options) override {
    options.add("store", store_, "A store of rooms' impulse responses, at the table's sample rate.")
        .required()
        .on_resume(OnResume::kFree);  // It may move; a resume compares its contents.
  }

  fs::path sound_store() const override { return store_; }

  void apply(FloatSample& sample, AugmentDraws& draws) const override {
    const int64_t item = draws.integer(0, draws.sounds().size() - 1);
    const int64_t length = draws.sounds().length(item);
    const Sound response = draws.sounds().read(item, 0, length);
    // All channels share one delay and one gain, which keeps the differences between them.
    const std::span all(response.values.const_data_ptr<float>(), response.values.numel());
    const double energy = energy_of(all) / static_cast<double>(response.values.size(1));
    if (energy < 1e-30) return;  // Silence is no room.
    const auto loudest = std::ranges::max_element(all, {}, [](float v) { return std::abs(v); });
    const int64_t delay = (loudest - all.begin()) % length;
    for (int64_t c = 0; c < sample.channels; ++c) {
      convolve_in_place(sample.channel(c), response.channel(c), delay);
    }
    scale_values(sample.all(), static_cast<float>(1 / std::sqrt(energy)), 0, sample.values);
  }

 private:
  fs::path store_;
};

}  // namespace

void register_reverb_augmentation(Registry<Augmentation>& all) {
  all.add<Reverberation>("reverb",
                         "Convolves audio with a random impulse response of another store, scaled "
                         "to unit energy. The length and the timing stay.");
}

}  // namespace lockstep
