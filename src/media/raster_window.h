#pragma once

#include <cstdint>
#include <vector>

#include "media/image_window.h"
#include "media/raster.h"

/// These functions do for masks and 16-bit pictures what `rgb_window` and `resize_rgb` do for
/// bytes, with the same geometry. They give the same result on every processor and thread.
namespace lockstep {

/// Writes a window of a 16-bit picture. Resizing does not round to whole levels.
void deep_window(const Raster& picture, const WindowRequest& request, const Planes& out);
Raster resize_deep(const Raster& picture, PixelSize to, ResizeFilter filter);

/// Returns the classes in a window of a mask, [height, width]. Each is that of the stored pixel
/// under its centre.
std::vector<uint16_t> mask_window(const Raster& mask, const WindowRequest& request);
Raster resize_mask(const Raster& mask, PixelSize to);

}  // namespace lockstep
