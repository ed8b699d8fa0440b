#pragma once

#include <span>

#include "loader/augment/sample.h"

/// These change a picture in [0, 1] in place, as torchvision's functions of the same names change a
/// float image. One without three channels counts as grey. The bits are the same on any processor.
namespace lockstep {

void adjust_brightness(const FloatSample& picture, double factor);
void adjust_contrast(const FloatSample& picture, double factor);
void adjust_saturation(const FloatSample& picture, double factor);
/// `turn` is a share of the colour circle, from -0.5 to 0.5.
void adjust_hue(const FloatSample& picture, double turn);
void adjust_sharpness(const FloatSample& picture, double factor);
void posterize(const FloatSample& picture, int64_t bits);
void solarize(const FloatSample& picture, double threshold);
void autocontrast(const FloatSample& picture);
void equalize(const FloatSample& picture);

/// Writes value * gain + offset for any values. `out` may be where they are.
void scale_values(std::span<const float> values, float gain, float offset, float* out);

}  // namespace lockstep
