#include <ATen/ATen.h>

#include <algorithm>

#include "optim/blocks.h"
#include "optim/level.h"
#include "optim/update_kernel.h"

namespace lockstep {
namespace {

double& value_in(const at::Tensor& scalar) {
  return *scalar.data_ptr<double>();
}

double host_value(const Knob& knob) {
  return knob.learned ? knob.value_of(value_in(knob.raw)) : knob.start;
}

class HostLevel final : public Level {
 public:
  HostLevel(const OptimizerType& type, const NamedTensors& parameters, const OptimizerShard& share)
      : Level(type, parameters, share, host_level) {
    for (const Knob& knob : knobs_) {
      if (knob.learned) hypergradients_.push_back(at::zeros_like(knob.raw));
    }
  }

  void step(const std::vector<at::Tensor>& gradients, double factor,
            const GradientCheck& check) override {
    if (*check.skip.const_data_ptr<bool>()) return;
    const double scale = value_in(check.scale);
    if (tuner_) tune(gradients, scale);
    for (size_t i = 0; i < members_.size(); ++i) {
      if (gradients[i].defined()) flat_.counts().data_ptr<float>()[i] += 1;
      if (tuner_) last_factor(i) = gradients[i].defined() ? factor : NAN;
    }
    const std::vector<RuleSettings> settings = settings_of([&](size_t) { return factor; }, scale);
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
  double& last_factor(size_t member) const { return last_factors_.data_ptr<double>()[member]; }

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
      common.hyper[hyper] = host_value(knobs_[hyper]);
    std::vector<RuleSettings> all(members_.size(), common);
    for (size_t i = 0; i < all.size(); ++i) {
      all[i].hyper[kRate] = host_value(knobs_[members_[i].rate_knob]) * factor_of(i);
      all[i].l2 = members_[i].l2;
      all[i].decay = members_[i].decay;
      all[i].count = flat_.counts().const_data_ptr<float>()[i];
    }
    return all;
  }

  // For each parameter, its gradient times the slopes of its last update.
  std::vector<Slopes<double>> slope_products(const std::vector<at::Tensor>& gradients) const {
    const std::vector<RuleSettings> settings =
        settings_of([&](size_t i) { return last_factor(i); });
    const std::vector<Block> blocks = blocks_of(gradients);
    std::vector<Slopes<double>> parts(blocks.size());
    for_each_block(blocks.size(), [&](size_t index) {
      const Block& block = blocks[index];
      AT_DISPATCH_FLOATING_TYPES(gradients[block.tensor].scalar_type(), "slopes", [&] {
        parts[index] = kernels::slope_products(
            settings[block.tensor], arrays_of<scalar_t>(block),
            gradients[block.tensor].const_data_ptr<scalar_t>() + block.begin, block.count);
      });
    });
    std::vector<Slopes<double>> products(gradients.size());
    for (size_t index = 0; index < blocks.size(); ++index) {
      for (size_t h = 0; h < kHyperCount; ++h) products[blocks[index].tensor][h] += parts[index][h];
    }
    if (sum_)
      sum_(at::from_blob(products.data(), {std::ssize(products) * kHyperCount}, at::kDouble));
    return products;
  }

  // The hyperparameters still have the values that the last update used.
  void tune(std::vector<at::Tensor> gradients, double scale) {
    for (size_t i = 0; i < members_.size(); ++i) {
      if (std::isnan(last_factor(i))) gradients[i].reset();
    }
    const std::vector<Slopes<double>> products = slope_products(gradients);
    std::vector<double> totals(knobs_.size());
    for (size_t i = 0; i < members_.size(); ++i) {
      if (!gradients[i].defined()) continue;
      totals[members_[i].rate_knob] += products[i][kRate] * last_factor(i);
      for (const Hyper hyper : {kFirstDecay, kSecondDecay, kEpsilon})
        totals[hyper] += products[i][hyper];
    }
    for (size_t k = 0, next = 0; k < knobs_.size(); ++k) {
      if (!knobs_[k].learned) continue;
      value_in(hypergradients_[next++]) =
          knobs_[k].by_raw(totals[k] * scale, host_value(knobs_[k]));
    }
    const bool overflowed = !std::ranges::all_of(
        hypergradients_, [](const at::Tensor& g) { return std::isfinite(value_in(g)); });
    if (!overflowed) tuner_->step(hypergradients_, 1, open_gate_);
    for (const Knob& knob : knobs_) {
      if (knob.learned)
        value_in(knob.raw) = std::min(std::max(value_in(knob.raw), knob.range[0]), knob.range[1]);
    }
  }

  std::vector<at::Tensor> hypergradients_;
  GradientCheck open_gate_ = check_gradients({}, {}, at::kCPU);
};

}  // namespace

std::unique_ptr<Level> host_level(const OptimizerType& type, const NamedTensors& parameters,
                                  const OptimizerShard& share) {
  return std::make_unique<HostLevel>(type, parameters, share);
}

}  // namespace lockstep
