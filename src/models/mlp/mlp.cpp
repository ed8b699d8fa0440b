// A multilayer perceptron: the benchmark of "Gradient Descent: The Ultimate Optimizer".
#include <ATen/ATen.h>

#include "kernels/dense.h"
#include "models/architecture.h"

namespace lockstep {
namespace {

struct MlpOptions {
  std::vector<int64_t> sizes = {784, 128, 10};
  std::string activation = "tanh";
  bool activate_output = false;
};

class Mlp final : public NativeNetwork {
 public:
  Mlp(MlpOptions options, const Init& init) : NativeNetwork(init), options_(std::move(options)) {
    const std::vector<int64_t>& sizes = options_.sizes;
    for (size_t i = 1; i < sizes.size(); ++i) {
      const Scope scope = Scope(*this) / fmt::format("layer{}", i);
      weights_.push_back(
          scope.uniform("weight", {sizes[i], sizes[i - 1]}, 1 / std::sqrt(sizes[i - 1])));
      biases_.push_back(scope.constant("bias", {sizes[i]}, 0));
    }
  }

  Values call(const std::string& /*method*/, const Values& arguments) override {
    const int64_t inputs = options_.sizes[0];
    at::Tensor x =
        arguments.size() == 1 && arguments[0].is_tensor() ? arguments[0].tensor() : at::Tensor();
    if (!x.defined() || x.dim() < 1 || x.numel() != x.size(0) * inputs || !x.is_floating_point()) {
      fail_input("this mlp takes floats [B, ...] with {} values a sample, but was given {}", inputs,
                 Value(arguments).describe());
    }
    x = x.dim() == 1 ? x.unsqueeze(1) : x.flatten(1);
    const auto activation =
        options_.activation == "tanh" ? DenseActivation::kTanh : DenseActivation::kRelu;
    for (size_t i = 0; i < weights_.size(); ++i) {
      const bool activated = i + 1 < weights_.size() || options_.activate_output;
      x = dense(x, weights_[i], biases_[i], activated ? activation : DenseActivation::kNone);
    }
    return {x};
  }

 private:
  MlpOptions options_;
  std::vector<at::Tensor> weights_;
  std::vector<at::Tensor> biases_;
};

struct MlpArchitecture final : Architecture, MlpOptions {
  void declare(Options& options) override {
    options.add("sizes", sizes, "The values of one sample, then the width of each layer.")
        .at_least(1)
        .at_most(1 << 24);
    options.add("activation", activation, "Follows each layer but the last.")
        .one_of({"tanh", "relu"});
    options.add("activate_output", activate_output, "Has it follow the last layer too.");
  }
  void validate() override {
    if (sizes.size() < 2) fail_option("sizes", "must give the input and at least one layer");
  }
  std::unique_ptr<Network> build(const Init& init) const override {
    return std::make_unique<Mlp>(*this, init);
  }
};

}  // namespace

void add_mlp(Registry<Architecture>& all) {
  all.add<MlpArchitecture>(
      "mlp", "Linear layers `layer1`, `layer2`, ... on each flattened sample; biases start at 0.");
}

}  // namespace lockstep
