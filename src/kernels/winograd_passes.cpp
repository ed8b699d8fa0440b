// A block of tiles at a time is transformed, multiplied by the transformed weights (one matrix
// product for each of the 36 points) and transformed back, all within the cache. Where the weights
// are larger than the maps, all tiles are transformed at once, and the weights a panel at a time.
// The backward pass is the adjoint of each step, so padding and upsampling need no code of their
// own.
#include "kernels/winograd_passes.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <ATen/ceil_div.h>

#include <algorithm>

#include "core/tensor/parallel.h"

namespace lockstep {
namespace {

using kernels::kWinogradPoints;

constexpr int64_t kTilesAtOnce = 48;
constexpr int64_t kTilesAtOnceForWeights = 96;  // A block then passes over their whole gradient.
constexpr int64_t kPanelChannels = 64;

kernels::Tiles tiles_of(const at::Tensor& output) {
  const int64_t down = at::ceil_div(output.size(2), kernels::kWinogradSide);
  const int64_t across = at::ceil_div(output.size(3), kernels::kWinogradSide);
  return {down, across, 0, output.size(0) * down * across};
}

bool weights_outweigh(const kernels::Tiles& tiles, const at::Tensor& weight) {
  return tiles.count * (weight.size(0) + weight.size(1)) < 2 * weight.size(0) * weight.size(1);
}

/// Calls `work` on the fewest blocks, of about equal size and at most `limit`, that cover `tiles`.
template <class Work>
void for_each_block(kernels::Tiles tiles, int64_t limit, const Work& work) {
  const int64_t end = tiles.first + tiles.count;
  const int64_t even = at::ceil_div(tiles.count, at::ceil_div(tiles.count, limit));
  const int64_t size = at::round_up(even, kernels::kTileRows);
  for (; tiles.first < end; tiles.first += size) {
    tiles.count = std::min(size, end - tiles.first);
    work(tiles);
  }
}

/// Calls `work(first, count)` for each panel of `channels`, in parallel.
template <class Work>
void for_each_panel(int64_t channels, const Work& work) {
  parallel_ranges(at::ceil_div(channels, kPanelChannels), 1, [&](int64_t begin, int64_t end) {
    for (int64_t first = begin * kPanelChannels; begin < end; ++begin, first += kPanelChannels)
      work(first, std::min(kPanelChannels, channels - first));
  });
}

void backward_by_panels(const WinogradBackward& pass, const at::Tensor& weight, void* bias) {
  const kernels::ImageKernels& loops = cpu_kernels(weight).image;
  const kernels::Tiles tiles = tiles_of(pass.gradient.maps());
  const PlaneStack after(kWinogradPoints, tiles.count, weight.size(0), weight);
  const PlaneStack before(kWinogradPoints, tiles.count, weight.size(1), weight);
  loops.winograd_output_backward(pass.gradient(), address_of(pass.output), {bias, pass.slope},
                                 tiles, after.from_column());
  if (pass.input_gradients) {
    for_each_panel(weight.size(1), [&](int64_t first, int64_t count) {
      PointWeights(weight, true, first, count).multiply(after, before, tiles.count);
    });
    pass.input_gradients->each(loops.winograd_input_backward, tiles, before);
  }
  if (!pass.inputs) return;
  pass.inputs->each(loops.winograd_input, tiles, before);
  for_each_panel(weight.size(0), [&](int64_t first, int64_t count) {
    PointGradients products(weight, first, count);
    products.add(before, after, tiles.count);
    products.write(pass.weight_gradient);
  });
}

/// Adds what `tiles` contribute to the inputs' gradients and to `bias`, and writes `to_weight`.
void backward_by_blocks(const WinogradBackward& pass, const PointWeights* weights,
                        const kernels::Tiles& tiles, const at::Tensor& to_weight, void* bias) {
  const at::Tensor& weight = pass.weight;
  const kernels::ImageKernels& loops = cpu_kernels(weight).image;
  const int64_t limit = pass.inputs ? kTilesAtOnceForWeights : kTilesAtOnce;
  const int64_t rows = std::min(limit, tiles.count);
  const PlaneStack after(kWinogradPoints, rows, weight.size(0), weight);
  const PlaneStack before(kWinogradPoints, rows, weight.size(1), weight);
  std::optional<PointGradients> products;
  if (pass.inputs) products.emplace(weight, 0, weight.size(0));
  for_each_block(tiles, limit, [&](const kernels::Tiles& block) {
    loops.winograd_output_backward(pass.gradient(), address_of(pass.output), {bias, pass.slope},
                                   block, after.from_column());
    if (weights != nullptr) {
      weights->multiply(after, before, block.count);
      pass.input_gradients->each(loops.winograd_input_backward, block, before);
    }
    if (!products) return;
    pass.inputs->each(loops.winograd_input, block, before);
    products->add(before, after, block.count);
  });
  if (products) products->write(to_weight);
}

}  // namespace

void winograd_forward(const InputWindows& inputs, const at::Tensor& weight,
                      const kernels::Finish& finish, const at::Tensor& output) {
  const kernels::ImageKernels& loops = cpu_kernels(weight).image;
  const ImageWindow result(output, Border::kNone);
  const at::Tensor taps = weight.contiguous();
  const kernels::Tiles all = tiles_of(output);
  const auto run = [&](const kernels::Tiles& tiles, int64_t limit, const auto& multiply) {
    const int64_t rows = std::min(limit, tiles.count);
    const PlaneStack before(kWinogradPoints, rows, weight.size(1), weight);
    const PlaneStack after(kWinogradPoints, rows, weight.size(0), weight);
    for_each_block(tiles, limit, [&](const kernels::Tiles& block) {
      inputs.each(loops.winograd_input, block, before);
      multiply(before, after, block.count);
      loops.winograd_output(result(), finish, block, after.from_column());
    });
  };
  if (weights_outweigh(all, weight)) {
    return run(all, all.count, [&](const auto&... operands) {
      for_each_panel(weight.size(0), [&](int64_t first, int64_t count) {
        PointWeights(taps, false, first, count).multiply(operands...);
      });
    });
  }
  const PointWeights weights(taps, false, 0, weight.size(0));
  parallel_ranges(all.count, 2 * kernels::kTileRows, [&](int64_t begin, int64_t end) {
    run({all.down, all.across, begin, end - begin}, kTilesAtOnce,
        [&](const auto&... operands) { weights.multiply(operands...); });
  });
}

at::Tensor WinogradBackward::run() const {
  const kernels::Tiles all = tiles_of(gradient.maps());
  if (weights_outweigh(all, weight)) {
    at::Tensor bias = weight.new_zeros({weight.size(0)});
    backward_by_panels(*this, weight.contiguous(), bias.data_ptr());
    return bias;
  }
  std::optional<PointWeights> weights;
  if (input_gradients) weights.emplace(weight.contiguous(), true, 0, weight.size(1));
  // Each thread takes whole samples, since neighbouring tiles add to the same pixels.
  const int64_t samples = gradient.maps().size(0);
  const int64_t parts = std::min<int64_t>(samples, at::get_num_threads());
  const at::Tensor biases = weight.new_zeros({parts, weight.size(0)});
  std::vector<at::Tensor> to_weight(parts, weight_gradient);
  for (int64_t part = 1; inputs && part < parts; ++part)
    to_weight[part] = at::empty_like(weight_gradient);
  parallel_ranges(parts, 1, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) {
      kernels::Tiles tiles = all;
      const int64_t each = tiles.down * tiles.across;
      tiles.first = part * samples / parts * each;
      tiles.count = (part + 1) * samples / parts * each - tiles.first;
      backward_by_blocks(*this, weights ? &*weights : nullptr, tiles, to_weight[part],
                         address_of(biases, part));
    }
  });
  for (int64_t part = 1; inputs && part < parts; ++part) weight_gradient.add_(to_weight[part]);
  return biases.sum(0);
}

}  // namespace lockstep
