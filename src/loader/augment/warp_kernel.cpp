#include <algorithm>
#include <cmath>
#include <numbers>
#include <vector>

#include "loader/augment/vectorised.h"
#include "loader/augment/warp.h"

// The source is copied into a frame of the fill value, one pixel wide above and to the left, and
// two below and to the right. Points outside are clamped into the frame, so no loop needs a branch.

namespace lockstep {
namespace {

constexpr int64_t kFrame = 3;

template <class T>
void copy_framed(const T* plane, PixelSize size, int64_t stride, T fill, T* framed) {
  const int64_t width = size.width + kFrame;
  std::fill_n(framed, (size.height + kFrame) * width, fill);
  for (int64_t y = 0; y < size.height; ++y) {
    std::copy_n(plane + (y * stride), size.width, framed + ((y + 1) * width) + 1);
  }
}

/// Where the pixels of one row of the result lie in the framed source.
struct RowSources {
  explicit RowSources(int64_t width) : index(width), right(width), down(width) {}

  std::vector<int64_t> index;  ///< The nearest pixel, or for a blend the top left of four.
  std::vector<float> right;    ///< The weight of the next column.
  std::vector<float> down;     ///< The weight of the next row.
};

LOCKSTEP_VECTORISED void locate_row(std::array<double, 6> m, PixelSize size, int64_t y, bool blends,
                                    RowSources& sources) {
  const double centre = static_cast<double>(y) + 0.5;
  const double into_frame = blends ? 0.5 : 1;
  const double first_x = (m[0] * 0.5) + (m[1] * centre) + m[2] + into_frame;
  const double first_y = (m[3] * 0.5) + (m[4] * centre) + m[5] + into_frame;
  const auto most_x = static_cast<double>(size.width + 1);
  const auto most_y = static_cast<double>(size.height + 1);
  const auto within = [](double place, double most) {
    const double above = place > 0 ? place : 0;
    return above < most ? above : most;
  };
  const auto width = static_cast<int32_t>(size.width);
  const int64_t stride = size.width + kFrame;
  int64_t* __restrict index = sources.index.data();
  float* __restrict right = sources.right.data();
  float* __restrict down = sources.down.data();
  for (int32_t x = 0; x < width; ++x) {
    const double across = within(first_x + (m[0] * x), most_x);
    const double along = within(first_y + (m[3] * x), most_y);
    const auto column = static_cast<int32_t>(across);
    const auto row = static_cast<int32_t>(along);
    index[x] = (row * stride) + column;
    right[x] = static_cast<float>(across - column);
    down[x] = static_cast<float>(along - row);
  }
}

template <class T>
void take_nearest(const T* __restrict framed, const RowSources& sources, T* __restrict out) {
  for (const int64_t index : sources.index) *out++ = framed[index];
}

void take_blends(const float* __restrict framed, int64_t stride, const RowSources& sources,
                 float* __restrict out) {
  const auto blend = [](float a, float b, float weight) { return a + ((b - a) * weight); };
  for (size_t x = 0; x < sources.index.size(); ++x) {
    const float* top = framed + sources.index[x];
    out[x] = blend(blend(top[0], top[1], sources.right[x]),
                   blend(top[stride], top[stride + 1], sources.right[x]), sources.down[x]);
  }
}

template <class T>
void warp_plane(T* labels, PixelSize size, int64_t stride, const PictureWarp& warp, T outside) {
  thread_local std::vector<T> framed;
  framed.resize((size.height + kFrame) * (size.width + kFrame));
  copy_framed(labels, size, stride, outside, framed.data());
  RowSources sources(size.width);
  for (int64_t y = 0; y < size.height; ++y) {
    locate_row(warp.matrix, size, y, false, sources);
    take_nearest(framed.data(), sources, labels + (y * stride));
  }
}

}  // namespace

std::array<double, 6> warp_matrix(const AffineMotion& motion, PixelSize size) {
  constexpr double kDegree = std::numbers::pi / 180;
  const double cosine = std::cos(motion.angle * kDegree);
  const double sine = std::sin(motion.angle * kDegree);
  const double slant_x = std::tan(motion.shear_x * kDegree);
  const double slant_y = std::tan(motion.shear_y * kDegree);
  // The picture is sheared along x, then along y, then turned and scaled; this undoes those in
  // turn.
  const double m3 = ((cosine * slant_y) - sine) / motion.scale;
  const double m4 = ((sine * slant_y) + cosine) / motion.scale;
  const double m0 = (cosine / motion.scale) + (slant_x * m3);
  const double m1 = (sine / motion.scale) + (slant_x * m4);
  const double fixed_x = motion.about_corner ? 0 : static_cast<double>(size.width) / 2;
  const double fixed_y = motion.about_corner ? 0 : static_cast<double>(size.height) / 2;
  const double x = fixed_x + motion.shift_x;
  const double y = fixed_y + motion.shift_y;
  return {m0, m1, fixed_x - (m0 * x) - (m1 * y), m3, m4, fixed_y - (m3 * x) - (m4 * y)};
}

void warp_sample(FloatSample& sample, const PictureWarp& warp) {
  const auto [height, width] = sample.size;
  const int64_t plane = (height + kFrame) * (width + kFrame);
  thread_local std::vector<float> framed;  // A fresh one would be faulted in for every sample.
  framed.resize(sample.channels * plane);
  for (int64_t c = 0; c < sample.channels; ++c) {
    const auto fill = static_cast<float>(warp.fill[c % std::ssize(warp.fill)]);
    copy_framed(sample.channel(c).data(), sample.size, width, fill, &framed[c * plane]);
  }
  RowSources sources(width);
  for (int64_t y = 0; y < height; ++y) {
    locate_row(warp.matrix, sample.size, y, warp.bilinear, sources);
    for (int64_t c = 0; c < sample.channels; ++c) {
      float* out = &sample.channel(c)[y * width];
      if (warp.bilinear) {
        take_blends(&framed[c * plane], width + kFrame, sources, out);
      } else {
        take_nearest(&framed[c * plane], sources, out);
      }
    }
  }
  sample.warps.push_back(warp);
}

void warp_labels(int64_t* labels, PixelSize size, int64_t stride, const PictureWarp& warp,
                 int64_t outside) {
  warp_plane(labels, size, stride, warp, outside);
}

void warp_labels(float* labels, PixelSize size, int64_t stride, const PictureWarp& warp,
                 float outside) {
  warp_plane(labels, size, stride, warp, outside);
}

}  // namespace lockstep
