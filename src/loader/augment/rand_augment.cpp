#include <cmath>
#include <numbers>

#include "loader/augment/colours.h"
#include "loader/augment/warping.h"

namespace lockstep {
namespace {

/// RandAugment (Cubuk, Zoph, Shlens and Le, 2020), with torchvision's operations and strengths.
class RandAugment : public WarpingAugmentation {
 public:
  RandAugment() : WarpingAugmentation({StoreKind::kImage}) {}

  void declare_own(Options& options) override {
    options.add("num_ops", count_, "How many of the fourteen operations are drawn for a sample.")
        .at_least(0)
        .at_most(100);
    options.add("magnitude", magnitude_, "Their strength, below `num_magnitude_bins`.").at_least(0);
    options.add("num_magnitude_bins", bins_, "The number of strengths.").at_least(2);
    declare_warping(options);
  }

  void validate() override {
    if (magnitude_ < bins_) return;
    fail_option("magnitude", "must be below `num_magnitude_bins`, which is {}, but is {}", bins_,
                magnitude_);
  }

  void apply(FloatSample& sample, AugmentDraws& draws) const override {
    for (int64_t i = 0; i < count_; ++i) {
      const auto operation = static_cast<Operation>(draws.integer(kIdentity, kEqualize));
      operate(operation, draws.integer(0, 1) == 1 ? 1 : -1, sample);
    }
  }

 private:
  enum Operation : uint8_t {
    kIdentity,
    kShearX,
    kShearY,
    kTranslateX,
    kTranslateY,
    kRotate,
    kBrightness,
    kColor,
    kContrast,
    kSharpness,
    kPosterize,
    kSolarize,
    kAutoContrast,
    kEqualize,
  };

  void operate(Operation operation, double sign, FloatSample& sample) const {
    const double level = static_cast<double>(magnitude_) / static_cast<double>(bins_ - 1);
    const double shear = std::atan(0.3 * level * sign) * 180 / std::numbers::pi;
    const double factor = 1 + (0.9 * level * sign);
    const auto shift = [&](int64_t length) {
      const auto unit = static_cast<double>(sample.unit);
      return std::trunc(150.0 / 331 * level * sign * static_cast<double>(length) / unit) * unit;
    };
    switch (operation) {
      case kIdentity:
        return;
      case kShearX:
        return move(sample, {.shear_x = shear, .about_corner = true});
      case kShearY:
        return move(sample, {.shear_y = shear, .about_corner = true});
      case kTranslateX:
        return move(sample, {.shift_x = shift(sample.size.width)});
      case kTranslateY:
        return move(sample, {.shift_y = shift(sample.size.height)});
      case kRotate:
        return move(sample, {.angle = 30 * level * sign});
      case kBrightness:
        return adjust_brightness(sample, factor);
      case kColor:
        return adjust_saturation(sample, factor);
      case kContrast:
        return adjust_contrast(sample, factor);
      case kSharpness:
        return adjust_sharpness(sample, factor);
      case kPosterize:
        return posterize(sample, std::lrint(8 - (4 * level)));
      case kSolarize:
        return solarize(sample, 1 - level);
      case kAutoContrast:
        return autocontrast(sample);
      case kEqualize:
        return equalize(sample);
    }
  }

  int64_t count_ = 2;
  int64_t magnitude_ = 9;
  int64_t bins_ = 31;
};

}  // namespace

void register_rand_augment_augmentation(Registry<Augmentation>& all) {
  all.add<RandAugment>("rand_augment",
                       "Applies random changes of shape and colour at one strength, as "
                       "torchvision's RandAugment does.");
}

}  // namespace lockstep
