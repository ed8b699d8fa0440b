#include <algorithm>
#include <array>

#include "loader/augment/augmentation.h"
#include "loader/augment/colours.h"

namespace lockstep {
namespace {

class ColorJitter : public Augmentation {
 public:
  ColorJitter() : Augmentation({.kinds = {StoreKind::kImage}}) {}

  void declare_own(Options& options) override {
    const auto factor = [&](const char* key, std::vector<double>& given) {
      options.add(key, given, "The factor: [least, most], or its greatest distance from 1.")
          .at_least(0)
          .at_most(100);
    };
    factor("brightness", brightness_);
    factor("contrast", contrast_);
    factor("saturation", saturation_);
    options
        .add("hue", hue_, "The share of the colour circle: [least, most], or the most either way.")
        .at_least(-0.5)
        .at_most(0.5);
  }

  void validate() override {
    const auto factors = [](const char* key, const std::vector<double>& given) {
      const DrawRange range = draw_range_around(key, given, 1);
      return DrawRange{std::max(range.least, 0.0), range.most};
    };
    changes_ = {{{adjust_brightness, factors("brightness", brightness_), 1},
                 {adjust_contrast, factors("contrast", contrast_), 1},
                 {adjust_saturation, factors("saturation", saturation_), 1},
                 {adjust_hue, draw_range_around("hue", hue_, 0), 0}}};
  }

  void apply(FloatSample& sample, AugmentDraws& draws) const override {
    std::array<Change, 4> order = changes_;
    for (int64_t i = 0; i < std::ssize(order); ++i) {
      std::swap(order[i], order[draws.integer(i, std::ssize(order) - 1)]);
      const double amount = draws.between(order[i].range);
      if (amount != order[i].neutral) order[i].adjust(sample, amount);
    }
  }

 private:
  struct Change {
    void (*adjust)(const FloatSample&, double) = nullptr;
    DrawRange range;
    double neutral = 0;
  };

  std::vector<double> brightness_ = {0};
  std::vector<double> contrast_ = {0};
  std::vector<double> saturation_ = {0};
  std::vector<double> hue_ = {0};
  std::array<Change, 4> changes_;
};

}  // namespace

void register_color_jitter_augmentation(Registry<Augmentation>& all) {
  all.add<ColorJitter>("color_jitter",
                       "Changes brightness, contrast, saturation and hue in a random order, as "
                       "torchvision's ColorJitter does.");
}

}  // namespace lockstep
