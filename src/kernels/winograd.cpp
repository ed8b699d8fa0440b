// A block of tiles at a time is transformed, multiplied by the transformed weights (one matrix
// product for each of the 36 points) and transformed back, all within the cache. The backward pass
// is the adjoint of each of those steps, so that padding and upsampling need no code of their own.

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <ATen/ceil_div.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>

#include "core/tensor/parallel.h"
#include "kernels/image_window.h"
#include "kernels/kernel_choice.h"

namespace lockstep {
namespace {

using kernels::kWinogradPoints;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

constexpr int64_t kTilesAtOnce = 48;
constexpr int64_t kTilesAtOnceForWeights = 96;  // A block then passes over their whole gradient.

/// A matrix for each point or tap. They lie a cache line more than their size apart: at a power of
/// two, one element of all of them would compete for one set of the cache.
class PlaneStack {
 public:
  PlaneStack(int64_t planes, int64_t rows, int64_t columns, const at::Tensor& like)
      : rows_(rows),
        columns_(columns),
        memory_(at::empty({planes, rows * columns + kernels::kMaxLanes}, like.options())) {}

  kernels::Planes from_column(int64_t column = 0) const {
    return {static_cast<char*>(address_of(memory_)) + column * memory_.element_size(), columns_,
            memory_.stride(0)};
  }
  kernels::Matrix matrix(int64_t plane, int64_t rows) const {
    return {address_of(memory_, plane), rows, columns_, columns_};
  }
  int64_t plane_size() const { return rows_ * columns_; }
  at::Tensor tensor() const {
    return memory_.narrow(1, 0, plane_size()).unflatten(1, {rows_, columns_});
  }

 private:
  int64_t rows_;
  int64_t columns_;
  at::Tensor memory_;
};

/// The transformed weights, packed for products with the inputs or, `backward`, with the gradient.
class PointWeights {
 public:
  PointWeights(const at::Tensor& weight, bool backward)
      : loops_(cpu_kernels(weight)),
        depth_(weight.size(backward ? 0 : 1)),
        columns_(weight.size(backward ? 1 : 0)),
        points_(stack(kWinogradPoints, weight)) {
    const at::Tensor taps = weight.flatten(2).permute({2, 0, 1}).contiguous();
    const PlaneStack packed_taps = stack(9, weight);
    packed_taps.tensor().zero_();
    for (int64_t tap = 0; tap < 9; ++tap) {
      loops_.pack(as_matrix(taps[tap]), !backward, 0, packed(packed_taps, tap));
    }
    // The transform treats all elements alike, so it may come after the packing.
    loops_.image.winograd_weights(packed_taps.from_column(), points_.from_column(),
                                  points_.plane_size());
  }

  void multiply(const PlaneStack& left, const PlaneStack& result, int64_t rows) const {
    for (int64_t point = 0; point < kWinogradPoints; ++point) {
      const kernels::Segment segment{left.matrix(point, rows)};
      loops_.multiply({&segment, 1, rows}, packed(points_, point), {}, result.matrix(point, rows),
                      0, rows);
    }
  }

 private:
  PlaneStack stack(int64_t planes, const at::Tensor& like) const {
    return {planes, depth_, at::round_up(columns_, kernels::kMaxLanes), like};
  }
  kernels::Packed packed(const PlaneStack& planes, int64_t plane) const {
    return {planes.matrix(plane, depth_).data, depth_, columns_};
  }

  const kernels::Kernels& loops_;
  int64_t depth_;
  int64_t columns_;
  PlaneStack points_;
};

/// Shows a convolution's inputs, or their gradients, side by side.
class InputWindows {
 public:
  InputWindows(at::TensorList maps, const std::vector<int64_t>& upsampled, Border border) {
    for (size_t i = 0; i < maps.size(); ++i) windows_.emplace_back(maps[i], border, upsampled[i]);
  }

  template <class Transform>
  void each(Transform transform, const kernels::Tiles& tiles, const PlaneStack& points) const {
    int64_t column = 0;
    for (const ImageWindow& window : windows_) {
      transform(window(), tiles, points.from_column(column));
      column += window.maps().size(1);
    }
  }

 private:
  std::vector<ImageWindow> windows_;
};

kernels::Tiles tiles_of(const at::Tensor& output) {
  const int64_t down = at::ceil_div(output.size(2), kernels::kWinogradSide);
  const int64_t across = at::ceil_div(output.size(3), kernels::kWinogradSide);
  return {down, across, 0, output.size(0) * down * across};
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

/// Runs one backward pass. The optional fields are absent where no gradient needs them.
struct WinogradBackward {
  const kernels::Kernels& loops;
  at::Tensor weight;
  ImageWindow gradient;
  at::Tensor output;
  double slope;
  std::optional<InputWindows> inputs;
  std::optional<InputWindows> input_gradients;
  std::optional<PointWeights> weights;

  /// Adds what `tiles` contribute to the inputs' gradients, and to `bias`; writes `taps` if given.
  void run(const kernels::Tiles& tiles, const PlaneStack* taps, void* bias) const {
    const int64_t limit = taps != nullptr ? kTilesAtOnceForWeights : kTilesAtOnce;
    const int64_t rows = std::min(limit, tiles.count);
    const int64_t out = weight.size(0);
    const int64_t in = weight.size(1);
    const PlaneStack after(kWinogradPoints, rows, out, weight);
    const PlaneStack before(kWinogradPoints, rows, in, weight);
    const PlaneStack products(taps != nullptr ? kWinogradPoints : 0, out, in, weight);
    const at::Tensor scratch = at::empty({kernels::kCorrelationScratch}, weight.options());
    for_each_block(tiles, limit, [&](const kernels::Tiles& block) {
      loops.image.winograd_output_backward(gradient(), address_of(output), {bias, slope}, block,
                                           after.from_column());
      if (weights) {
        weights->multiply(after, before, block.count);
        input_gradients->each(loops.image.winograd_input_backward, block, before);
      }
      if (taps == nullptr) return;
      inputs->each(loops.image.winograd_input, block, before);
      for (int64_t point = 0; point < kWinogradPoints; ++point) {
        const kernels::Segment segment{before.matrix(point, block.count)};
        loops.correlate(after.matrix(point, block.count), {&segment, 1, block.count},
                        products.matrix(point, out), nullptr, block.first > tiles.first,
                        scratch.data_ptr());
      }
    });
    if (taps == nullptr) return;
    loops.image.winograd_weights_backward(taps->from_column(), products.from_column(), out * in);
  }

  /// Returns the gradients of the weight, if `inputs` are given, and of the bias. Each thread takes
  /// whole samples, since neighbouring tiles add to the same pixels.
  std::pair<at::Tensor, at::Tensor> run() const {
    const int64_t samples = gradient.maps().size(0);
    const int64_t parts = std::min<int64_t>(samples, at::get_num_threads());
    const at::Tensor biases = at::zeros({parts, weight.size(0)}, weight.options());
    std::vector<PlaneStack> taps;
    for (int64_t part = 0; inputs && part < parts; ++part) {
      taps.emplace_back(9, weight.size(0), weight.size(1), weight);
    }
    parallel_ranges(parts, 1, [&](int64_t begin, int64_t end) {
      for (int64_t part = begin; part < end; ++part) {
        kernels::Tiles tiles = tiles_of(gradient.maps());
        const int64_t each = tiles.down * tiles.across;
        tiles.first = part * samples / parts * each;
        tiles.count = (part + 1) * samples / parts * each - tiles.first;
        run(tiles, inputs ? &taps[part] : nullptr, address_of(biases, part));
      }
    });
    if (!inputs) return {at::Tensor(), biases.sum(0)};
    at::Tensor total = taps[0].tensor();
    for (int64_t part = 1; part < parts; ++part) total += taps[part].tensor();
    return {total.permute({1, 2, 0}).contiguous().view(weight.sizes()), biases.sum(0)};
  }
};

struct WinogradFunction : torch::autograd::Function<WinogradFunction> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& weight,
                            const at::Tensor& bias, at::TensorList maps,
                            const std::vector<int64_t>& upsampled, const ConvolutionStyle& style) {
    const kernels::ImageKernels& loops = cpu_kernels(weight).image;
    const auto side = [&](int64_t dim) {
      return (maps[0].size(dim) << upsampled[0]) - (style.border == Border::kNone ? 2 : 0);
    };
    at::Tensor output = at::empty({maps[0].size(0), weight.size(0), side(2), side(3)},
                                  weight.options(), at::MemoryFormat::ChannelsLast);
    const ImageWindow result(output, Border::kNone);
    const InputWindows inputs(maps, upsampled, style.border);
    const PointWeights weights(weight, false);
    const kernels::Tiles all = tiles_of(output);
    parallel_ranges(all.count, 2 * kernels::kTileRows, [&](int64_t begin, int64_t end) {
      const int64_t rows = std::min(kTilesAtOnce, end - begin);
      const PlaneStack before(kWinogradPoints, rows, weight.size(1), weight);
      const PlaneStack after(kWinogradPoints, rows, weight.size(0), weight);
      for_each_block({all.down, all.across, begin, end - begin}, kTilesAtOnce, [&](auto& block) {
        inputs.each(loops.winograd_input, block, before);
        weights.multiply(before, after, block.count);
        loops.winograd_output(result(), {address_of(bias), style.slope}, block,
                              after.from_column());
      });
    });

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
    WinogradBackward pass{.loops = cpu_kernels(weight),
                          .weight = weight,
                          .gradient = {channels_last(gradients[0]), Border::kNone},
                          .output = saved[1],
                          .slope = context->saved_data["slope"].toDouble()};
    if (context->needs_input_grad(0)) {
      pass.inputs.emplace(at::TensorList(saved).slice(2), upsampled, border);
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
      pass.weights.emplace(weight, true);
    }
    std::tie(results[0], results[1]) = pass.run();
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
