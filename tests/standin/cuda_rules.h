#pragma once

// What PyTorch's CUDA kernels do that its CPU kernels do not. Names lack their "aten::".

#include <ATen/core/dispatch/Dispatcher.h>

#include <span>
#include <string>

namespace lockstep::standin {

/// Whether the operator makes the host wait, because its result's shape or value must reach it.
bool makes_the_host_wait(const std::string& name, std::span<const c10::IValue> arguments);

/// Whether the operator has no deterministic form on a GPU.
bool is_nondeterministic(const std::string& name);

/// Whether a CPU tensor of no dimensions may stand among its device tensors.
bool takes_host_scalars(const c10::OperatorHandle& op, const std::string& name);

/// Whether a `_foreach_` operator serves all its tensors at once, rather than in a loop.
bool takes_the_fast_route(std::span<const c10::IValue> arguments);

}  // namespace lockstep::standin
