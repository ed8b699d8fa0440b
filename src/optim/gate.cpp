#include "optim/gate.h"

#include <ATen/ATen.h>

#include <numeric>

#include "optim/blocks.h"
#include "optim/update_kernel.h"

namespace lockstep {
namespace {

at::Tensor norm_on_cpu(const std::vector<at::Tensor>& gradients) {
  const std::vector<Block> blocks = blocks_of(gradients);
  std::vector<double> sums(blocks.size());
  for_each_block(blocks.size(), [&](size_t i) {
    const auto [tensor, begin, count] = blocks[i];
    AT_DISPATCH_FLOATING_TYPES(gradients[tensor].scalar_type(), "gradient norm", [&] {
      sums[i] =
          kernels::sum_of_squares(gradients[tensor].const_data_ptr<scalar_t>() + begin, count);
    });
  });
  return at::scalar_tensor(std::sqrt(std::accumulate(sums.begin(), sums.end(), 0.0)), at::kDouble);
}

at::Tensor norm_on_device(std::vector<at::Tensor> gradients, at::Device device) {
  std::erase_if(gradients, [](const at::Tensor& gradient) { return !gradient.defined(); });
  if (gradients.empty()) return at::zeros({}, at::device(device).dtype(at::kDouble));
  return at::stack(at::_foreach_norm(gradients, 2)).to(at::kDouble).norm();
}

}  // namespace

UpdateGate gate_update(const std::vector<at::Tensor>& gradients, std::optional<double> clip_norm,
                       at::Device device) {
  const at::Tensor norm =
      device.is_cpu() ? norm_on_cpu(gradients) : norm_on_device(gradients, device);
  const at::Tensor scale =
      clip_norm ? (*clip_norm / (norm + 1e-6)).clamp_max(1) : at::ones_like(norm);
  return {norm, scale, norm.isfinite().logical_not()};
}

}  // namespace lockstep
