#pragma once

namespace lockstep {

/// Registers `lockstep::conv2d` and `lockstep::_convolution`, once. Each takes the arguments of
/// ATen's operator of its name, up to `groups`, and computes the same
/// function with 2-D maps in the channels-last layout.
void register_script_convolutions();

}  // namespace lockstep
