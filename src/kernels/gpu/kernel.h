#pragma once

#include <variant>

#include "kernels/gpu/flow_kernels.h"
#include "kernels/gpu/transformer_kernels.h"

namespace lockstep::gpu {

using Kernel = std::variant<Gate, GateBackward, Taps, Coupling, CouplingBackward, NormWeight,
                            NormWeightBackward, Modulate, ModulateBackward, ModulateSums, AddGated,
                            AddGatedBackward, Gelu>;

/// Queues `kernel` on the current stream of GPU `index`. It computes in float64 if `wide`, and
/// otherwise in float32. The build takes this from cuda/ or from no_cuda/.
void launch_on_gpu(const Kernel& kernel, bool wide, int index);

}  // namespace lockstep::gpu
