#include <cmath>

#include "loader/augment/augmentation.h"
#include "loader/augment/colours.h"

namespace lockstep {
namespace {

class RandomGain : public Augmentation {
 public:
  RandomGain() : Augmentation({.kinds = {StoreKind::kAudio}}) {}

  void declare_own(Options& options) override {
    options.add("gain_db", decibels_, "The gain in decibels: [least, most], or one fixed gain.")
        .required()
        .at_least(-120)
        .at_most(120);
  }

  void validate() override { range_ = draw_range("gain_db", decibels_); }

  void apply(FloatSample& sample, AugmentDraws& draws) const override {
    const double gain = std::pow(10, draws.between(range_) / 20);
    scale_values(sample.all(), static_cast<float>(gain), 0, sample.values);
  }

 private:
  std::vector<double> decibels_;
  DrawRange range_;
};

}  // namespace

void register_gain_augmentation(Registry<Augmentation>& all) {
  all.add<RandomGain>(
      "gain", "Makes audio louder or softer, as torchaudio's gain does. Nothing is clipped.");
}

}  // namespace lockstep
