#pragma once

#include <ATen/core/Tensor.h>

#include "core/random.h"

namespace lockstep {

/// Draws standard normal noise on the device that `options` names. The same key, shape and kind of
/// device give the same values; a CPU and a GPU give different ones.
at::Tensor normal_noise(Key key, at::IntArrayRef shape, const at::TensorOptions& options);
/// Draws uniform noise on [0, 1), as a function of the key, shape and kind of device.
at::Tensor uniform_noise(Key key, at::IntArrayRef shape, const at::TensorOptions& options);

/// Seeds the device's default generator, which dropout draws from.
void seed_default_generator(Key key, at::Device device);
/// Returns the bits of the key that last seeded that generator, for Python to seed its own with.
int64_t default_generator_seed(at::Device device);

}  // namespace lockstep
