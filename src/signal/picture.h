#pragma once

#include <ATen/core/Tensor.h>

#include "media/image.h"

/// Tensors as pictures. They may be of any real type and on any device. A shape that cannot be
/// drawn is an `InputError` whose message does not name the tensor: the caller knows the name.
namespace lockstep {

/// [1 or 3, H, W], with `low` as black and `high` as white, rounded and clamped. A pixel with a NaN
/// is magenta.
Image picture_of(const at::Tensor& chw, double low = 0, double high = 1);

/// [B, 1 or 3, H, W] in rows of `columns`, two pixels apart. With 0 columns it is about square.
Image picture_grid(const at::Tensor& bchw, double low = 0, double high = 1, int64_t columns = 0);

/// [B, bands, frames], one item below another, each with band 0 at its bottom. Colours run from
/// dark at the least finite value to light at the greatest; a non-finite value is green. Tiny ones
/// are enlarged, and very long ones keep the greatest of each run of frames.
Image spectrogram_picture(const at::Tensor& b_bands_frames);

/// The spectrogram of [B, 1, T] or [B, T], for any T. Colours run from -100 dB to a full-scale
/// sine, whatever the signal's level, so that pictures can be compared.
Image waveform_spectrogram(const at::Tensor& audio_b1t);

}  // namespace lockstep
