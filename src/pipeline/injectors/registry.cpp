#include "pipeline/injector.h"

namespace lockstep {

// Each line names a function that adds the types of one file. See docs/extending.md.
static Registry<Injector> built_in_injectors() {
  Registry<Injector> all("injector");
  LOCKSTEP_REGISTER(all, register_audio_injectors);
  LOCKSTEP_REGISTER(all, register_call_injectors);
  LOCKSTEP_REGISTER(all, register_crop_injectors);
  LOCKSTEP_REGISTER(all, register_diffusion_injectors);
  LOCKSTEP_REGISTER(all, register_image_injectors);
  LOCKSTEP_REGISTER(all, register_mixing_injectors);
  LOCKSTEP_REGISTER(all, register_nesting_injectors);
  LOCKSTEP_REGISTER(all, register_normalization_injectors);
  LOCKSTEP_REGISTER(all, register_python_injector);
  LOCKSTEP_REGISTER(all, register_shape_injectors);
  LOCKSTEP_REGISTER(all, register_source_injectors);
  LOCKSTEP_REGISTER(all, register_spec_augment_injector);
  LOCKSTEP_REGISTER(all, register_style_injectors);
  LOCKSTEP_REGISTER(all, register_text_injectors);
  return all;
}

const Registry<Injector>& Injector::registry() {
  static const Registry<Injector> types = built_in_injectors();
  return types;
}

}  // namespace lockstep
