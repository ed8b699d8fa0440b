#include <ATen/ATen.h>

#include "optim/device_passes.h"
#include "optim/optimizer_base.h"

namespace lockstep {
namespace {

class DeviceOptimizer final : public OptimizerBase {
 public:
  DeviceOptimizer(const OptimizerType& type, const NamedTensors& parameters,
                  const OptimizerShard& shard, bool scales_gradients)
      : OptimizerBase(type, parameters, shard, make_hyperoptimizer),
        scales_gradients_(scales_gradients),
        passes_(flat_, type.run_elements),
        counts_(flat_.counts().unbind()),
        l2_(per_parameter(&ParameterSettings::l2)),
        decay_(per_parameter(&ParameterSettings::decay)),
        rate_indices_(per_parameter(&ParameterSettings::rate_index).to(at::kLong)),
        rate_factors_(per_parameter(&ParameterSettings::rate_factor)) {}

  void scale_rates(const std::vector<double>& factors) override {
    OptimizerBase::scale_rates(factors);
    rate_factors_ = per_parameter(&ParameterSettings::rate_factor);
  }

  void step(const std::vector<at::Tensor>& gradients, double factor,
            const GradientCheck& check) override {
    const at::Tensor active = given(gradients) & check.skip.logical_not();
    if (hyperoptimizer_) {
      step_hyperparameters(gradients, check);
      const at::Tensor factors = (rate_factors_ * factor).masked_fill_(active.logical_not(), NAN);
      last_factors_.copy_(at::where(check.skip, last_factors_, factors));
    }
    flat_.counts().add_(active);
    if (has_fused_kernel()) {
      fused_update(gradients, factor, check);
    } else {
      passes_.update(settings_of(rate_factors_ * factor, check.scale), gradients, active);
    }
  }

 private:
  // A hyperoptimiser's gradients always have a scale of 1.
  static std::unique_ptr<OptimizerBase> make_hyperoptimizer(const OptimizerType& type,
                                                            const NamedTensors& parameters,
                                                            const OptimizerShard& shard) {
    return std::make_unique<DeviceOptimizer>(type, parameters, shard, /*scales_gradients=*/false);
  }

  template <class T>
  at::Tensor per_parameter(T ParameterSettings::* field) const {
    std::vector<double> values;
    for (const ParameterSettings& parameter : parameters_)
      values.push_back(static_cast<double>(parameter.*field));
    return at::tensor(values, at::kDouble).to(flat_.counts().device());
  }

  // Returns a mask of the defined gradients, which is uploaded only when it changes.
  const at::Tensor& given(const std::vector<at::Tensor>& gradients) {
    std::vector<uint8_t> now;
    for (const at::Tensor& gradient : gradients) now.push_back(gradient.defined() ? 1 : 0);
    if (!given_.defined() || now != given_on_host_) {
      given_on_host_ = std::move(now);
      given_ = at::tensor(given_on_host_).to(l2_.device(), at::kBool, /*non_blocking=*/true);
    }
    return given_;
  }

  at::Tensor value_of(const Hyperparameter& hyper) const {
    return hyper.learned ? hyper.value_of(hyper.raw) : l2_.new_full({}, hyper.start);
  }

  // `factor` has an entry for each parameter.
  DeviceSettings settings_of(const at::Tensor& factor, const at::Tensor& gradient_scale) const {
    std::vector<at::Tensor> values;
    for (const Hyperparameter& hyper : hyperparameters_) values.push_back(value_of(hyper));
    return {settings_.rule,
            {at::stack(values).index_select(0, rate_indices_) * factor,
             values[kFirstDecay].expand_as(l2_), values[kSecondDecay].expand_as(l2_),
             values[kEpsilon].expand_as(l2_)},
            gradient_scale.expand_as(l2_),
            l2_,
            decay_,
            settings_.dampening,
            settings_.nesterov,
            flat_.counts().to(at::kDouble)};
  }

  // The hyperparameters still have the values that the last update used.
  void step_hyperparameters(const std::vector<at::Tensor>& gradients, const GradientCheck& check) {
    const at::Tensor one = at::ones_like(check.scale);
    at::Tensor products = passes_.hypergradient_terms(settings_of(last_factors_, one), gradients);
    if (sum_) sum_(products);
    products.select(1, kRate).mul_(last_factors_);
    products.masked_fill_((given_.logical_not() | last_factors_.isnan()).unsqueeze(1), 0);
    std::vector<at::Tensor> hypergradients;
    for (int64_t k = 0; k < std::ssize(hyperparameters_); ++k) {
      if (!hyperparameters_[k].learned) continue;
      const bool is_rate = k == kRate || k >= kHyperCount;
      const at::Tensor terms =
          is_rate ? products.select(1, kRate).where(rate_indices_ == k, 0) : products.select(1, k);
      hypergradients.push_back(
          hyperparameters_[k].by_raw(terms.sum() * check.scale, value_of(hyperparameters_[k])));
    }
    const at::Tensor overflowed = at::stack(hypergradients).isfinite().all().logical_not();
    hyperoptimizer_->step(hypergradients, 1, {.scale = one, .skip = check.skip | overflowed});
    for (const Hyperparameter& hyper : hyperparameters_) {
      if (hyper.learned) hyper.raw.clamp_(hyper.range[0], hyper.range[1]);
    }
  }

  // The fused SGD would have to be told on the host which update is the first, if it is dampened.
  // Both kernels take the gradients' scale in float32, which would round a float64 run's.
  bool has_fused_kernel() const {
    const std::vector<at::Tensor>& weights = flat_.arrays().weight;
    if (weights.empty() || (scales_gradients_ && weights[0].scalar_type() == at::kDouble))
      return false;
    const bool plain_sgd = settings_.rule == Rule::kSgd && settings_.dampening == 0;
    return !hyperoptimizer_ && (settings_.rule == Rule::kAdam || plain_sgd);
  }

  // LibTorch's kernels read the skip flag on the device, and expect the counts already raised.
  void fused_update(const std::vector<at::Tensor>& gradients, double factor,
                    const GradientCheck& check) {
    std::map<std::tuple<size_t, double, double, double>, std::vector<size_t>> alike;
    for (size_t i = 0; i < gradients.size(); ++i) {
      const ParameterSettings& own = parameters_[i];
      if (gradients[i].defined() && gradients[i].numel() > 0)
        alike[{own.rate_index, own.rate_factor, own.l2, own.decay}].push_back(i);
    }
    const at::Tensor skip = check.skip.to(at::kFloat);
    const at::Tensor divisor = check.scale.reciprocal().to(at::kFloat);
    const auto& arrays = flat_.arrays();
    for (const auto& entry : alike) {
      const auto chosen = [&](const std::vector<at::Tensor>& all) {
        std::vector<at::Tensor> some;
        for (const size_t i : entry.second) some.push_back(all[i]);
        return some;
      };
      const ParameterSettings& parameter = parameters_[entry.second[0]];
      const double rate =
          hyperparameters_[parameter.rate_index].start * (factor * parameter.rate_factor);
      if (settings_.rule == Rule::kSgd) {
        const double momentum = settings_.hyper[kFirstDecay];
        at::_fused_sgd_(chosen(arrays.weight), chosen(gradients),
                        momentum != 0 ? chosen(arrays.first) : std::vector<at::Tensor>(),
                        parameter.l2, momentum, rate, /*dampening=*/0, settings_.nesterov,
                        /*maximize=*/false,
                        /*is_first_step=*/false, divisor, skip);
        continue;
      }
      const auto run = [&](const auto&... arguments) {
        parameter.decay > 0 ? at::_fused_adamw_(arguments...) : at::_fused_adam_(arguments...);
      };
      run(chosen(arrays.weight), chosen(gradients), chosen(arrays.first), chosen(arrays.second),
          at::TensorList(), chosen(counts_), rate, settings_.hyper[kFirstDecay],
          settings_.hyper[kSecondDecay], parameter.l2 + parameter.decay, settings_.hyper[kEpsilon],
          /*amsgrad=*/false, /*maximize=*/false, divisor, skip);
    }
  }

  bool scales_gradients_;
  DevicePasses passes_;
  std::vector<at::Tensor> counts_;
  at::Tensor l2_;  // These four have an entry for each parameter.
  at::Tensor decay_;
  at::Tensor rate_indices_;
  at::Tensor rate_factors_;
  std::vector<uint8_t> given_on_host_;
  at::Tensor given_;
};

}  // namespace

std::unique_ptr<OptimizerBase> device_optimizer(const OptimizerType& type,
                                                const NamedTensors& parameters,
                                                const OptimizerShard& shard) {
  return std::make_unique<DeviceOptimizer>(type, parameters, shard, /*scales_gradients=*/true);
}

}  // namespace lockstep
