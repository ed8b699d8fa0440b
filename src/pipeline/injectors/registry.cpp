#include "pipeline/injector.h"

namespace lockstep {

// Each is defined beside its injectors.
void register_audio_injectors(Registry<Injector>& all);
void register_call_injectors(Registry<Injector>& all);
void register_crop_injectors(Registry<Injector>& all);
void register_diffusion_injectors(Registry<Injector>& all);
void register_image_injectors(Registry<Injector>& all);
void register_nesting_injectors(Registry<Injector>& all);
void register_normalization_injectors(Registry<Injector>& all);
void register_shape_injectors(Registry<Injector>& all);
void register_source_injectors(Registry<Injector>& all);
void register_style_injectors(Registry<Injector>& all);

Registry<Injector>& Injector::registry() {
  static Registry<Injector> types = [] {
    Registry<Injector> all("injector");
    register_audio_injectors(all);
    register_call_injectors(all);
    register_crop_injectors(all);
    register_diffusion_injectors(all);
    register_image_injectors(all);
    register_nesting_injectors(all);
    register_normalization_injectors(all);
    register_shape_injectors(all);
    register_source_injectors(all);
    register_style_injectors(all);
    return all;
  }();
  return types;
}

}  // namespace lockstep
