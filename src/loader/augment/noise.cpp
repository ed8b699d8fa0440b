#include <algorithm>
#include <cmath>

#include "loader/augment/augmentation.h"
#include "loader/augment/sound_store.h"
#include "loader/augment/sounds.h"

namespace lockstep {
namespace {

class AddedNoise : public Augmentation {
 public:
  AddedNoise() : Augmentation({.kinds = {StoreKind::kAudio}}) {}

  void declare_own(Options& options) override {
    options.add("store", store_, "A store of noises, at the table's sample rate.")
        .required()
        .on_resume(OnResume::kFree);  // It may move; a resume compares its contents.
    options.add("snr", snr_, "The signal-to-noise ratio in decibels: [least, most], or one ratio.")
        .required()
        .at_least(-120)
        .at_most(120);
  }

  void validate() override { range_ = draw_range("snr", snr_); }
  fs::path sound_store() const override { return store_; }

  void apply(FloatSample& sample, AugmentDraws& draws) const override {
    const double snr = draws.between(range_);
    const std::vector<float> noise = draw_noise(sample, draws);
    const double energy = energy_of(noise);
    if (energy < 1e-30) return;  // No gain brings silence to the ratio.
    const auto gain =
        static_cast<float>(std::sqrt(energy_of(sample.all()) / energy) * std::pow(10, -snr / 20));
    for (size_t i = 0; i < noise.size(); ++i) sample.values[i] += gain * noise[i];
  }

 private:
  /// Gives a random stretch of a random item, in the sample's shape. A short item goes round.
  static std::vector<float> draw_noise(const FloatSample& sample, AugmentDraws& draws) {
    const SoundStore& sounds = draws.sounds();
    const int64_t item = draws.integer(0, sounds.size() - 1);
    const int64_t stored = sounds.length(item);
    const int64_t length = sample.size.width;
    const bool loops = stored < length;
    const int64_t start = draws.integer(0, loops ? stored - 1 : stored - length);
    const Sound sound = loops ? sounds.read(item, 0, stored) : sounds.read(item, start, length);
    std::vector<float> noise;
    noise.reserve(sample.all().size());
    for (int64_t c = 0; c < sample.channels; ++c) {
      std::span<const float> rest = sound.channel(c).subspan(loops ? start : 0);
      for (int64_t missing = length; missing > 0; rest = sound.channel(c)) {
        const int64_t count = std::min(missing, std::ssize(rest));
        noise.insert(noise.end(), rest.begin(), rest.begin() + count);
        missing -= count;
      }
    }
    return noise;
  }

  fs::path store_;
  std::vector<double> snr_;
  DrawRange range_;
};

}  // namespace

void register_noise_augmentation(Registry<Augmentation>& all) {
  all.add<AddedNoise>("noise",
                      "Adds a random stretch of another store's audio, as torchaudio's add_noise "
                      "does.");
}

}  // namespace lockstep
