#include "models/torchscript/convolutions.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>
#include <torch/library.h>

#include <algorithm>

#include "core/error.h"
#include "kernels/convolution.h"
#include "kernels/kernel_choice.h"

namespace lockstep {
namespace {

// With fewer pixels in a micro-batch, transforming the weights costs more than it saves.
constexpr int64_t kLeastScriptWinogradPixels = 1024;
constexpr int64_t kLeastScriptWinogradChannels = 16;

bool all_ones(at::IntArrayRef sizes) {
  return std::ranges::all_of(sizes, [](int64_t size) { return size == 1; });
}

bool suits_winograd(const at::Tensor& x, const at::Tensor& weight) {
  return x.dim() == 4 && weight.dim() == 4 && backend_for(x) == Backend::kCpu &&
         weight.sizes().slice(1).equals({x.size(1), 3, 3}) &&
         std::min(weight.size(0), weight.size(1)) >= kLeastScriptWinogradChannels &&
         x.numel() / x.size(1) >= kLeastScriptWinogradPixels;
}

at::Tensor in_channels_last(const at::Tensor& x, const at::Tensor& weight) {
  return x.dim() == 4 && weight.dim() == 4 ? x.contiguous(at::MemoryFormat::ChannelsLast) : x;
}

at::Tensor script_conv2d(const at::Tensor& x, const at::Tensor& weight,
                         const std::optional<at::Tensor>& bias, at::IntArrayRef stride,
                         at::IntArrayRef padding, at::IntArrayRef dilation, int64_t groups,
                         bool winograd) {
  if (!winograd || groups != 1 || !all_ones(stride) || !all_ones(padding) || !all_ones(dilation) ||
      !suits_winograd(x, weight)) {
    return at::conv2d(in_channels_last(x, weight), weight, bias, stride, padding, dilation, groups);
  }
  at::Tensor y = convolve({{x}}, weight, bias.value_or(at::Tensor()), {.border = Border::kZeros});
  if (!y.requires_grad()) return y;
  // Without this hook, a gradient penalty would silently give no gradient.
  y.register_hook([](const at::Tensor& /*gradient*/) {
    if (c10::GradMode::is_enabled())
      fail_input("convolutions = \"winograd\" has no second derivative; use \"channels_last\"");
  });
  return y;
}

// This replaces the convolution of a traced module, less the flags for its tracer's cuDNN settings.
at::Tensor script_convolution(const at::Tensor& x, const at::Tensor& weight,
                              const std::optional<at::Tensor>& bias, at::IntArrayRef stride,
                              at::IntArrayRef padding, at::IntArrayRef dilation, bool transposed,
                              at::IntArrayRef output_padding, int64_t groups, bool winograd) {
  if (!transposed && weight.dim() == 4)
    return script_conv2d(x, weight, bias, stride, padding, dilation, groups, winograd);
  return at::convolution(in_channels_last(x, weight), weight, bias, stride, padding, dilation,
                         transposed, output_padding, groups);
}

}  // namespace

void register_script_convolutions() {
  // PyTorch's table of operators belongs to the process, so they are added to it once.
  [[maybe_unused]] static const torch::Library kOperators = [] {
    torch::Library library(torch::Library::FRAGMENT, "lockstep", std::nullopt, __FILE__, __LINE__);
    library.def("conv2d", script_conv2d);
    library.def("_convolution", script_convolution);
    return library;
  }();
}

}  // namespace lockstep
