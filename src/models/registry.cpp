#include "models/architecture.h"

namespace lockstep {

// Each family defines its function beside its options.

Registry<Architecture>& Architecture::registry() {
  static Registry<Architecture> types = [] {
    Registry<Architecture> all("network");
    return all;
  }();
  return types;
}

}  // namespace lockstep
