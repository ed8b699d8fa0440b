#pragma once

// The inner loops of the layers on pictures. Their maps are channels-last, [B, H, W, C], so that a
// vector holds neighbouring channels of one pixel.

#include <cstdint>

namespace lockstep::kernels {

/// The convolutions' loops need numbers of channels that are multiples of this.
inline constexpr int64_t kChannelUnit = 8;
inline constexpr int64_t kWinogradSide = 4;     ///< The side of a tile of outputs.
inline constexpr int64_t kWinogradPoints = 36;  ///< Products for a tile and a pair of channels.
inline constexpr int64_t kSortChannels = 16;    ///< The channels that one call sorts.

/// Maps, seen through padding and upsampling: position (y, x) of the window shows the pixel
/// (rows[y], columns[x]), or nothing if either is negative.
struct Window {
  void* data = nullptr;
  int64_t height = 0;
  int64_t width = 0;
  int64_t channels = 0;
  const int64_t* rows = nullptr;
  const int64_t* columns = nullptr;
};

/// `count` tiles from `first`, in the order of samples, rows and columns.
struct Tiles {
  int64_t down = 0;
  int64_t across = 0;
  int64_t first = 0;
  int64_t count = 0;
};

/// Matrices with a row a tile and a column a channel, one for each of Winograd's points.
struct Planes {
  void* data = nullptr;
  int64_t row_stride = 0;
  int64_t plane_stride = 0;
};

/// The steps that follow a convolution's sum: the bias, unless null, and a leaky ReLU.
struct Finish {
  void* bias = nullptr;
  double slope = 1;
};

/// One sample's 3x3 convolution, in groups of 1, 2 or 4 channels.
struct GroupConvolution {
  Window input;
  void* output = nullptr;
  int64_t output_width = 0;
  int64_t stride = 1;
  int64_t group = 1;
  /// [9, group, C]: element (tap, j, c) takes input channel c to output channel c xor j.
  void* weights = nullptr;
  Finish finish;
};

/// Up to `kSortChannels` neighbouring channels of one sample.
struct ChannelSort {
  const void* from = nullptr;
  void* to = nullptr;
  int64_t pixels = 0;
  int64_t channels = 0;
  int64_t stride = 0;
  /// `pixels * kSortChannels` integers as wide as an element, in a layout of the kernel's own.
  /// Null if no gradient will be needed.
  void* order = nullptr;
  void* scratch = nullptr;  ///< 2 * kSortChannels * sort_length(pixels) elements, aligned to 64.
};

constexpr int64_t sort_length(int64_t pixels) {
  int64_t length = 8;
  while (length < pixels) length *= 2;
  return length;
}

/// The loops for one element type. Each `_backward` is its namesake's adjoint.
struct ImageKernels {
  /// Transforms 9 planes of one row of `count` elements to `kWinogradPoints` planes.
  void (*winograd_weights)(const Planes& taps, const Planes& points, int64_t count);
  void (*winograd_weights_backward)(const Planes& taps, const Planes& points, int64_t count);
  void (*winograd_input)(const Window& input, const Tiles& tiles, const Planes& points);
  /// This adjoint adds to `gradient`.
  void (*winograd_input_backward)(const Window& gradient, const Tiles& tiles, const Planes& points);
  void (*winograd_output)(const Window& output, const Finish& finish, const Tiles& tiles,
                          const Planes& points);
  /// Adds to `finish.bias`. `output` lies as `gradient` does; it is not read if the slope is 1.
  void (*winograd_output_backward)(const Window& gradient, const void* output, const Finish& finish,
                                   const Tiles& tiles, const Planes& points);

  /// Writes the output's rows [begin, end).
  void (*convolve_groups)(const GroupConvolution& job, int64_t begin, int64_t end);
  /// Reads `gradients.output`, and adds to its input, weights and bias.
  void (*convolve_groups_backward)(const GroupConvolution& job, const GroupConvolution& gradients,
                                   int64_t rows);

  /// Sorts in rising order, with NaN last.
  void (*sort_channels)(const ChannelSort& job);
  /// Puts each element back where `order` says that it came from.
  void (*sort_channels_backward)(const ChannelSort& job);
};

}  // namespace lockstep::kernels
