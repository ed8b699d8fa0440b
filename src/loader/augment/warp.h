#pragma once

#include <array>
#include <cstdint>

#include "loader/augment/sample.h"

/// Affine changes of pictures and masks, with the same bits on any processor.
namespace lockstep {

/// The arguments of torchvision's `affine`. Angles are in degrees, and the rest in pixels.
struct AffineMotion {
  double angle = 0;  ///< A positive angle turns the picture clockwise.
  double shift_x = 0;
  double shift_y = 0;
  double scale = 1;
  double shear_x = 0;
  double shear_y = 0;
  bool about_corner = false;  ///< The fixed point is the top left corner, and not the centre.
};

/// The `PictureWarp::matrix` of a motion of a picture of that size.
std::array<double, 6> warp_matrix(const AffineMotion& motion, PixelSize size);

/// Warps a sample in place, and adds the warp to those that its partners repeat.
void warp_sample(FloatSample& sample, const PictureWarp& warp);

/// Warps labels in place, by nearest neighbour. Their rows are `stride` apart.
void warp_labels(int64_t* labels, PixelSize size, int64_t stride, const PictureWarp& warp,
                 int64_t outside);
void warp_labels(float* labels, PixelSize size, int64_t stride, const PictureWarp& warp,
                 float outside);

}  // namespace lockstep
