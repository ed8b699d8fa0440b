#include <ATen/ATen.h>

#include <algorithm>

#include "optim/blocks.h"
#include "optim/optimizer_base.h"
#include "optim/update_kernel.h"

namespace lockstep {
namespace {

double& value_in(const at::Tensor& scalar) {
  return *scalar.data_ptr<double>();
}

double host_value(const Hyperparameter& hyper) {
  return hyper.learned ? hyper.value_of(value_in(hyper.raw)) : hyper.start;
}

class CpuOptimizer final : public OptimizerBase {
 public:
  CpuOptimizer(const OptimizerType& type, const NamedTensors& parameters,
               const OptimizerShard& shard)
      : OptimizerBase(type, parameters, shard, cpu_optimizer) {
    for (const Hyperparameter& hyper : hyperparameters_) {
      if (hyper.learned) hypergradients_.push_back(at::zeros_like(hyper.raw));
    }
  }

  void step(const std::vector<at::Tensor>& gradients, double factor,
            const GradientCheck& check) override {
    if (*check.skip.const_data_ptr<bool>()) return;
    const double scale = value_in(check.scale);
    if (hyperoptimizer_) step_hyperparameters(gradients, scale);
    const auto factor_of = [&](size_t i) { return factor * parameters_[i].rate_factor; };
    for (size_t i = 0; i < parameters_.size(); ++i) {
      if (gradients[i].defined()) flat_.counts().data_ptr<float>()[i] += 1;
      if (hyperoptimizer_) last_factor(i) = gradients[i].defined() ? factor_of(i) : NAN;
    }
    const std::vector<RuleSettings> settings = settings_of(factor_of, scale);
    const std::vector<Block> blocks = blocks_of(gradients);
    for_each_block(blocks.size(), [&](size_t index) {
      const Block& block = blocks[index];
      AT_DISPATCH_FLOATING_TYPES(gradients[block.tensor].scalar_type(), "update", [&] {
        kernels::update(settings[block.tensor], arrays_of<scalar_t>(block),
                        gradients[block.tensor].const_data_ptr<scalar_t>() + block.begin,
                        block.count);
      });
    });
  }

 private:
  double& last_factor(size_t parameter) const {
    return last_factors_.data_ptr<double>()[parameter];
  }

  template <class T>
  RuleState<T*> arrays_of(const Block& block) const {
    const auto at = [&](const std::vector<at::Tensor>& all) {
      return all.empty() ? nullptr : all[block.tensor].data_ptr<T>() + block.begin;
    };
    const auto& arrays = flat_.arrays();
    return {at(arrays.weight), at(arrays.first), at(arrays.second), at(arrays.extra)};
  }

  template <class Factor>
  std::vector<RuleSettings> settings_of(const Factor& factor_of, double gradient_scale = 1) const {
    RuleSettings common = settings_;
    common.gradient_scale = gradient_scale;
    for (size_t hyper = 0; hyper < kHyperCount; ++hyper)
      common.hyper[hyper] = host_value(hyperparameters_[hyper]);
    std::vector<RuleSettings> all(parameters_.size(), common);
    for (size_t i = 0; i < all.size(); ++i) {
      all[i].hyper[kRate] = host_value(hyperparameters_[parameters_[i].rate_index]) * factor_of(i);
      all[i].l2 = parameters_[i].l2;
      all[i].decay = parameters_[i].decay;
      all[i].count = flat_.counts().const_data_ptr<float>()[i];
    }
    return all;
  }

  // Multiplies each parameter's gradient by the derivatives of its last update.
  std::vector<Derivatives<double>> hypergradient_terms(
      const std::vector<at::Tensor>& gradients) const {
    const std::vector<RuleSettings> settings =
        settings_of([&](size_t i) { return last_factor(i); });
    const std::vector<Block> blocks = blocks_of(gradients);
    std::vector<Derivatives<double>> parts(blocks.size());
    for_each_block(blocks.size(), [&](size_t index) {
      const Block& block = blocks[index];
      AT_DISPATCH_FLOATING_TYPES(gradients[block.tensor].scalar_type(), "derivatives", [&] {
        parts[index] = kernels::hypergradient_terms(
            settings[block.tensor], arrays_of<scalar_t>(block),
            gradients[block.tensor].const_data_ptr<scalar_t>() + block.begin, block.count);
      });
    });
    std::vector<Derivatives<double>> products(gradients.size());
    for (size_t index = 0; index < blocks.size(); ++index) {
      for (size_t h = 0; h < kHyperCount; ++h) products[blocks[index].tensor][h] += parts[index][h];
    }
    if (sum_)
      sum_(at::from_blob(products.data(), {std::ssize(products) * kHyperCount}, at::kDouble));
    return products;
  }

  // The hyperparameters still have the values that the last update used.
  void step_hyperparameters(std::vector<at::Tensor> gradients, double scale) {
    for (size_t i = 0; i < parameters_.size(); ++i) {
      if (std::isnan(last_factor(i))) gradients[i].reset();
    }
    const std::vector<Derivatives<double>> products = hypergradient_terms(gradients);
    std::vector<double> totals(hyperparameters_.size());
    for (size_t i = 0; i < parameters_.size(); ++i) {
      if (!gradients[i].defined()) continue;
      totals[parameters_[i].rate_index] += products[i][kRate] * last_factor(i);
      for (const Hyper hyper : {kFirstDecay, kSecondDecay, kEpsilon})
        totals[hyper] += products[i][hyper];
    }
    for (size_t k = 0, next = 0; k < hyperparameters_.size(); ++k) {
      if (!hyperparameters_[k].learned) continue;
      value_in(hypergradients_[next++]) =
          hyperparameters_[k].by_raw(totals[k] * scale, host_value(hyperparameters_[k]));
    }
    const bool overflowed = !std::ranges::all_of(
        hypergradients_, [](const at::Tensor& g) { return std::isfinite(value_in(g)); });
    if (!overflowed) hyperoptimizer_->step(hypergradients_, 1, no_clipping_);
    for (const Hyperparameter& hyper : hyperparameters_) {
      if (hyper.learned)
        value_in(hyper.raw) =
            std::min(std::max(value_in(hyper.raw), hyper.range[0]), hyper.range[1]);
    }
  }

  std::vector<at::Tensor> hypergradients_;
  GradientCheck no_clipping_ = check_gradients({}, {}, at::kCPU);
};

}  // namespace

std::unique_ptr<OptimizerBase> cpu_optimizer(const OptimizerType& type,
                                             const NamedTensors& parameters,
                                             const OptimizerShard& shard) {
  return std::make_unique<CpuOptimizer>(type, parameters, shard);
}

}  // namespace lockstep
