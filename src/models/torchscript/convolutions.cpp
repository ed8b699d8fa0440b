#include "models/torchscript/convolutions.h"

#include <ATen/ATen.h>
#include <torch/library.h>

namespace lockstep {
namespace {

at::Tensor in_channels_last(const at::Tensor& x, const at::Tensor& weight) {
  return x.dim() == 4 && weight.dim() == 4 ? x.contiguous(at::MemoryFormat::ChannelsLast) : x;
}

at::Tensor script_conv2d(const at::Tensor& x, const at::Tensor& weight,
                         const std::optional<at::Tensor>& bias, at::IntArrayRef stride,
                         at::IntArrayRef padding, at::IntArrayRef dilation, int64_t groups) {
  return at::conv2d(in_channels_last(x, weight), weight, bias, stride, padding, dilation, groups);
}

// This replaces the convolution of a traced module, less the flags for its tracer's cuDNN settings.
at::Tensor script_convolution(const at::Tensor& x, const at::Tensor& weight,
                              const std::optional<at::Tensor>& bias, at::IntArrayRef stride,
                              at::IntArrayRef padding, at::IntArrayRef dilation, bool transposed,
                              at::IntArrayRef output_padding, int64_t groups) {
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
