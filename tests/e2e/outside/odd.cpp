// What the example leaves out: no options, tied and frozen parameters, and each kind of argument.
#include <lockstep/program.h>
#include <torch/nn/modules/linear.h>

#include <cstdlib>
#include <optional>
#include <stdexcept>
#include <string>
#include <tuple>
#include <vector>

namespace {

struct Odd : torch::nn::Module {
  at::Tensor weight = register_parameter("weight", at::randn({3, 2}).t());
  at::Tensor twin = register_parameter("twin", weight);
  at::Tensor frozen = register_parameter("frozen", at::full({2}, 7.0), false);
  at::Tensor calls = register_buffer("calls", at::zeros({}, at::kLong));

  std::tuple<at::Tensor, std::vector<at::Tensor>> forward(const std::vector<at::Tensor>& terms,
                                                          double scale, bool refuse,
                                                          std::optional<int64_t> shift) {
    if (refuse) throw std::invalid_argument("was told to refuse");
    if (is_training()) calls.add_(1);
    const at::Tensor given = (terms.at(0) + terms.at(1)).mean() * scale + shift.value_or(100);
    return {given, {weight.square().mean(), (twin.sum(1) * frozen).mean()}};
  }
  at::Tensor size() const { return weight.norm(); }
};

// Keeps state, or ties weights, in the way that its option names.
struct Habits : torch::nn::Module {
  struct Config {
    std::string habit = "none";
    void declare(lockstep::api::Options& options) { options.add("habit", habit, "What it does."); }
  };
  std::string habit;
  torch::nn::Linear first = register_module("first", torch::nn::Linear(2, 2));
  torch::nn::Linear second = register_module("second", torch::nn::Linear(2, 2));
  at::Tensor gain = register_parameter("gain", at::ones({2}));
  at::Tensor calls = register_buffer("calls", at::zeros({}));
  double hidden = 0;

  explicit Habits(const Config& config) : habit(config.habit) {
    if (habit == "ties") first->weight = second->weight;
    if (habit == "shares") first->weight.set_data(second->weight.detach());
    if (habit == "abandons") gain = first->bias;
  }
  c10::Dict<std::string, at::Tensor> forward() {
    if (habit == "assigns") calls = calls + 1;
    if (habit == "hides") hidden += 1;
    if (habit == "clips") gain.detach().clamp_(0, 1);
    calls.add_(1);  // In eval mode too.
    c10::Dict<std::string, at::Tensor> results;
    results.insert("calls", calls.clone());
    results.insert("loss", second(first(gain + at::rand({2}) + hidden)).square().mean());
    return results;
  }
};

}  // namespace

int main(int argc, char** argv) {
  lockstep::api::Program program;
  program.add_network<Odd>("odd", "Has one of everything.")
      .method("forward", &Odd::forward, {"terms", "scale", "refuse", "shift"})
      .method("size", &Odd::size);
  program.add_network<Habits>("habits", "Has state and ties.");
  if (std::getenv("ODD_CLASH") != nullptr) program.add_network<Odd>("mlp", "Takes a used name.");
  return program.run(argc, argv);
}
