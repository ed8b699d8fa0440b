#pragma once

#include <string>

#include "comm/communicator.h"

namespace lockstep {

/// Collective. Gives each rank its GPU as `choose_gpus` says, makes that the calling thread's
/// current device, and moves the thread to the cores near it. Returns the CPU if no GPU is to be
/// used.
at::Device take_gpu(Communicator& comm, const std::string& choice);

}  // namespace lockstep
