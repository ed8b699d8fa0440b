#pragma once

#include "models/flowavenet/wavenet.h"

namespace lockstep::flowavenet {

/// `WaveNet::forward` on the CPU, as one autograd node with a hand-written backward pass. It keeps
/// 3 * layers + 2 times the width for each time step, and writes the gradient of `merged` in place
/// (Note [gradients in place]). It has no second derivative.
at::Tensor fused_wavenet(const at::Tensor& input, at::Tensor& condition, const at::Tensor& merged,
                         const WaveNetShape& shape);

}  // namespace lockstep::flowavenet
