// Winograd's convolution as one node of autograd, for any numbers of channels.
#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>

#include "kernels/winograd_passes.h"

namespace lockstep {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct WinogradFunction : torch::autograd::Function<WinogradFunction> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& weight,
                            const at::Tensor& bias, at::TensorList maps,
                            const std::vector<int64_t>& upsampled, const ConvolutionStyle& style) {
    const auto side = [&](int64_t dim) {
      return (maps[0].size(dim) << upsampled[0]) - (style.border == Border::kNone ? 2 : 0);
    };
    at::Tensor output = at::empty({maps[0].size(0), weight.size(0), side(2), side(3)},
                                  weight.options(), at::MemoryFormat::ChannelsLast);
    winograd_forward({maps, upsampled, style.border}, weight, {address_of(bias), style.slope},
                     output);

    // A frozen layer needs only the shapes of its inputs.
    variable_list saved{weight, style.slope == 1 ? at::Tensor() : output};
    std::vector<std::vector<int64_t>> shapes;
    for (const at::Tensor& input : maps) {
      if (weight.requires_grad()) saved.push_back(input);
      shapes.push_back(input.sizes().vec());
    }
    context->save_for_backward(saved);
    context->saved_data = {{"shapes", shapes},
                           {"upsampled", upsampled},
                           {"border", static_cast<int64_t>(style.border)},
                           {"slope", style.slope}};
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const at::Tensor& weight = saved[0];
    const auto upsampled = context->saved_data["upsampled"].toIntVector();
    const auto border = static_cast<Border>(context->saved_data["border"].toInt());
    WinogradBackward pass{.weight = weight,
                          .gradient = {channels_last(gradients[0]), Border::kNone},
                          .output = saved[1],
                          .slope = context->saved_data["slope"].toDouble()};
    if (context->needs_input_grad(0)) {
      pass.inputs.emplace(at::TensorList(saved).slice(2), upsampled, border);
      pass.weight_gradient = at::empty(weight.sizes(), weight.options());
    }
    bool wanted = false;
    for (size_t i = 0; i < upsampled.size(); ++i) wanted |= context->needs_input_grad(2 + i);
    variable_list results(2);
    if (wanted) {
      for (const c10::IValue& shape : context->saved_data["shapes"].toListRef()) {
        results.push_back(
            at::empty(shape.toIntVector(), weight.options(), at::MemoryFormat::ChannelsLast)
                .zero_());
      }
      pass.input_gradients.emplace(at::TensorList(results).slice(2), upsampled, border);
    }
    results[1] = pass.run();
    results[0] = pass.weight_gradient;
    results.resize(2 + upsampled.size() + 2);
    return results;
  }
};

}  // namespace

at::Tensor winograd_convolve(const std::vector<ConvolutionInput>& inputs, const at::Tensor& weight,
                             const at::Tensor& bias, const ConvolutionStyle& style) {
  std::vector<at::Tensor> maps;
  std::vector<int64_t> upsampled;
  std::vector<int64_t> widths;
  bool padded = false;
  for (const ConvolutionInput& input : inputs) {
    maps.push_back(channels_last(with_whole_vectors(input.maps, 1)));
    upsampled.push_back(input.upsampled ? 1 : 0);
    widths.push_back(input.maps.size(1));
    padded |= maps.back().size(1) != widths.back();
  }
  at::Tensor whole = weight;
  if (padded) {
    std::vector<at::Tensor> parts = weight.split_with_sizes(widths, 1);
    for (at::Tensor& part : parts) part = with_whole_vectors(part, 1);
    whole = at::cat(parts, 1);
  }
  whole = with_whole_vectors(whole, 0);
  const at::Tensor offsets = bias.defined() ? with_whole_vectors(bias, 0).contiguous()
                                            : at::zeros({whole.size(0)}, whole.options());
  const at::Tensor output =
      WinogradFunction::apply(whole, offsets, at::TensorList(maps), upsampled, style);
  return output.size(1) == weight.size(0) ? output : output.narrow(1, 0, weight.size(0));
}

}  // namespace lockstep
