#pragma once

#include <ATen/core/Tensor.h>

#include "media/image.h"

/// These functions draw tensors of any real dtype, on any device. A shape that cannot be
/// drawn is an `InputError` whose message does not name the tensor: the caller knows the name.
namespace lockstep {

/// Draws [1 or 3, H, W], rounded and clamped, with `low` black, `high` white and NaN magenta.
Image picture_of(const at::Tensor& chw, double low = 0, double high = 1);

/// Draws [B, 1 or 3, H, W] as a grid with two-pixel gaps. With 0 columns it is about square.
Image picture_grid(const at::Tensor& bchw, double low = 0, double high = 1, int64_t columns = 0);

/// Draws [B, bands, frames], one item below another, each with band 0 at its bottom. Colours run
/// from dark at the least finite value to light at the greatest; a non-finite value is green. Tiny
/// ones are enlarged, and very long ones keep the greatest of each run of frames.
Image spectrogram_picture(const at::Tensor& b_bands_frames);

/// Draws the spectrogram of [B, C, T] or [B, T], for any T, one channel below another. Colours run
/// from -100 dB to a full-scale sine, whatever the signal's level, so that pictures can be
/// compared.
Image waveform_spectrogram(const at::Tensor& audio);

/// Gives the classes of [B, H, W] the colours of PASCAL VOC, as float32 [B, 3, H, W] in [0, 1] on
/// the host. Class 0 is black, and a negative label, such as padding, is grey.
at::Tensor mask_colours(const at::Tensor& bhw);

}  // namespace lockstep
