#pragma once

// In activation checkpointing (Chen et al., 2016), a segment of a network keeps only its arguments,
// and runs again when the backward pass reaches it.

#include <functional>

#include "nn/network.h"

namespace lockstep {

/// Marks a network whose calls divide themselves with `segment`, or by means of their own.
class Segmented {};

/// While it lives, this thread's segments are recomputed. `network` is in the mode `training`, and
/// must outlive the backward pass.
class Recomputation {
 public:
  Recomputation(Network& network, bool training);
  Recomputation(const Recomputation&) = delete;
  Recomputation& operator=(const Recomputation&) = delete;
  ~Recomputation();

  /// Whether one lives on this thread.
  static bool is_active();
};

/// Gives `body(arguments)`. Under a `Recomputation`, `body` is copied and runs again later, with
/// the same random draws, buffers, mode and autocast, and changes none of them. It must get every
/// activation as an argument, leave those as they are, and capture nothing that ends before the
/// backward pass does. Weights need not be named. A segment within a segment is an ordinary call.
Values segment(const std::function<Values(const Values&)>& body, const Values& arguments);

}  // namespace lockstep
