#include "nn/network.h"

#include <c10/core/GradMode.h>

#include <algorithm>

namespace lockstep {

void refresh_derived_weights(const Network& network) {
  const c10::NoGradGuard no_grad;
  for (DerivedWeight* weight : network.derived_weights()) {
    weight->refresh();
    weight->value.requires_grad_(std::ranges::any_of(
        weight->sources, [](const at::Tensor& source) { return source.requires_grad(); }));
  }
}

}  // namespace lockstep
