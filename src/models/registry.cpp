#include "models/architecture.h"

namespace lockstep {

// Each line names a function that adds the types of one file. See docs/extending.md.
static Registry<Architecture> built_in_networks() {
  Registry<Architecture> all("network");
  LOCKSTEP_REGISTER(all, add_aesfa);
  LOCKSTEP_REGISTER(all, add_canvas);
  LOCKSTEP_REGISTER(all, add_dit);
  LOCKSTEP_REGISTER(all, add_features);
  LOCKSTEP_REGISTER(all, add_flowavenet);
  LOCKSTEP_REGISTER(all, add_mlp);
  LOCKSTEP_REGISTER(all, add_python_network);
  LOCKSTEP_REGISTER(all, add_srgan);
  LOCKSTEP_REGISTER(all, add_torchscript);
  return all;
}

Registry<Architecture>& Architecture::registry_to_extend() {
  static Registry<Architecture> types = built_in_networks();
  return types;
}

const Registry<Architecture>& Architecture::registry() {
  return registry_to_extend();
}

}  // namespace lockstep
