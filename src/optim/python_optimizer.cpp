// An optimiser that is a `torch.optim.Optimizer`. Its other half is
// python/lockstep/bridge/optimizer.py.
#include <ATen/ATen.h>

#include "config/code.h"
#include "core/tensor/noise.h"
#include "core/tensor/python.h"
#include "core/tensor/safetensors.h"
#include "core/text.h"
#include "optim/optimizer.h"

namespace lockstep {
namespace {

class PythonOptimizer final : public Optimizer {
 public:
  PythonOptimizer(const Values& arguments, at::Device device)
      : optimizer_("Optimizer", arguments), device_(device) {}

  void step(const std::vector<at::Tensor>& gradients, double factor,
            const GradientCheck& check) override {
    const at::Tensor decision = at::stack({check.skip.to(at::kDouble), check.scale}).cpu();
    if (decision[0].item<double>() != 0) return;
    Values given(gradients.size());
    for (size_t i = 0; i < gradients.size(); ++i) {
      if (gradients[i].defined()) given[i] = gradients[i];
    }
    optimizer_.call("step",
                    {given, decision[1].item<double>(), factor, default_generator_seed(device_)});
  }

  NamedTensors state() const override { return named_tensors(optimizer_.call("state")); }
  void load(const SafetensorsFile& file, StateSource source) override {
    Value::Dict tensors;
    for (const auto& [name, entry] : file.header().tensors)
      tensors.emplace_back(name, file.read(name));
    optimizer_.call("load", {tensors, source == StateSource::kHandedOver});
  }

  double rate() const override { return optimizer_.call("rate").number(); }
  std::map<std::string, double> learned() const override { return {}; }

 private:
  python::Object optimizer_;
  at::Device device_;
};

class PythonOptimizerType final : public OptimizerType {
 public:
  void declare(Options& options) override {
    code_.declare(options, "factory", "Takes the parameters, and returns the optimiser.")
        .required();
    declare_groups(options);
  }
  void validate() override {
    code_.validate("factory");
    OptimizerType::validate();
  }

  bool is_native() const override { return false; }
  int64_t state_copies() const override { return 2; }  // This is a guess, which fits Adam.

  std::unique_ptr<Optimizer> make(const NamedTensors& parameters,
                                  const OptimizerShard& /*shard*/) const override {
    const auto or_none = [](std::optional<double> x) { return x ? Value(*x) : Value(); };
    const std::vector<double> factors = rate_factors(parameters);
    Values described;
    for (const auto& [name, tensor] : parameters) {
      ParameterGroup group;
      if (const auto found = group_of(name)) group = groups[*found];
      if (matches_any(no_decay, name)) group.weight_decay = 0;
      described.emplace_back(Values{name, tensor, or_none(group.lr), or_none(group.weight_decay),
                                    factors[described.size()]});
    }
    return std::make_unique<PythonOptimizer>(Values{code_.text(), described},
                                             parameters.at(0).tensor.device());
  }

 private:
  Code code_;
};

}  // namespace

void add_python_optimizer(Registry<OptimizerType>& all) {
  all.add<PythonOptimizerType>("python", "Any `torch.optim.Optimizer`, run by Python as it is.");
}

}  // namespace lockstep
