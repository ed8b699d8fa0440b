#include "optim/gradient_check.h"

#include <ATen/ATen.h>

#include "optim/blocks.h"
#include "optim/update_kernel.h"

namespace lockstep {
namespace {

at::Tensor squares_on_cpu(const std::vector<at::Tensor>& gradients) {
  const std::vector<Block> blocks = blocks_of(gradients);
  std::vector<double> sums(blocks.size());
  for_each_block(blocks.size(), [&](size_t i) {
    const auto [tensor, begin, count] = blocks[i];
    AT_DISPATCH_FLOATING_TYPES(gradients[tensor].scalar_type(), "gradient norm", [&] {
      sums[i] =
          kernels::sum_of_squares(gradients[tensor].const_data_ptr<scalar_t>() + begin, count);
    });
  });
  at::Tensor squares = at::zeros({std::ssize(gradients)}, at::kDouble);
  auto* of_tensor = squares.data_ptr<double>();
  for (size_t i = 0; i < blocks.size(); ++i) of_tensor[blocks[i].tensor] += sums[i];
  return squares;
}

at::Tensor squares_on_device(const std::vector<at::Tensor>& gradients, at::Device device) {
  const auto absent = [](const at::Tensor& g) { return !g.defined() || g.numel() == 0; };
  std::vector<at::Tensor> present = gradients;
  std::erase_if(present, absent);
  if (present.empty())
    return at::zeros({std::ssize(gradients)}, at::device(device).dtype(at::kDouble));
  const std::vector<at::Tensor> norms = at::_foreach_norm(present, 2);
  std::vector<at::Tensor> all(gradients.size(), at::zeros_like(norms[0]));
  for (size_t i = 0, next = 0; i < all.size(); ++i) {
    if (!absent(gradients[i])) all[i] = norms[next++];
  }
  return at::stack(all).to(at::kDouble).square();
}

}  // namespace

GradientCheck check_gradients(const std::vector<at::Tensor>& gradients,
                              std::optional<double> clip_norm, at::Device device,
                              const at::Tensor& loss_scale, const SumOverRanks& sum) {
  const at::Tensor squares =
      device.is_cpu() ? squares_on_cpu(gradients) : squares_on_device(gradients, device);
  if (sum) sum(squares);
  const at::Tensor norm = squares.sum().sqrt_();
  if (loss_scale.defined()) norm.div_(loss_scale);
  const at::Tensor scale =
      clip_norm ? (*clip_norm / (norm + 1e-6)).clamp_max_(1) : at::ones_like(norm);
  if (loss_scale.defined()) scale.div_(loss_scale);
  return {norm, scale, norm.lt(INFINITY).logical_not_(), squares};
}

}  // namespace lockstep
