#pragma once

#include <string>
#include <vector>

#include "loader/augment/augmentation.h"
#include "loader/augment/warp.h"

namespace lockstep {

/// An augmentation that may warp a picture, with the options that say how.
class WarpingAugmentation : public Augmentation {
 public:
  explicit WarpingAugmentation(std::vector<StoreKind> kinds)
      : Augmentation({.kinds = std::move(kinds), .moves = true}) {}

  void check(StoreKind kind, int64_t channels) const override {
    check_channel_values("fill", fill_, channels);
    for (const double value : fill_) {
      if (kind == StoreKind::kArray || (value >= 0 && value <= 1)) continue;
      fail_option("fill", "must be from 0 (black) to 1 (white), but is {}", value);
    }
  }

 protected:
  void declare_warping(Options& options) {
    options.add("interpolation", interpolation_, "How pixels are taken; masks take the nearest.")
        .one_of({"nearest", "bilinear"});
    options.add("fill", fill_,
                "What comes from outside the picture, before `scale` and `normalize`: one number, "
                "or one for each channel.");
  }

  void move(FloatSample& sample, const AffineMotion& motion) const {
    warp_sample(sample, {warp_matrix(motion, sample.size), interpolation_ == "bilinear", fill_});
  }

 private:
  std::string interpolation_ = "nearest";
  std::vector<double> fill_ = {0};
};

}  // namespace lockstep
