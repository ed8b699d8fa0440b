#pragma once

#include <memory>

#include "config/registry.h"
#include "nn/module.h"

namespace lockstep {

/// A network's type and options. Reading one is cheap; `build` makes the tensors.
class Architecture : public Component {
 public:
  virtual std::unique_ptr<Network> build(const Init& init) const = 0;

  /// Whether `build` gives weights that may be of use, so that a recipe need name none.
  virtual bool has_own_weights() const { return false; }
  /// Whether a weights file may hold this key although the network has no use for it.
  virtual bool ignores_key(const std::string& /*key*/) const { return false; }
  /// How to get its pretrained weights, for the error that their absence causes.
  virtual std::string weights_advice() const { return {}; }

  static const Registry<Architecture>& registry();
  /// A program with networks of its own adds them here, before it reads a recipe. Like its code,
  /// a program's types belong to the whole process.
  static Registry<Architecture>& registry_to_extend();
};

}  // namespace lockstep
