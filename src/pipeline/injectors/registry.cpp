#include "pipeline/injector.h"

namespace lockstep {

// Each is defined beside its injectors.
void register_audio_injectors(Registry<Injector>& all);
void register_call_injectors(Registry<Injector>& all);
void register_shape_injectors(Registry<Injector>& all);

Registry<Injector>& Injector::registry() {
  static Registry<Injector> types = [] {
    Registry<Injector> all("injector");
    register_audio_injectors(all);
    register_call_injectors(all);
    register_shape_injectors(all);
    return all;
  }();
  return types;
}

}  // namespace lockstep
