#include "pipeline/injectors/interpolation.h"

#include <ATen/ATen.h>

#include "pipeline/injectors/common.h"
#include "signal/constant_tensor.h"

namespace lockstep {
namespace {

// ATen takes either the size or the factors.
struct ResizeTarget {
  at::OptionalIntArrayRef size;
  std::optional<at::ArrayRef<double>> factors;
};

at::Tensor resize_nearest(const at::Tensor& x, const ResizeTarget& to) {
  if (x.dim() == 3) return at::upsample_nearest1d(x, to.size, to.factors);
  if (x.dim() == 4) return at::upsample_nearest2d(x, to.size, to.factors);
  return at::upsample_nearest3d(x, to.size, to.factors);
}

at::Tensor resize_nearest_exact(const at::Tensor& x, const ResizeTarget& to) {
  if (x.dim() == 3) return at::_upsample_nearest_exact1d(x, to.size, to.factors);
  if (x.dim() == 4) return at::_upsample_nearest_exact2d(x, to.size, to.factors);
  return at::_upsample_nearest_exact3d(x, to.size, to.factors);
}

at::Tensor resize_by_area(const at::Tensor& x, at::IntArrayRef size) {
  if (x.dim() == 3) return at::adaptive_avg_pool1d(x, size);
  return x.dim() == 4 ? at::adaptive_avg_pool2d(x, size) : at::adaptive_avg_pool3d(x, size);
}

// Returns the number of dimensions that a mode needs, or 0 if any will do.
int64_t rank_for_mode(const std::string& mode) {
  if (mode == "linear") return 3;
  if (mode == "bilinear" || mode == "bicubic") return 4;
  return mode == "trilinear" ? 5 : 0;
}

}  // namespace

std::vector<std::string> Interpolation::modes() {
  return {"nearest", "nearest-exact", "area", "linear", "bilinear", "bicubic", "trilinear"};
}

at::Tensor Interpolation::operator()(const std::string& key, const at::Tensor& x,
                                     at::IntArrayRef size, at::ArrayRef<double> factors) const {
  if (!x.is_floating_point() || x.numel() == 0) fail_shape(key, x, "floats, and not empty");
  if (const int64_t rank = rank_for_mode(mode); rank != 0 && rank != x.dim()) {
    fail_shape(key, x, fmt::format("of {} dimensions for the mode \"{}\"", rank, mode));
  }
  const ResizeTarget to = factors.empty() ? ResizeTarget{size, {}} : ResizeTarget{{}, factors};
  if (mode == "nearest") return resize_nearest(x, to);
  if (mode == "nearest-exact") return resize_nearest_exact(x, to);
  if (mode == "area") return resize_by_area(x, size);
  if (mode == "linear") return at::upsample_linear1d(x, to.size, false, to.factors);
  if (mode == "trilinear") return at::upsample_trilinear3d(x, to.size, false, to.factors);
  if (!antialias) {
    return mode == "bilinear" ? at::upsample_bilinear2d(x, to.size, false, to.factors)
                              : at::upsample_bicubic2d(x, to.size, false, to.factors);
  }
  const at::Tensor wide = at_least_float32(x);  // The CPU has no such kernel for half precision.
  return (mode == "bilinear" ? at::_upsample_bilinear2d_aa(wide, to.size, false, to.factors)
                             : at::_upsample_bicubic2d_aa(wide, to.size, false, to.factors))
      .to(x.dtype());
}

}  // namespace lockstep
