#include "optim/flat_state.h"

#include <ATen/ATen.h>

#include "optim/blocks.h"
#include "optim/update_kernel.h"

namespace lockstep {
namespace {

template <class T>
RuleState<T*> pointers_into(const RuleState<std::vector<at::Tensor>>& arrays, const Block& block) {
  const auto at = [&](const std::vector<at::Tensor>& all) {
    return all.empty() ? nullptr : all[block.tensor].data_ptr<T>() + block.begin;
  };
  return {at(arrays.weight), at(arrays.first), at(arrays.second), at(arrays.extra)};
}

}  // namespace

FlatState::FlatState(const OptimizerType& type, const NamedTensors& parameters)
    : array_names_(type.array_names()) {
  for (const auto& [name, tensor] : parameters) {
    names_.push_back(name);
    arrays_.weight.push_back(tensor.detach());
  }
  if (!array_names_.first.empty()) arrays_.first = flat_zeros_like(arrays_.weight);
  if (!array_names_.second.empty()) arrays_.second = flat_zeros_like(arrays_.weight);
  if (!array_names_.extra.empty()) arrays_.extra = flat_zeros_like(arrays_.weight);
  if (type.initial_square > 0) {
    for (const at::Tensor& square : arrays_.second) square.fill_(type.initial_square);
  }
  const at::Device device = parameters.empty() ? at::kCPU : parameters[0].tensor.device();
  with_aten_ = type.use_aten || !device.is_cpu();
  gates_on_device_ = with_aten_ && type.settings.rule == Rule::kAdam && !type.tuned_by;
  counts_ = at::zeros({std::ssize(names_)},
                      at::device(gates_on_device_ ? device : at::kCPU).dtype(at::kFloat))
                .unbind();
}

NamedTensors FlatState::named() const {
  NamedTensors all;
  for (size_t i = 0; i < names_.size(); ++i) {
    const RuleState<at::Tensor> arrays = arrays_of(i, false);
    if (arrays.first.defined()) all.push_back({names_[i] + '.' + array_names_.first, arrays.first});
    if (arrays.second.defined())
      all.push_back({names_[i] + '.' + array_names_.second, arrays.second});
    if (arrays.extra.defined()) all.push_back({names_[i] + '.' + array_names_.extra, arrays.extra});
    all.push_back({names_[i] + ".step", counts_[i]});
  }
  return all;
}

RuleState<at::Tensor> FlatState::arrays_of(size_t index, bool zeros_for_absent) const {
  const at::Tensor& weight = arrays_.weight[index];
  const at::Tensor absent = zeros_for_absent ? at::zeros({}, weight.options()) : at::Tensor();
  const auto at = [&](const std::vector<at::Tensor>& all) {
    return all.empty() ? absent : all[index];
  };
  return {weight, at(arrays_.first), at(arrays_.second), at(arrays_.extra)};
}

void FlatState::update(const std::vector<RuleSettings>& settings,
                       const std::vector<at::Tensor>& gradients) {
  if (!with_aten_) {
    const std::vector<Block> blocks = blocks_of(gradients);
    for_each_block(blocks.size(), [&](size_t index) {
      const Block& block = blocks[index];
      AT_DISPATCH_FLOATING_TYPES(gradients[block.tensor].scalar_type(), "update", [&] {
        kernels::update(settings[block.tensor], pointers_into<scalar_t>(arrays_, block),
                        gradients[block.tensor].const_data_ptr<scalar_t>() + block.begin,
                        block.count);
      });
    });
    return;
  }
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (!gradients[i].defined()) continue;
    RuleState<at::Tensor> next = arrays_of(i, true);
    rules::with_rule<double>(settings[i],
                             [&](const auto& rule) { rule.update(next, gradients[i]); });
    const RuleState<at::Tensor> kept = arrays_of(i, false);
    if (kept.extra.defined())
      kept.extra.copy_(next.extra);  // First, since it may be the old momentum.
    if (kept.first.defined()) kept.first.copy_(next.first);
    if (kept.second.defined()) kept.second.copy_(next.second);
    kept.weight.copy_(next.weight);
  }
}

std::vector<Slopes<double>> FlatState::slope_products(
    const std::vector<RuleSettings>& settings, const std::vector<at::Tensor>& gradients) const {
  std::vector<Slopes<double>> products(gradients.size());
  if (!with_aten_) {
    const std::vector<Block> blocks = blocks_of(gradients);
    std::vector<Slopes<double>> parts(blocks.size());
    for_each_block(blocks.size(), [&](size_t index) {
      const Block& block = blocks[index];
      AT_DISPATCH_FLOATING_TYPES(gradients[block.tensor].scalar_type(), "slopes", [&] {
        parts[index] = kernels::slope_products(
            settings[block.tensor], pointers_into<scalar_t>(arrays_, block),
            gradients[block.tensor].const_data_ptr<scalar_t>() + block.begin, block.count);
      });
    });
    for (size_t index = 0; index < blocks.size(); ++index) {
      for (size_t h = 0; h < kHyperCount; ++h) products[blocks[index].tensor][h] += parts[index][h];
    }
    return products;
  }
  std::vector<at::Tensor> sums;
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (!gradients[i].defined()) continue;
    const auto slopes = rules::with_rule<double>(
        settings[i], [&](const auto& rule) { return rule.slopes(arrays_of(i, true)); });
    for (const at::Tensor& slope : slopes) sums.push_back((slope * gradients[i]).sum(at::kDouble));
  }
  if (sums.empty()) return products;
  const at::Tensor host = at::stack(sums).cpu();  // One trip to the host for all of them.
  const auto* next = host.const_data_ptr<double>();
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (!gradients[i].defined()) continue;
    for (double& product : products[i]) product = *next++;
  }
  return products;
}

void FlatState::update_gated(const std::vector<RuleSettings>& settings,
                             const std::vector<at::Tensor>& gradients, const UpdateGate& gate) {
  std::map<std::array<double, 3>, std::vector<size_t>> alike;
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (gradients[i].defined())
      alike[{settings[i].hyper[kRate], settings[i].l2, settings[i].decay}].push_back(i);
  }
  const at::Tensor skip = gate.skip.to(at::kFloat);
  const at::Tensor divisor = gate.scale.reciprocal().to(at::kFloat);
  for (const auto& entry : alike) {
    const auto chosen = [&](const std::vector<at::Tensor>& all) {
      std::vector<at::Tensor> some;
      for (const size_t i : entry.second) some.push_back(all[i]);
      return some;
    };
    const RuleSettings& s = settings[entry.second[0]];
    at::_foreach_add_(chosen(counts_), std::vector(entry.second.size(), 1 - skip));
    const auto run = [&](const auto&... arguments) {
      s.decay > 0 ? at::_fused_adamw_(arguments...) : at::_fused_adam_(arguments...);
    };
    run(chosen(arrays_.weight), chosen(gradients), chosen(arrays_.first), chosen(arrays_.second),
        at::TensorList(), chosen(counts_), s.hyper[kRate], s.hyper[kFirstDecay],
        s.hyper[kSecondDecay], s.l2 + s.decay, s.hyper[kEpsilon], /*amsgrad=*/false,
        /*maximize=*/false, divisor, skip);
  }
}

}  // namespace lockstep
