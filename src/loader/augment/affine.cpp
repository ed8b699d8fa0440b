#include <fmt/ranges.h>

#include <cmath>

#include "loader/augment/warping.h"

namespace lockstep {
namespace {

class RandomAffine : public WarpingAugmentation {
 public:
  RandomAffine() : WarpingAugmentation({StoreKind::kImage, StoreKind::kArray}) {}

  void declare_own(Options& options) override {
    options.add("degrees", degrees_, "The clockwise turn: [least, most], or the most either way.")
        .at_least(-360)
        .at_most(360);
    options
        .add("translate", translate_,
             "The greatest shift, as shares of [width, height]; one number serves both.")
        .at_least(0)
        .at_most(1);
    options.add("scale", scale_, "The magnification: [least, most].").at_least(0.01).at_most(100);
    options
        .add(
            "shear", shear_,
            "Degrees along x: [least, most], or the most either way. Two more numbers are along y.")
        .above(-90)
        .below(90);
    declare_warping(options);
  }

  void validate() override {
    angles_ = draw_range_around("degrees", degrees_, 0);
    scales_ = draw_range("scale", scale_);
    if (translate_.empty() || translate_.size() > 2) {
      fail_option("translate", "must be one share or [of the width, of the height], but is [{}]",
                  fmt::join(translate_, ", "));
    }
    const bool has_y = shear_.size() == 4;
    shears_x_ = draw_range_around("shear", has_y ? std::vector{shear_[0], shear_[1]} : shear_, 0);
    if (has_y) shears_y_ = draw_range("shear", {shear_[2], shear_[3]});
  }

  void apply(FloatSample& sample, AugmentDraws& draws) const override {
    const auto shift = [&](double share, int64_t length) {
      const auto unit = static_cast<double>(sample.unit);
      return std::round(draws.between({-share, share}) * static_cast<double>(length) / unit) * unit;
    };
    move(sample, {.angle = draws.between(angles_),
                  .shift_x = shift(translate_.front(), sample.size.width),
                  .shift_y = shift(translate_.back(), sample.size.height),
                  .scale = draws.between(scales_),
                  .shear_x = draws.between(shears_x_),
                  .shear_y = draws.between(shears_y_)});
  }

 private:
  std::vector<double> degrees_ = {0};
  std::vector<double> translate_ = {0, 0};
  std::vector<double> scale_ = {1, 1};
  std::vector<double> shear_ = {0};
  DrawRange angles_;
  DrawRange scales_;
  DrawRange shears_x_;
  DrawRange shears_y_;
};

}  // namespace

void register_affine_augmentation(Registry<Augmentation>& all) {
  all.add<RandomAffine>("affine",
                        "Turns, shifts, scales and shears a picture about its centre, as "
                        "torchvision's RandomAffine does.");
}

}  // namespace lockstep
