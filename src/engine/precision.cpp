#include "engine/precision.h"

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>

#include "core/tensor/map_tensors.h"

namespace lockstep {

Values call_in_precision(std::optional<at::ScalarType> half, at::Device device,
                         const std::function<Values()>& call) {
  if (!half) return call();
  // The cache would hand a later call the weights as they were before an update.
  at::autocast::set_autocast_cache_enabled(false);
  at::autocast::set_autocast_dtype(device.type(), *half);
  at::autocast::set_autocast_enabled(device.type(), true);
  const auto leave =
      c10::make_scope_exit([&] { at::autocast::set_autocast_enabled(device.type(), false); });
  return map_tensors(call(), [&](const at::Tensor& result) {
    return result.defined() && result.scalar_type() == *half ? result.to(at::kFloat) : result;
  });
}

}  // namespace lockstep
