// Muon (Jordan et al., "Muon: An Optimizer for Hidden Layers in Neural Networks", 2024) steps along
// each matrix's momentum, made nearly orthogonal. AdamW takes the other parameters.
#include <ATen/ATen.h>

#include <algorithm>
#include <set>

#include "core/tensor/full_precision.h"
#include "core/text.h"
#include "optim/optimizer_base.h"
#include "optim/saved_state.h"

namespace lockstep {
namespace {

struct MuonSettings {
  double momentum = 0.95;
  bool nesterov = true;
  int64_t iterations = 5;
  double epsilon = 1e-7;
  std::string adjust_rate = "original";
  std::string precision = "bf16";
};

// Brings the singular values of `x`, which it overwrites, near 1 by Newton-Schulz iterations.
at::Tensor orthogonalize(at::Tensor x, const MuonSettings& settings) {
  const bool is_tall = x.size(0) > x.size(1);
  if (is_tall) x = x.t();
  x.div_(x.norm().clamp_min(settings.epsilon));
  // Most CPUs multiply bfloat16 slowly, so there only each result is rounded to it.
  const at::ScalarType type = x.scalar_type();
  const auto rounded = [&](const at::Tensor& y) { return y.is_cpu() ? widened(y.to(type)) : y; };
  x = rounded(x);
  for (int64_t i = 0; i < settings.iterations; ++i) {
    const at::Tensor gram = rounded(x.mm(x.t()));
    x = rounded(at::addmm(x, rounded(at::addmm(gram, gram, gram, -4.7750, 2.0315)), x, 3.4445));
  }
  return (is_tall ? x.t() : x).to(type).contiguous();
}

class MuonOptimizer final : public Optimizer {
 public:
  struct Matrix {
    std::string name;
    size_t index;  // Its place among all parameters.
    at::Tensor weight;
    double rate;
    double decay;
    at::Tensor momentum = {};
    int worker = 0;  // The rank that orthogonalises it, unless the state is sharded.

    int64_t rows() const { return weight.size(0); }
    int64_t columns() const { return weight.numel() / rows(); }
    int64_t cost() const { return std::min(rows(), columns()) * weight.numel(); }
  };

  MuonOptimizer(MuonSettings settings, double rate, std::vector<Matrix> matrices,
                std::vector<size_t> others, std::unique_ptr<Optimizer> adamw, OptimizerShard shard)
      : settings_(std::move(settings)),
        rate_(rate),
        matrices_(std::move(matrices)),
        others_(std::move(others)),
        adamw_(std::move(adamw)),
        shard_(std::move(shard)) {
    std::ranges::stable_sort(matrices_, std::greater(), &Matrix::cost);
    std::vector<int64_t> loads(shard_.ranks);
    for (Matrix& matrix : matrices_) {
      matrix.worker = static_cast<int>(std::ranges::min_element(loads) - loads.begin());
      loads[matrix.worker] += matrix.cost();
      const at::TensorOptions options = matrix.weight.options();
      matrix.momentum = holds(matrix) ? at::zeros(matrix.weight.sizes(), options)
                                      : at::empty(matrix.weight.sizes(), options.device(at::kMeta));
    }
  }

  void prepare(const std::vector<at::Tensor>& gradients, const GradientCheck& check) override {
    std::vector<at::Tensor>& directions = directions_.emplace(matrices_.size());
    if (check.skip.is_cpu() && check.skip.item<bool>()) return;
    const bool shares_work = shard_.holds.empty() && shard_.ranks > 1;
    std::vector<at::Tensor> shared;
    std::vector<int> workers;
    for (size_t i = 0; i < matrices_.size(); ++i) {
      const Matrix& matrix = matrices_[i];
      const at::Tensor& gradient = gradients[matrix.index];
      if (!gradient.defined() || !holds(matrix)) continue;
      gradient.mul_(check.scale);
      directions[i] =
          shares_work && matrix.worker != shard_.rank
              ? gradient.new_empty({matrix.rows(), matrix.columns()}, type_for(gradient))
              : direction_of(matrix, gradient);
      shared.push_back(directions[i]);
      workers.push_back(matrix.worker);
    }
    if (shares_work) shard_.broadcast(shared, workers);
  }

  void step(const std::vector<at::Tensor>& gradients, double factor,
            const GradientCheck& check) override {
    if (!directions_) prepare(gradients, check);
    const std::vector<at::Tensor> directions = *std::exchange(directions_, std::nullopt);
    for (size_t i = 0; i < matrices_.size(); ++i) {
      if (!directions[i].defined()) continue;
      const Matrix& matrix = matrices_[i];
      const double rate = matrix.rate * factor;
      unless_skipped(check, matrix.momentum, [&](const at::Tensor& momentum) {
        momentum.lerp_(gradients[matrix.index], 1 - settings_.momentum);
      });
      unless_skipped(check, matrix.weight, [&](const at::Tensor& weight) {
        if (matrix.decay != 0) weight.mul_(1 - (rate * matrix.decay));
        weight.add_(directions[i].view(weight.sizes()), -rate * size_of_step(matrix));
      });
    }
    if (!adamw_) return;
    std::vector<at::Tensor> rest;
    for (const size_t index : others_) rest.push_back(gradients[index]);
    adamw_->step(rest, factor, check);
  }

  NamedTensors state() const override {
    NamedTensors all = adamw_ ? adamw_->state() : NamedTensors();
    for (const Matrix& matrix : matrices_)
      all.push_back({matrix.name + ".momentum_buffer", matrix.momentum});
    return all;
  }

  void load(const SafetensorsFile& file, StateSource source) override {
    load_state_by_name(file, source, state());
  }

  double rate() const override { return rate_; }
  std::map<std::string, double> learned() const override { return {}; }

 private:
  bool holds(const Matrix& matrix) const {
    return shard_.holds.empty() || shard_.holds[matrix.index];
  }

  at::ScalarType type_for(const at::Tensor& gradient) const {
    return settings_.precision == "full" ? gradient.scalar_type() : at::kBFloat16;
  }

  at::Tensor direction_of(const Matrix& matrix, const at::Tensor& gradient) const {
    at::Tensor x = matrix.momentum.lerp(gradient, 1 - settings_.momentum);
    if (settings_.nesterov) x = gradient.lerp(x, settings_.momentum);
    return orthogonalize(x.flatten(1).to(type_for(gradient)), settings_);
  }

  double size_of_step(const Matrix& matrix) const {
    const auto rows = static_cast<double>(matrix.rows());
    const auto columns = static_cast<double>(matrix.columns());
    return settings_.adjust_rate == "original" ? std::sqrt(std::max(1.0, rows / columns))
                                               : 0.2 * std::sqrt(std::max(rows, columns));
  }

  // On the CPU a skipped step never gets here. On a device the host does not know of it.
  template <class Change>
  static void unless_skipped(const GradientCheck& check, at::Tensor tensor, const Change& change) {
    if (check.skip.is_cpu()) return change(tensor);
    const at::Tensor changed = tensor.clone();
    change(changed);
    at::where_out(tensor, check.skip, tensor, changed);
  }

  MuonSettings settings_;
  double rate_;
  std::vector<Matrix> matrices_;
  std::vector<size_t> others_;
  std::unique_ptr<Optimizer> adamw_;  // It is null if there are no others.
  OptimizerShard shard_;
  std::optional<std::vector<at::Tensor>> directions_;  // They last from `prepare` to `step`.
};

struct MuonsAdamW {
  std::optional<double> lr;
  std::optional<double> weight_decay;
  std::vector<double> betas = {0.9, 0.999};
  double epsilon = 1e-8;

  void declare(Options& options) {
    options.add("lr", lr, "By default Muon's.").at_least(0);
    options.add("weight_decay", weight_decay, "By default Muon's.").at_least(0);
    options.add("betas", betas, "Decay rates of the gradient's mean and mean square.")
        .at_least(0)
        .below(1);
    options.add("eps", epsilon, "Added to the denominator.").above(0);
  }
  void validate() const {
    if (betas.size() != 2) fail_option("betas", "must be two numbers, but has {}", betas.size());
  }
};

class MuonType final : public OptimizerType {
 public:
  MuonType() {
    settings = {Rule::kAdam, {1e-3}};
    decoupled = true;
    weight_decay = 0.1;
  }

  void declare(Options& o) override {
    o.add("lr", settings.hyper[kRate], "The learning rate, before any schedule.").at_least(0);
    o.add("momentum", muon_.momentum, "The share of the last momentum that is kept.")
        .at_least(0)
        .below(1);
    o.add("nesterov", muon_.nesterov, "Takes Nesterov's step.");
    o.add("ns_steps", muon_.iterations, "Newton-Schulz iterations.").at_least(1).at_most(99);
    o.add("eps", muon_.epsilon, "The least norm that a momentum is divided by.").above(0);
    o.add("adjust_lr_fn", muon_.adjust_rate,
          "Multiplies a matrix's step by √max(1, rows / columns); or by 0.2 √max(rows, columns), "
          "with which AdamW's rate and weight decay carry over.")
        .one_of({"original", "match_rms_adamw"});
    o.add("precision", muon_.precision,
          "That of the iterations: bfloat16 as in PyTorch, or that of the weights.")
        .one_of({"bf16", "full"});
    o.add("weight_decay", weight_decay, "Each update shrinks the weights by the rate times this.")
        .at_least(0);
    o.add("no_muon", no_muon_, "Patterns of matrices that AdamW takes, such as embeddings.");
    o.add("adamw", adamw_, "The options for vectors, scalars and `no_muon`.");
    declare_groups(o);
  }

  bool fits_tower() const override { return false; }
  int64_t state_copies() const override { return 1; }  // The vectors hardly count.
  RuleState<std::string> array_names() const override {
    return {"", "exp_avg", "exp_avg_sq", "momentum_buffer"};
  }

 protected:
  std::unique_ptr<Optimizer> make(const NamedTensors& parameters,
                                  const OptimizerShard& shard) const override {
    require_matches("no_muon", no_muon_, parameters);
    const std::vector<double> factors = rate_factors(parameters);
    std::vector<MuonOptimizer::Matrix> matrices;
    std::vector<size_t> others;
    for (size_t i = 0; i < parameters.size(); ++i) {
      const auto& [name, tensor] = parameters[i];
      if (is_matrix(tensor) && !matches_any(no_muon_, name)) {
        matrices.push_back({name, i, tensor.detach(), rate_of(name) * factors[i], decay_of(name)});
      } else {
        others.push_back(i);
      }
    }
    check_groups(parameters, matrices, others);
    auto adamw = others.empty() ? nullptr : make_adamw(parameters, factors, others, shard);
    return std::make_unique<MuonOptimizer>(muon_, settings.hyper[kRate], std::move(matrices),
                                           std::move(others), std::move(adamw), shard);
  }

 private:
  // A gain [C, 1, 1] or a table of positions [1, T, C] would flatten to a mere vector.
  static bool is_matrix(const at::Tensor& tensor) {
    if (tensor.dim() < 2 || tensor.numel() == 0) return false;
    return tensor.dim() == 2 || (tensor.size(0) > 1 && tensor.numel() > tensor.size(0));
  }

  // Where AdamW has a setting of its own, a group's could be meant for either.
  void check_groups(const NamedTensors& parameters,
                    const std::vector<MuonOptimizer::Matrix>& matrices,
                    const std::vector<size_t>& others) const {
    std::set<std::optional<size_t>> of_matrices;
    for (const MuonOptimizer::Matrix& matrix : matrices) of_matrices.insert(group_of(matrix.name));
    for (const size_t i : others) {
      const std::optional<size_t> found = group_of(parameters[i].name);
      if (!found || !of_matrices.contains(found)) continue;
      const ParameterGroup& group = groups[*found];
      if (!(group.lr && adamw_.lr) && !(group.weight_decay && adamw_.weight_decay)) continue;
      fail_input(
          "the optimiser's group '{}' has matrices, which Muon takes, and '{}', for which 'adamw' "
          "states other settings; give each kind a group of its own",
          group.name, parameters[i].name);
    }
  }

  double rate_of(const std::string& name) const {
    const std::optional<size_t> group = group_of(name);
    return (group ? groups[*group].lr : std::nullopt).value_or(settings.hyper[kRate]);
  }

  std::unique_ptr<Optimizer> make_adamw(const NamedTensors& parameters,
                                        const std::vector<double>& factors,
                                        const std::vector<size_t>& chosen,
                                        const OptimizerShard& shard) const {
    OptimizerType type;
    type.settings = {Rule::kAdam,
                     {adamw_.lr.value_or(settings.hyper[kRate]), adamw_.betas[0], adamw_.betas[1],
                      adamw_.epsilon}};
    type.decoupled = true;
    type.weight_decay = adamw_.weight_decay.value_or(weight_decay);
    type.no_decay = no_decay;
    type.groups = groups;
    type.use_aten = use_aten;
    NamedTensors own;
    std::vector<double> own_factors;
    OptimizerShard own_shard;
    for (const size_t i : chosen) {
      own.push_back(parameters[i]);
      own_factors.push_back(factors[i]);
      if (!shard.holds.empty()) own_shard.holds.push_back(shard.holds[i]);
    }
    std::unique_ptr<OptimizerBase> adamw = native_optimizer(type, own, own_shard);
    adamw->scale_rates(own_factors);
    return adamw;
  }

  MuonSettings muon_;
  MuonsAdamW adamw_;
  std::vector<std::string> no_muon_;
};

}  // namespace

void add_muon_optimizer(Registry<OptimizerType>& all) {
  all.add<MuonType>("muon",
                    "Muon (Jordan et al., 2024), as `torch.optim.Muon`, with convolutions "
                    "flattened to [out, rest], and AdamW for the other parameters.");
}

}  // namespace lockstep
