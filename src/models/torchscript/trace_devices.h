#pragma once

#include <c10/core/Device.h>

#include <vector>

namespace torch::jit {
struct Node;
}

namespace lockstep {

/// A trace names the device that it was made on wherever the code makes or moves a tensor. This
/// has the traced ones among `nodes`, which are all those of one graph in order, use `device`, and
/// puts their tensor constants there. Arithmetic on sizes and the lengths of packed sequences stay
/// on the CPU, where they are read. No node is destroyed.
void move_trace_to_device(const std::vector<torch::jit::Node*>& nodes, at::Device device);

}  // namespace lockstep
