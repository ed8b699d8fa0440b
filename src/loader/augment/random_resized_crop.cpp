#include <algorithm>
#include <cmath>

#include "loader/augment/augmentation.h"

namespace lockstep {
namespace {

/// The crop of Szegedy and others (2015), drawn as torchvision draws it.
class RandomResizedCrop : public Augmentation {
 public:
  RandomResizedCrop()
      : Augmentation({.kinds = {StoreKind::kImage},
                      .stage = Stage::kFrame,
                      .moves = true,
                      .fills_crop = true}) {}

  void declare_own(Options& options) override {
    options.add("scale", scale_, "The box's share of the picture's area: [least, most].")
        .above(0)
        .at_most(1);
    options.add("ratio", ratio_, "The box's width over its height: [least, most].")
        .at_least(0.001)
        .at_most(1000);
  }

  void validate() override {
    shares_ = draw_range("scale", scale_);
    ratios_ = draw_range("ratio", ratio_);
  }

  void reframe(SampleFrame& frame, AugmentDraws& draws) const override {
    const PixelWindow box = draw_box({frame.source.height, frame.source.width}, draws);
    // A coarser partner needs a box of whole pixels too.
    const int64_t unit = frame.rule.multiple;
    const auto whole = [&](int64_t length) { return length - (length % unit); };
    frame.source = {whole(box.top), whole(box.left), std::max(whole(box.height), unit),
                    std::max(whole(box.width), unit)};
    const PixelSize size = *frame.rule.crop;
    frame.crop = {size, {0, 0, size.height, size.width}, frame.crop.flip};
  }

 private:
  PixelWindow draw_box(PixelSize picture, AugmentDraws& draws) const {
    constexpr int kAttempts = 10;
    for (int attempt = 0; attempt < kAttempts; ++attempt) {
      const auto [height, width] = draws.box(picture, shares_, ratios_);
      if (height < 1 || width < 1 || height > picture.height || width > picture.width) continue;
      return {draws.integer(0, picture.height - height), draws.integer(0, picture.width - width),
              height, width};
    }
    // The last resort is the largest box in the middle whose ratio is allowed.
    const auto up_to = [](double length, int64_t most) {
      return std::clamp<int64_t>(std::llrint(length), 1, most);
    };
    const int64_t height =
        up_to(static_cast<double>(picture.width) / ratios_.least, picture.height);
    const int64_t width = up_to(static_cast<double>(picture.height) * ratios_.most, picture.width);
    return {(picture.height - height) / 2, (picture.width - width) / 2, height, width};
  }

  std::vector<double> scale_ = {0.08, 1};
  std::vector<double> ratio_ = {3.0 / 4, 4.0 / 3};
  DrawRange shares_;
  DrawRange ratios_;
};

}  // namespace

void register_random_resized_crop_augmentation(Registry<Augmentation>& all) {
  all.add<RandomResizedCrop>("random_resized_crop",
                             "Resizes a random box of the stored picture to the table's `crop`, as "
                             "torchvision's RandomResizedCrop does. It acts first.");
}

}  // namespace lockstep
