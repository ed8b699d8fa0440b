#pragma once

// The ways in which a network may be asked to compute.

#include <ATen/Context.h>
#include <ATen/autocast_mode.h>

namespace lockstep::testing {

class Autocast {
 public:
  Autocast(at::DeviceType device, at::ScalarType type)
      : device_(device), previous_(at::autocast::get_autocast_dtype(device)) {
    at::autocast::set_autocast_cache_enabled(false);  // As the engine has it.
    at::autocast::set_autocast_dtype(device, type);
    at::autocast::set_autocast_enabled(device, true);
  }
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;
  ~Autocast() {
    at::autocast::set_autocast_enabled(device_, false);
    at::autocast::set_autocast_dtype(device_, previous_);
    at::autocast::clear_cache();
  }

 private:
  at::DeviceType device_;
  at::ScalarType previous_;
};

/// What exact mode asks of ATen on a GPU.
class DeterministicAlgorithms {
 public:
  DeterministicAlgorithms() { at::globalContext().setDeterministicAlgorithms(true, false); }
  DeterministicAlgorithms(const DeterministicAlgorithms&) = delete;
  DeterministicAlgorithms& operator=(const DeterministicAlgorithms&) = delete;
  ~DeterministicAlgorithms() { at::globalContext().setDeterministicAlgorithms(false, false); }
};

}  // namespace lockstep::testing
