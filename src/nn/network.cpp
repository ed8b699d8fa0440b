#include "nn/network.h"

#include <c10/core/GradMode.h>

#include <algorithm>

#include "nn/batched_weight.h"

namespace lockstep {

void refresh_derived_weights(const Network& network) {
  const c10::NoGradGuard no_grad;
  const std::vector<DerivedWeight*> weights = network.derived_weights();
  refresh_in_batches(weights);
  for (DerivedWeight* weight : weights) {
    weight->value.requires_grad_(std::ranges::any_of(
        weight->sources, [](const at::Tensor& source) { return source.requires_grad(); }));
  }
}

}  // namespace lockstep
