#include "models/aesfa/aesfa.h"

#include <ATen/ATen.h>

#include <map>
#include <numbers>

namespace lockstep {
namespace {

/// Keeps only the centre tap, scaled to preserve the variance; a depthwise kernel copies its input.
void keep_centre_tap(const at::Tensor& weight) {
  const int64_t side = weight.size(2);
  const at::Tensor centre = weight.select(3, side / 2).select(2, side / 2);
  const at::Tensor kept = weight.size(1) == 1 && side > 1
                              ? at::ones_like(centre)
                              : centre * (std::numbers::sqrt3 * static_cast<double>(side));
  weight.zero_();
  centre.copy_(kept);
}

/// Sets the biases of a zeroed kernel predictor, so that each channel gets its own local mean.
void predict_identity(const std::map<std::string, at::Tensor>& tensors, const std::string& prefix) {
  const at::Tensor& pointwise = tensors.at(prefix + "pointwise.1.bias");
  const int64_t group = pointwise.numel() / tensors.at(prefix + "bias.1.bias").numel();
  const int64_t side = tensors.at(prefix + "spatial.weight").size(2);
  pointwise.view({-1, group, group}).copy_(at::eye(group));
  tensors.at(prefix + "spatial.bias").copy_(pointwise / (side * side));
}

}  // namespace

std::unique_ptr<Network> aesfa::Shape::started(std::unique_ptr<Network> network) const {
  if (start == "uniform") return network;
  std::map<std::string, at::Tensor> tensors;
  for (const auto& [key, parameter] : network->parameters()) {
    const at::Tensor& tensor = tensors[key] = parameter.detach();
    if (tensor.dim() == 1 || key.find("kernelPredictor") != std::string::npos) {
      tensor.zero_();
    } else {
      keep_centre_tap(tensor);
    }
  }
  constexpr std::string_view kEnding = "spatial.bias";
  for (const auto& [key, tensor] : tensors) {
    if (key.ends_with(kEnding))
      predict_identity(tensors, key.substr(0, key.size() - kEnding.size()));
  }
  return network;
}

void aesfa::Shape::declare(Options& options) {
  options.add("channels", channels, "The first layer's width; the codes are four times as wide.")
      .at_least(2)
      .at_most(1024);
  options.add("alpha", alpha, "The share of each layer's channels that is in the low band.");
  options
      .add("style_kernel", style_kernel,
           "The side of a style code, and of the kernels predicted from it; odd.")
      .at_least(1)
      .at_most(15);
  options
      .add("start", start,
           "The first weights: PyTorch's, as published, or kernels with only a centre tap, which "
           "learn much sooner.")
      .one_of({"uniform", "centred"});
}

void aesfa::Shape::validate() {
  const auto blame = [](const char* key, const auto& check) {
    try {
      check();
    } catch (const InputError& error) {
      throw OptionError(key, error.what());
    }
  };
  blame("alpha", [&] { widths(1); });
  blame("style_kernel", [&] { require_odd_kernel(style_kernel); });
}

void add_aesfa(Registry<Architecture>& all) {
  all.add<aesfa::EncoderOptions>(
      "aesfa_encoder",
      "Turns pictures into AesFA's content codes or, by its method `style`, style codes.");
  all.add<aesfa::DecoderOptions>("aesfa_decoder",
                                 "Paints an AesFA content code in the style of a style code.");
}

}  // namespace lockstep
