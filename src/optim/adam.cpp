#include "optim/adam.h"

#include <ATen/ATen.h>

#include <cmath>

#include "optim/blocks.h"
#include "optim/update_kernel.h"

namespace lockstep {
namespace {

class Adam final : public Optimizer {
 public:
  Adam(AdamType options, const NamedTensors& parameters) : options_(std::move(options)) {
    for (const auto& [name, tensor] : parameters) {
      names_.push_back(name);
      weights_.push_back(tensor.detach());
    }
    means_ = flat_zeros_like(weights_);
    squares_ = flat_zeros_like(weights_);
    const at::Device device = weights_.empty() ? at::kCPU : weights_[0].device();
    counts_ = at::zeros({std::ssize(weights_)}, at::device(device).dtype(at::kFloat)).unbind();
  }

  void step(const std::vector<at::Tensor>& gradients, double lr, const UpdateGate& gate) override {
    if (gate.skip.is_cpu() && !options_.use_aten) {
      if (!gate.skip.item<bool>()) step_fused(gradients, lr, gate.scale.item<double>());
    } else {
      step_with_aten(gradients, lr, gate);
    }
  }

  NamedTensors state() const override {
    NamedTensors all;
    for (size_t i = 0; i < names_.size(); ++i) {
      all.push_back({names_[i] + ".exp_avg", means_[i]});
      all.push_back({names_[i] + ".exp_avg_sq", squares_[i]});
      all.push_back({names_[i] + ".step", counts_[i]});
    }
    return all;
  }

 private:
  void step_fused(const std::vector<at::Tensor>& gradients, double lr, double scale) {
    const double beta1 = options_.betas[0];
    const double beta2 = options_.betas[1];
    std::vector<kernels::AdamStep> steps(gradients.size());
    for (size_t i = 0; i < gradients.size(); ++i) {
      if (!gradients[i].defined()) continue;
      const double count = *counts_[i].data_ptr<float>() += 1;
      steps[i] = {.gradient_scale = scale,
                  .l2 = options_.decoupled ? 0 : options_.weight_decay,
                  .shrink = options_.decoupled ? 1 - (lr * options_.weight_decay) : 1,
                  .beta1 = beta1,
                  .beta2 = beta2,
                  .step_size = lr / (1 - std::pow(beta1, count)),
                  .root_correction = 1 / std::sqrt(1 - std::pow(beta2, count)),
                  .eps = options_.eps};
    }
    const std::vector<Block> blocks = blocks_of(gradients);
    for_each_block(blocks.size(), [&](size_t index) {
      const Block& block = blocks[index];
      const size_t i = block.tensor;
      AT_DISPATCH_FLOATING_TYPES(weights_[i].scalar_type(), "Adam", [&] {
        const auto at = [&](const at::Tensor& t) { return t.data_ptr<scalar_t>() + block.begin; };
        kernels::adam_update(steps[i], at(weights_[i]), at(gradients[i]), at(means_[i]),
                             at(squares_[i]), block.count);
      });
    });
  }

  void step_with_aten(const std::vector<at::Tensor>& gradients, double lr, const UpdateGate& gate) {
    const auto active = [&](const std::vector<at::Tensor>& all) {
      std::vector<at::Tensor> chosen;
      for (size_t i = 0; i < all.size(); ++i) {
        if (gradients[i].defined()) chosen.push_back(all[i]);
      }
      return chosen;
    };
    const std::vector<at::Tensor> counts = active(counts_);
    if (counts.empty()) return;
    const at::Tensor skip = gate.skip.to(at::kFloat);
    at::_foreach_add_(counts, std::vector(counts.size(), 1 - skip));
    const auto run = [&](const auto&... arguments) {
      options_.decoupled ? at::_fused_adamw_(arguments...) : at::_fused_adam_(arguments...);
    };
    run(active(weights_), active(gradients), active(means_), active(squares_), at::TensorList(),
        counts, lr, options_.betas[0], options_.betas[1], options_.weight_decay, options_.eps,
        /*amsgrad=*/false, /*maximize=*/false, gate.scale.reciprocal().to(at::kFloat), skip);
  }

  AdamType options_;
  std::vector<std::string> names_;
  std::vector<at::Tensor> weights_;
  std::vector<at::Tensor> means_;
  std::vector<at::Tensor> squares_;
  std::vector<at::Tensor> counts_;  // Float32, as torch.optim keeps them.
};

}  // namespace

void AdamType::declare(Options& options) {
  options.add("lr", lr, "The learning rate, before any schedule.").at_least(0);
  options.add("betas", betas, "Decay rates of the gradient's mean and mean square.")
      .at_least(0)
      .below(1);
  options.add("eps", eps, "Added to the denominator.").above(0);
  options
      .add("weight_decay", weight_decay,
           decoupled ? "Each update shrinks the weights by `lr` times this."
                     : "This times the weights is added to the gradient.")
      .at_least(0);
}

void AdamType::validate() {
  if (betas.size() != 2) fail_option("betas", "must be two numbers, but has {}", betas.size());
}

std::unique_ptr<Optimizer> AdamType::build(const NamedTensors& parameters) const {
  return std::make_unique<Adam>(*this, parameters);
}

Registry<OptimizerType>& OptimizerType::registry() {
  static Registry<OptimizerType> types = [] {
    Registry<OptimizerType> all("optimizer");
    all.add<AdamType>("adam", "Adam (Kingma and Ba, 2015), as `torch.optim.Adam`.", false);
    all.add<AdamType>("adamw", "Adam with decoupled weight decay, as `torch.optim.AdamW`.", true);
    return all;
  }();
  return types;
}

}  // namespace lockstep
