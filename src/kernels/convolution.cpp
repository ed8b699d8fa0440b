#include "kernels/convolution.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>

#include "core/tensor/parallel.h"
#include "kernels/image_window.h"
#include "kernels/kernel_choice.h"

namespace lockstep {
namespace {

// Fewer outputs than this do not repay transforming the weights.
constexpr int64_t kLeastWinogradPixels = 128;

/// The fused `convolve_groups`, on tensors laid out as `kernels::GroupConvolution` says.
struct GroupFunction : torch::autograd::Function<GroupFunction> {
  /// Describes the work on one sample.
  static kernels::GroupConvolution job(const ImageWindow& input, const at::Tensor& output,
                                       const at::Tensor& weights, const at::Tensor& bias,
                                       int64_t stride, double slope, int64_t sample) {
    return {.input = input(sample),
            .output = address_of(output, sample),
            .output_width = (input.maps().size(3) - 1) / stride + 1,
            .stride = stride,
            .group = weights.size(2),
            .weights = address_of(weights, sample),
            .finish = {address_of(bias, sample), slope}};
  }

  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& x,
                            const at::Tensor& weights, const at::Tensor& bias, int64_t stride,
                            double slope) {
    const int64_t rows = (x.size(2) - 1) / stride + 1;
    at::Tensor output = at::empty({x.size(0), x.size(1), rows, (x.size(3) - 1) / stride + 1},
                                  x.options(), at::MemoryFormat::ChannelsLast);
    const ImageWindow input(x, Border::kReflect);
    const kernels::ImageKernels& loops = cpu_kernels(x).image;
    parallel_ranges(x.size(0) * rows, 8, [&](int64_t begin, int64_t end) {
      for (int64_t sample = begin / rows; sample * rows < end; ++sample) {
        loops.convolve_groups(job(input, output, weights, bias, stride, slope, sample),
                              std::max<int64_t>(begin - sample * rows, 0),
                              std::min(end - sample * rows, rows));
      }
    });
    context->save_for_backward({x, weights, slope == 1 ? at::Tensor() : output});
    context->saved_data = {{"stride", stride}, {"slope", slope}};
    return output;
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& given) {
    const auto saved = context->get_saved_variables();
    const at::Tensor& x = saved[0];
    const int64_t stride = context->saved_data["stride"].toInt();
    const double slope = context->saved_data["slope"].toDouble();
    const at::Tensor gradient = channels_last(given[0]);
    const ImageWindow input(x, Border::kReflect);
    const ImageWindow input_gradient(at::zeros_like(x, {}, at::MemoryFormat::ChannelsLast),
                                     Border::kReflect);
    const at::Tensor weights = at::zeros(saved[1].sizes(), x.options());
    const at::Tensor bias = at::zeros({x.size(0), x.size(1)}, x.options());
    const kernels::ImageKernels& loops = cpu_kernels(x).image;
    parallel_ranges(x.size(0), 1, [&](int64_t begin, int64_t end) {
      for (int64_t sample = begin; sample < end; ++sample) {
        loops.convolve_groups_backward(
            job(input, saved[2], saved[1], {}, stride, slope, sample),
            job(input_gradient, gradient, weights, bias, stride, slope, sample), gradient.size(2));
      }
    });
    return {input_gradient.maps(), weights, bias, {}, {}};
  }
};

at::Tensor fused_group_convolution(const at::Tensor& x, const at::Tensor& kernels,
                                   const at::Tensor& bias, int64_t stride, double slope) {
  const at::Tensor maps = channels_last(with_whole_vectors(x, 1));
  const int64_t samples = maps.size(0);
  const int64_t channels = maps.size(1);
  const int64_t group = kernels.size(2);
  std::vector<int64_t> order;
  for (int64_t j = 0; j < group; ++j) {
    for (int64_t c = 0; c < channels; ++c) order.push_back((c ^ j) * group + c % group);
  }
  const at::Tensor weights = with_whole_vectors(kernels, 1)
                                 .reshape({-1, channels * group, 9})
                                 .index_select(1, at::tensor(order))
                                 .mT()
                                 .contiguous()
                                 .view({-1, 9, group, channels});
  const at::Tensor offsets = bias.defined() ? with_whole_vectors(bias, 1).contiguous()
                                            : at::zeros({1, channels}, x.options());
  const at::Tensor output = GroupFunction::apply(maps, weights.expand({samples, -1, -1, -1}),
                                                 offsets.expand({samples, -1}), stride, slope);
  return channels == x.size(1) ? output : output.narrow(1, 0, x.size(1));
}

bool can_fuse(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias) {
  return backend_for(x) == Backend::kCpu && weight.size(-1) == 3 &&
         weight.options().type_equal(x.options()) &&
         (!bias.defined() || bias.options().type_equal(x.options()));
}

std::vector<int64_t> seen_shape(const ConvolutionInput& input) {
  const int64_t scale = input.upsampled ? 2 : 1;
  return {input.maps.size(0), input.maps.size(2) * scale, input.maps.size(3) * scale};
}

}  // namespace

at::Tensor convolve(const std::vector<ConvolutionInput>& inputs, const at::Tensor& weight,
                    const at::Tensor& bias, const ConvolutionStyle& style) {
  const std::vector<int64_t> shape = seen_shape(inputs.at(0));
  int64_t channels = 0;
  bool fused = style.stride == 1 && shape[0] * shape[1] * shape[2] >= kLeastWinogradPixels &&
               (style.border != Border::kNone || std::min(shape[1], shape[2]) >= 3);
  for (const ConvolutionInput& input : inputs) {
    TORCH_CHECK(input.maps.dim() == 4 && seen_shape(input) == shape, "cannot convolve maps of ",
                inputs[0].maps.sizes(), " and ", input.maps.sizes(), " as one");
    channels += input.maps.size(1);
    fused = fused && can_fuse(input.maps, weight, bias);
  }
  const int64_t size = weight.size(-1);
  TORCH_CHECK(size % 2 == 1 && weight.sizes().slice(1).equals({channels, size, size}) &&
                  (!bias.defined() || bias.sizes().equals({weight.size(0)})),
              "cannot convolve ", channels, " channels with a weight of ", weight.sizes());
  if (fused) return winograd_convolve(inputs, weight, bias, style);

  std::vector<at::Tensor> maps;
  for (const auto& [input, upsampled] : inputs) {
    maps.push_back(upsampled ? at::upsample_nearest2d(input, {shape[1], shape[2]}) : input);
  }
  at::Tensor x = maps.size() == 1 ? maps[0] : at::cat(maps, 1);
  maps.clear();
  const int64_t half = size / 2;
  if (style.border == Border::kReflect) x = reflect_pad(x, {half, half, half, half});
  const int64_t zeros = style.border == Border::kZeros ? half : 0;
  return activate(at::conv2d(x, weight, bias, style.stride, zeros), style.slope);
}

at::Tensor convolve_groups(const at::Tensor& x, const at::Tensor& kernels, const at::Tensor& bias,
                           int64_t stride, double slope) {
  const int64_t sets = kernels.size(0);
  const int64_t group = kernels.size(2);
  const int64_t size = kernels.size(3);
  TORCH_CHECK(x.dim() == 4 && (sets == 1 || sets == x.size(0)) && x.size(1) % group == 0 &&
                  size % 2 == 1 && kernels.sizes().equals({sets, x.size(1), group, size, size}) &&
                  (!bias.defined() || bias.sizes().equals({sets, x.size(1)})),
              "cannot convolve maps of ", x.sizes(), " with kernels of ", kernels.sizes());
  if (can_fuse(x, kernels, bias) && 4 % group == 0) {
    return fused_group_convolution(x, kernels, bias, stride, slope);
  }
  // Samples with kernels of their own become further groups of one sample.
  const int64_t channels = sets * x.size(1);
  const int64_t half = size / 2;
  const at::Tensor padded =
      reflect_pad(x.reshape({-1, channels, x.size(2), x.size(3)}), {half, half, half, half});
  const at::Tensor output =
      activate(at::conv2d(padded, kernels.flatten(0, 1), bias.defined() ? bias.flatten() : bias,
                          stride, at::IntArrayRef{0}, 1, channels / group),
               slope);
  return output.reshape({x.size(0), x.size(1), output.size(2), output.size(3)});
}

at::Tensor reflect_pad(const at::Tensor& x, at::IntArrayRef padding) {
  if (std::ranges::max(padding) == 0) return x;
  // On a GPU, ATen's operator has no deterministic backward pass.
  const bool allowed = x.is_cpu() || !at::globalContext().deterministicAlgorithms();
  if (allowed && std::max(padding[0], padding[1]) < x.size(-1) &&
      std::max(padding[2], padding[3]) < x.size(-2)) {
    return at::reflection_pad2d(x, padding);
  }
  const auto along = [](const at::Tensor& maps, int64_t dim, int64_t before, int64_t after) {
    // The index is made on the device, since a copy from the host would wait for it.
    const int64_t period = std::max<int64_t>(2 * (maps.size(dim) - 1), 1);
    const at::Tensor phase =
        at::arange(-before, maps.size(dim) + after, maps.options().dtype(at::kLong))
            .remainder(period);
    return maps.index_select(dim, phase.minimum(period - phase));
  };
  return along(along(x, -1, padding[0], padding[1]), -2, padding[2], padding[3]);
}

at::Tensor activate(at::Tensor x, double slope) {
  if (slope == 1) return x;
  return slope == 0 ? x.relu_() : at::leaky_relu_(x, slope);
}

at::Tensor add_upsampled(const at::Tensor& high, const at::Tensor& low, double slope) {
  const at::Tensor squares =
      high.permute({0, 2, 3, 1})
          .reshape({low.size(0), low.size(2), 2, low.size(3), 2, low.size(1)});
  const at::Tensor sum = squares + low.permute({0, 2, 3, 1}).unsqueeze(2).unsqueeze(4);
  return activate(sum, slope).flatten(3, 4).flatten(1, 2).permute({0, 3, 1, 2});
}

}  // namespace lockstep
