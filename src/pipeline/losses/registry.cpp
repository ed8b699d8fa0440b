#include "pipeline/loss.h"

namespace lockstep {

// Each line names a function that adds the types of one file. See docs/extending.md.
static Registry<Loss> built_in_losses() {
  Registry<Loss> all("loss");
  LOCKSTEP_REGISTER(all, add_adversarial_losses);
  LOCKSTEP_REGISTER(all, add_basic_losses);
  LOCKSTEP_REGISTER(all, add_binary_cross_entropy_loss);
  LOCKSTEP_REGISTER(all, add_cross_entropy_loss);
  LOCKSTEP_REGISTER(all, add_ctc_loss);
  LOCKSTEP_REGISTER(all, add_diffusion_losses);
  LOCKSTEP_REGISTER(all, add_distribution_losses);
  LOCKSTEP_REGISTER(all, add_feature_losses);
  LOCKSTEP_REGISTER(all, add_info_nce_loss);
  LOCKSTEP_REGISTER(all, add_python_loss);
  LOCKSTEP_REGISTER(all, add_spectral_losses);
  return all;
}

const Registry<Loss>& Loss::registry() {
  static const Registry<Loss> types = built_in_losses();
  return types;
}

}  // namespace lockstep
