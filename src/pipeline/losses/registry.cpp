#include "pipeline/loss.h"

namespace lockstep {

// Each file of this folder defines its function beside its options.
void add_basic_losses(Registry<Loss>& all);
void add_cross_entropy_loss(Registry<Loss>& all);
void add_feature_losses(Registry<Loss>& all);
void add_distribution_losses(Registry<Loss>& all);
void add_spectral_losses(Registry<Loss>& all);
void add_adversarial_losses(Registry<Loss>& all);
void add_diffusion_losses(Registry<Loss>& all);

Registry<Loss>& Loss::registry() {
  static Registry<Loss> types = [] {
    Registry<Loss> all("loss");
    add_basic_losses(all);
    add_cross_entropy_loss(all);
    add_feature_losses(all);
    add_distribution_losses(all);
    add_spectral_losses(all);
    add_adversarial_losses(all);
    add_diffusion_losses(all);
    return all;
  }();
  return types;
}

}  // namespace lockstep
