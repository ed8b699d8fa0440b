#include <algorithm>
#include <cmath>
#include <numeric>

#include "loader/augment/augmentation.h"

namespace lockstep {
namespace {

/// Speed perturbation (Ko, Peddinti, Povey and Khudanpur, 2015).
class SpeedPerturbation : public Augmentation {
 public:
  SpeedPerturbation()
      : Augmentation({.kinds = {StoreKind::kAudio}, .stage = Stage::kFrame, .moves = true}) {}

  void declare_own(Options& options) override {
    options.add("range", range_, "The factor is drawn from [least, most], in steps of 0.001.")
        .at_least(0.1)
        .at_most(10);
    options.add("factors", factors_, "The factor is one of these instead, such as [0.9, 1, 1.1].")
        .at_least(0.1)
        .at_most(10);
  }

  void validate() override {
    if (range_.empty() == factors_.empty()) {
      fail_input("needs either `range` or `factors`, such as range = [0.9, 1.1]");
    }
    if (!range_.empty()) limits_ = draw_range("range", range_);
  }

  void reframe(SampleFrame& frame, AugmentDraws& draws) const override {
    const int64_t length = frame.source.width;
    int64_t steps = factors_.empty()
                        ? draws.integer(steps_of(limits_.least), steps_of(limits_.most))
                        : steps_of(factors_[draws.integer(0, std::ssize(factors_) - 1)]);
    // A table that drops short items promises no padding, so a clip goes no faster than fills a
    // crop.
    if (frame.rule.crop && !frame.may_be_short) {
      steps = std::min(steps, std::max(length * kSteps / frame.rule.crop->width, kSteps));
    }
    const int64_t common = std::gcd(steps, kSteps);
    frame.speed = {steps / common, kSteps / common};
    // A coarser partner needs a whole number of samples too.
    const int64_t unit = frame.rule.multiple;
    const int64_t played = ((length * kSteps) + steps - 1) / steps / unit * unit;
    frame.crop = random_crop(frame.rule, {1, std::max(played, std::min(length, unit))},
                             Key(static_cast<int64_t>(draws.bits())));
  }

 private:
  static constexpr int64_t kSteps = 1000;
  static int64_t steps_of(double factor) { return std::llround(factor * kSteps); }

  std::vector<double> range_;
  std::vector<double> factors_;
  DrawRange limits_;
};

}  // namespace

void register_speed_augmentation(Registry<Augmentation>& all) {
  all.add<SpeedPerturbation>(
      "speed",
      "Plays audio faster or slower, which changes its pitch and its length, "
      "as torchaudio's speed does. It acts first.");
}

}  // namespace lockstep
