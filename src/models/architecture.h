#pragma once

#include <memory>

#include "core/registry.h"
#include "nn/module.h"

namespace lockstep {

/// A network's type and options. Reading one is cheap; `build` makes the tensors.
class Architecture : public Component {
 public:
  virtual std::unique_ptr<Network> build(const Init& init) const = 0;

  static Registry<Architecture>& registry();
};

}  // namespace lockstep
