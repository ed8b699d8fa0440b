#pragma once

#include <memory>
#include <string>

#include "config/options.h"

namespace lockstep {

class Augmentation;

/// One entry of a data table's `augment`.
struct AugmentationSpec {
  std::string type;
  std::shared_ptr<const Augmentation> augmentation;

  static std::string type_name() { return "augmentation"; }
  void read(Node& node, const Place& place);
};

}  // namespace lockstep
