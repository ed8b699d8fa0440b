// The optimisers' options. optimizer_base.cpp builds what they describe.
#include <algorithm>
#include <set>

#include "core/text.h"
#include "optim/optimizer.h"

namespace lockstep {
namespace {

void declare_rate(Options& options, OptimizerType& type) {
  options.add("lr", type.settings.hyper[kRate], "The learning rate, before any schedule.")
      .at_least(0);
}

void declare_epsilon(Options& options, OptimizerType& type) {
  options.add("eps", type.settings.hyper[kEpsilon], "Added to the denominator.").above(0);
}

void declare_momentum(Options& options, OptimizerType& type) {
  options
      .add("momentum", type.settings.hyper[kFirstDecay],
           "The share of the last direction that is kept.")
      .at_least(0)
      .below(1);
}

struct SgdType final : OptimizerType {
  SgdType() {
    settings = {Rule::kSgd, {1e-3}};
    hyper_names = {"lr", "momentum"};
  }
  void declare(Options& options) override {
    declare_rate(options, *this);
    declare_momentum(options, *this);
    options
        .add("dampening", settings.dampening,
             "The share of each gradient that the momentum leaves out.")
        .at_least(0)
        .at_most(1);
    options.add("nesterov", settings.nesterov,
                "Takes Nesterov's step; needs a momentum and no dampening.");
    OptimizerType::declare(options);
  }
  void validate() override {
    const bool has_momentum = settings.hyper[kFirstDecay] > 0;
    if (settings.nesterov && (!has_momentum || settings.dampening > 0))
      fail_option("nesterov", "needs a 'momentum' above 0, and no 'dampening'");
    if (settings.dampening > 0 && !has_momentum)
      fail_option("dampening", "has no effect without a 'momentum'");
    OptimizerType::validate();
  }
};

struct AdamType final : OptimizerType {
  explicit AdamType(bool decoupled_decay) {
    settings = {Rule::kAdam, {1e-3, 0, 0, 1e-8}};
    hyper_names = {"lr", "beta1", "beta2", "eps"};
    decoupled = decoupled_decay;
    weight_decay = decoupled ? 0.01 : 0;
  }
  void declare(Options& options) override {
    declare_rate(options, *this);
    options.add("betas", betas, "Decay rates of the gradient's mean and mean square.")
        .at_least(0)
        .below(1);
    declare_epsilon(options, *this);
    options
        .add("initial_square", initial_square,
             "Where the mean square starts; the towers' paper has `eps`.")
        .at_least(0);
    OptimizerType::declare(options);
  }
  void validate() override {
    if (betas.size() != 2) fail_option("betas", "must be two numbers, but has {}", betas.size());
    settings.hyper[kFirstDecay] = betas[0];
    settings.hyper[kSecondDecay] = betas[1];
    OptimizerType::validate();
  }

  std::vector<double> betas = {0.9, 0.999};
};

struct RmsPropType final : OptimizerType {
  RmsPropType() {
    settings = {Rule::kRmsProp, {1e-2, 0, 0.99, 1e-8}};
    hyper_names = {"lr", "momentum", "alpha", "eps"};
  }
  void declare(Options& options) override {
    declare_rate(options, *this);
    options
        .add("alpha", settings.hyper[kSecondDecay], "The decay rate of the gradient's mean square.")
        .at_least(0)
        .below(1);
    declare_momentum(options, *this);
    declare_epsilon(options, *this);
    OptimizerType::declare(options);
  }
};

struct AdaGradType final : OptimizerType {
  AdaGradType() {
    settings = {Rule::kAdaGrad, {1e-2, 0, 0, 1e-10}};
    hyper_names = {"lr", "", "", "eps"};
  }
  void declare(Options& options) override {
    declare_rate(options, *this);
    declare_epsilon(options, *this);
    options.add("initial_square", initial_square, "Where the sum of squares starts.").at_least(0);
    OptimizerType::declare(options);
  }
};

}  // namespace

void ParameterGroup::declare(Options& options) {
  options.add("name", name, "Names its learned rate. By default its place in the list, from 0.");
  options.add("match", match, "Patterns of NETWORK.PARAMETER names, such as \"*.bias\".")
      .required();
  options.add("lr", lr, "Their rate.").at_least(0);
  options.add("weight_decay", weight_decay, "Their weight decay.").at_least(0);
}

void OptimizerType::declare_groups(Options& options) {
  options.add("no_decay", no_decay, "Patterns of parameters that get no weight decay.");
  options.add("groups", groups, "A parameter belongs to the first that matches it.");
  options.add("layer_decay", layer_decay, "Lowers the rate from layer to layer towards the input.");
}

void OptimizerType::declare(Options& options) {
  options
      .add("weight_decay", weight_decay,
           decoupled ? "Each update shrinks the weights by the rate times this."
                     : "This times the weights is added to the gradient.")
      .at_least(0);
  declare_groups(options);
  options.add("rates", rates_,
              "A rate for each name or pattern, such as { beta1 = 1e-2 } in `tuned_by`.");
  options.add("tuned_by", tuned_by, "The optimiser that learns this one's hyperparameters.");
  options
      .add("height", height_,
           "Stands for `tuned_by` nested this deep, each level SGD at this `lr`.")
      .at_least(0)
      .at_most(50);
  options.add("learn", learn_,
              "What the tower learns. By default all but `eps` and what starts at 0.");
  options.add("bounds", bounds,
              "The least and greatest learned values, such as { lr = [0, 0.1] }.");
}

void OptimizerType::validate() {
  validate_groups();
  validate_hyperoptimizer();
}

void OptimizerType::validate_groups() {
  for (size_t i = 0; i < groups.size(); ++i) {
    if (groups[i].name.empty()) groups[i].name = std::to_string(i);
  }
  std::vector<ParameterGroup> named;
  for (const auto& [pattern, rate] : rates_) {
    if (rate < 0) fail_option("rates", "'{}' must be at least 0, but is {}", pattern, rate);
    named.push_back({pattern, {pattern}, rate, {}});
  }
  groups.insert(groups.begin(), named.begin(), named.end());
  std::set<std::string> names;
  for (const ParameterGroup& group : groups) {
    if (!names.insert(group.name).second) fail_option("groups", "two are called '{}'", group.name);
  }
}

void OptimizerType::validate_hyperoptimizer() {
  if (tuned_by && !tuned_by->is_native())
    fail_option("tuned_by", "cannot be a Python optimiser; a tower is made of native ones");
  if (tuned_by && (!tuned_by->fits_tower() || tuned_by->layer_decay))
    fail_option("tuned_by", "learns single numbers, so it cannot be Muon or have a 'layer_decay'");
  if (height_ > 0 && tuned_by)
    fail_option("height",
                "stands for 'tuned_by'; give one of them, or put 'height' inside 'tuned_by'");
  if (height_ > 0) {
    tuned_by = std::make_shared<SgdType>();
    tuned_by->settings.hyper[kRate] = settings.hyper[kRate];
    tuned_by->height_ = height_ - 1;
    tuned_by->validate();
  }
  if (!tuned_by && (learn_ || !bounds.empty()))
    fail_option(learn_ ? "learn" : "bounds", "needs a tower; add 'tuned_by' or 'height'");

  std::vector<std::string> names(hyper_names.begin(), hyper_names.end());
  std::erase(names, "");
  const auto hyper_called = [&](const char* option, const std::string& name) {
    if (std::ranges::count(names, name) == 0)
      fail_option(option, "this optimiser has no '{}'; {}", name, suggest(name, names));
    return static_cast<Hyper>(std::ranges::find(hyper_names, name) - hyper_names.begin());
  };
  if (learn_ && learn_->empty())
    fail_option("learn", "is empty, which leaves the tower nothing to do");
  for (const std::string& name : learn_.value_or(std::vector<std::string>())) {
    const Hyper hyper = hyper_called("learn", name);
    if (hyper == kRate || settings.hyper[hyper] > 0) continue;
    fail_option("learn", "'{}' cannot be learned from 0; start it between 0 and 1, or leave it out",
                name);
  }
  for (const auto& [name, range] : bounds) {
    const Hyper hyper = hyper_called("bounds", name);
    if (!learns(hyper)) fail_option("bounds", "'{}' is not learned", name);
    if (range.size() != 2 || range[0] > settings.hyper[hyper] || range[1] < settings.hyper[hyper]) {
      fail_option("bounds", "'{}' must be [least, greatest], around its start of {}", name,
                  settings.hyper[hyper]);
    }
  }
}

std::optional<size_t> OptimizerType::group_of(const std::string& parameter) const {
  for (size_t i = 0; i < groups.size(); ++i) {
    if (matches_any(groups[i].match, parameter)) return i;
  }
  return std::nullopt;
}

double OptimizerType::decay_of(const std::string& parameter) const {
  if (matches_any(no_decay, parameter)) return 0;
  const std::optional<size_t> group = group_of(parameter);
  return group ? groups[*group].weight_decay.value_or(weight_decay) : weight_decay;
}

std::vector<double> OptimizerType::rate_factors(const NamedTensors& parameters) const {
  std::vector<std::string> names;
  for (const NamedTensor& parameter : parameters) names.push_back(parameter.name);
  return layer_decay ? layer_decay->factors(names) : std::vector(names.size(), 1.0);
}

bool OptimizerType::learns(Hyper hyper) const {
  if (!tuned_by || hyper_names[hyper].empty()) return false;
  if (learn_) return std::ranges::count(*learn_, hyper_names[hyper]) > 0;
  return hyper == kRate || (hyper != kEpsilon && settings.hyper[hyper] > 0);
}

RuleState<std::string> OptimizerType::array_names() const {
  const bool momentum = settings.hyper[kFirstDecay] > 0;
  const char* tuned = tuned_by ? "previous" : "";
  switch (settings.rule) {
    case Rule::kSgd:  // With no momentum, the buffer is just the hyperoptimiser's last gradient.
      return {"", momentum || tuned_by ? "momentum_buffer" : "", "", momentum ? tuned : ""};
    case Rule::kAdam:
      return {"", "exp_avg", "exp_avg_sq",
              learns(kFirstDecay) || learns(kSecondDecay) ? tuned : ""};
    case Rule::kRmsProp:
      return {"", momentum ? "momentum_buffer" : "", "square_avg", tuned};
    case Rule::kAdaGrad:
      break;
  }
  return {"", "", "sum", tuned};
}

int64_t OptimizerType::state_copies() const {
  const RuleState<std::string> names = array_names();
  return 3 - std::ranges::count(std::array{names.first, names.second, names.extra}, "");
}

const Registry<OptimizerType>& OptimizerType::registry() {
  static const Registry<OptimizerType> types = [] {
    Registry<OptimizerType> all("optimizer");
    all.add<SgdType>("sgd", "Stochastic gradient descent, as `torch.optim.SGD`.");
    all.add<AdamType>("adam", "Adam (Kingma and Ba, 2015), as `torch.optim.Adam`.", false);
    all.add<AdamType>(
        "adamw",
        "Adam with decoupled weight decay (Loshchilov and Hutter, 2019), as `torch.optim.AdamW`.",
        true);
    all.add<RmsPropType>("rmsprop",
                         "RMSProp (Tieleman and Hinton, 2012), as `torch.optim.RMSprop`.");
    all.add<AdaGradType>("adagrad",
                         "AdaGrad (Duchi, Hazan and Singer, 2011), as `torch.optim.Adagrad`.");
    LOCKSTEP_REGISTER(all, add_muon_optimizer);
    LOCKSTEP_REGISTER(all, add_python_optimizer);
    return all;
  }();
  return types;
}

}  // namespace lockstep
