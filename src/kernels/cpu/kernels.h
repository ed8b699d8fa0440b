#pragma once

// The inner loops of the CPU layers, over raw memory and on one thread. They are compiled once for
// each instruction set; kernels/kernel_choice.h picks one. No result depends on an address's
// alignment or on how rows are divided between calls.

#include <cstdint>

#include "kernels/cpu/image_kernels.h"

namespace lockstep::kernels {

/// Row-major elements of the kernels' type. An optional one is absent when `data` is null.
struct Matrix {
  void* data = nullptr;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t stride = 0;  ///< Elements from one row to the next.
};

/// A matrix whose row r is row r + shift of `matrix`, or zeros if that lies in another sequence.
struct Segment {
  Matrix matrix;
  int64_t shift = 0;
};

/// Segments side by side, over sequences of `length` rows: a convolution's unfolded input.
struct Segments {
  const Segment* first = nullptr;
  int64_t count = 0;
  int64_t length = 1;
};

/// Turns a product p into relu(scale * (p + bias + addend)) where mask > 0, elsewhere 0.
struct Epilogue {
  const void* bias = nullptr;  ///< One bias for each column.
  Matrix addend;               ///< May be the output itself.
  double scale = 1;
  bool relu = false;
  Matrix mask;
};

/// The right-hand side of a product, in the order in which `multiply` reads it. It holds
/// `depth` times `columns` elements, the latter rounded up to `kMaxLanes`.
struct Packed {
  void* data = nullptr;
  int64_t depth = 0;
  int64_t columns = 0;
};

/// The right-hand side of a product as it lies in memory: matrices one below the other.
struct Unpacked {
  struct Part {
    Matrix matrix;
    bool transposed = false;
  };
  const Part* first = nullptr;
  int64_t count = 0;
  int64_t depth = 0;
  int64_t columns = 0;
  void* scratch = nullptr;  ///< `kBlockDepth * kBlockColumns` elements.
};

/// Cuts each sequence of `length` rows into groups of `size` rows that lie `dilation` apart, so
/// that every row is in one group. Slot i of a group is `origin` + i such steps from its first row.
struct Groups {
  Matrix matrix;
  int64_t length = 1;
  int64_t size = 1;
  int64_t dilation = 1;
  int64_t origin = 0;
  int64_t first = 0;  ///< The group to start from.

  [[gnu::always_inline]] int64_t per_sequence() const {
    return (length + size * dilation - 1) / (size * dilation) * dilation;
  }
};

/// Slot i of the result is the sum over j of factors[i][j] times slot j.
struct Mixing {
  static constexpr int kMaxSlots = 6;
  int outputs = 0;
  int inputs = 0;
  double factors[kMaxSlots][kMaxSlots] = {};
};

/// One weight-normalised matrix: weight[r][c] = gain[r] * direction[r][order[c]] / |direction[r]|.
struct WeightNorm {
  Matrix direction;
  const void* gain = nullptr;
  const int32_t* order = nullptr;  ///< Null for the identity.
};

/// One sequence through a transposed convolution with a [3, 2 * factor] kernel and a leaky ReLU.
struct Upsampling {
  Matrix input;   ///< [frames, bands]
  Matrix output;  ///< [frames * factor, some of the bands, from `first_band` on]
  int64_t first_band = 0;
  int64_t factor = 1;
  const void* weight = nullptr;
  const void* bias = nullptr;
  double slope = 0;
  void* scratch = nullptr;  ///< `upsampling_scratch` elements.
};

/// One head of one sample. Its matrices are [tokens, the head's width].
struct Attention {
  Matrix query;
  Matrix key;
  Matrix value;
  void* weights = nullptr;     ///< [keys, queries], in `attention_weights` elements.
  void* scratch = nullptr;     ///< `attention_scratch` elements.
  double scale = 0;            ///< Multiplies the scores; 0 stands for 1 / sqrt(width).
  void* log_totals = nullptr;  ///< Unless null, it gets the log-sum-exp of each query's scores.
};

/// An adaptive layer norm of one sample's tokens: normalised(input) * (1 + scale) + shift.
struct Modulation {
  Matrix input;
  const void* shift = nullptr;  ///< `shift` and `scale` have a value for each column.
  const void* scale = nullptr;
  double epsilon = 0;
};

/// A batch norm of one channel. Its matrices are [samples, pixels], of at least `kMaxLanes` pixels.
struct ChannelNorm {
  Matrix input;
  Matrix result;  ///< The output, or the input's gradient, which may be absent.
  double gain = 1;
  double shift = 0;
  double epsilon = 0;
  double mean = 0;
  double variance = 0;
  double inverse_deviation = 0;
};

/// One contiguous map through max pooling with a square window at stride 2.
struct Pooling {
  Matrix input;
  Matrix output;
  int64_t* places = nullptr;  ///< Where in the input each output was found.
  int64_t size = 2;
  int64_t padding = 0;
  /// A `pooling_row` for each row of the input, all minus infinity before the first call.
  void* scratch = nullptr;
  /// For a channels-last sample, whose matrices count pixels and which needs no scratch.
  int64_t channels = 1;
};

inline constexpr int64_t kMaxLanes = 16;
inline constexpr int64_t kTileRows = 6;  ///< Row ranges are best cut at multiples of this.
/// The largest block of a product's right-hand side that any instruction set keeps in the L2 cache.
inline constexpr int64_t kBlockDepth = 384;
inline constexpr int64_t kBlockColumns = 384;
/// `correlate` packs this many of the gradient's columns at a time.
inline constexpr int64_t kBandColumns = 8 * kTileRows;
/// Elements of scratch memory for `correlate`.
inline constexpr int64_t kCorrelationScratch = (kBlockDepth + 1) * (kBlockColumns + kBandColumns);

constexpr int64_t upsampling_scratch(int64_t bands, int64_t factor) {
  return (6 * factor + 9) * (bands + 2 * kMaxLanes);
}

constexpr int64_t pooling_row(int64_t columns, int64_t size) {
  return columns + 2 * (size + kMaxLanes);
}

constexpr int64_t attention_weights(int64_t tokens) {
  return tokens * ((tokens + kMaxLanes - 1) / kMaxLanes * kMaxLanes);
}

constexpr int64_t attention_scratch(int64_t tokens, int64_t width) {
  return attention_weights(tokens) + kCorrelationScratch +
         (tokens + kMaxLanes) * (width + kMaxLanes);
}

/// The loops of a transformer block. Each overwrites its results.
struct TransformerKernels {
  /// If `output` is absent, it only computes `job.weights`.
  void (*attend)(const Attention& job, const Matrix& output);
  /// `job.weights` are as `attend` left them.
  void (*attend_backward)(const Attention& job, const Matrix& to_output, const Matrix& to_query,
                          const Matrix& to_key, const Matrix& to_value);

  void (*modulate)(const Modulation& job, const Matrix& output);
  /// Replaces the output's `gradient` by the input's plus `addend`.
  void (*modulate_backward)(const Modulation& job, const Matrix& gradient, const Matrix& addend,
                            void* to_shift, void* to_scale);

  /// output = input + gate * branch, with one gate a column.
  void (*add_gated)(const Matrix& input, const void* gate, const Matrix& branch,
                    const Matrix& output);
  void (*add_gated_backward)(const Matrix& to_output, const void* gate, const Matrix& branch,
                             const Matrix& to_branch, void* to_gate);

  /// Applies the tanh GELU in place, and writes its `derivatives` unless those are absent.
  void (*gelu)(const Matrix& values, const Matrix& derivatives);
  void (*gelu_backward)(const Matrix& gradient, const Matrix& derivatives);
};

/// The loops for one element type.
struct Kernels {
  /// Copies `weights`, or its transpose, to the rows of `packed` from `first_row` on.
  void (*pack)(const Matrix& weights, bool transpose, int64_t first_row, const Packed& packed);
  void (*transpose)(const Matrix& from, const Matrix& to);
  /// Rows [begin, end) of output = epilogue(input * weights).
  void (*multiply)(const Segments& input, const Packed& weights, const Epilogue& epilogue,
                   const Matrix& output, int64_t begin, int64_t end);
  /// Gives the bits of `multiply`, but packs a block at a time. That saves two trips to memory
  /// where they are too large for the cache.
  void (*multiply_unpacked)(const Segments& input, const Unpacked& weights,
                            const Epilogue& epilogue, const Matrix& output, int64_t begin,
                            int64_t end);
  /// output = transpose(gradient) * input, or with `add` +=. `sums`, unless null, likewise gets the
  /// gradient's column sums.
  void (*correlate)(const Matrix& gradient, const Segments& input, const Matrix& output, void* sums,
                    bool add, void* scratch);
  /// Mixes groups [begin, end). Slots outside their sequence read as zero, and are not written.
  void (*mix)(const Mixing& mixing, const Groups& from, const Groups& to, const Epilogue& epilogue,
              int64_t begin, int64_t end);

  /// Turns the two halves of each row of `gates` into their tanh and sigmoid, and multiplies them.
  void (*gate)(const Matrix& gates, const Matrix& output);
  /// Given `gates` as `gate` left it and the output's gradient, writes the gradient of the
  /// original `gates`, and replaces the output's gradient by the output.
  void (*gate_backward)(const Matrix& gates, const Matrix& output, const Matrix& gates_gradient);

  void (*weight_norm)(const WeightNorm& norm, const Matrix& weight);
  /// Turns the weight's gradient into the direction's, in place. `scratch` holds one row.
  void (*weight_norm_backward)(const WeightNorm& norm, const Matrix& gradient, void* gain_gradient,
                               void* scratch);

  void (*upsample)(const Upsampling& job);
  /// Adds to `input_gradient`, and writes the weight's gradient and then the bias's to `gradients`.
  void (*upsample_backward)(const Upsampling& job, const Matrix& output_gradient,
                            const Matrix& input_gradient, void* gradients);

  void (*max_pool)(const Pooling& job);
  /// These two take a channels-last sample, whose channels are a multiple of `kChannelUnit`.
  void (*max_pool_last)(const Pooling& job);
  /// Writes the gradient to `input`, from that in `output`.
  void (*max_pool_last_backward)(const Pooling& job);
  /// Returns the channel's mean and variance through `job`, and writes its output.
  void (*batch_norm)(ChannelNorm& job);
  /// Returns the gradients of the gain and the shift in their places, and writes the input's.
  void (*batch_norm_backward)(ChannelNorm& job, const Matrix& to_output);

  TransformerKernels transformer;
  ImageKernels image;
};

struct KernelSet {
  const char* name;
  Kernels float32;
  Kernels float64;
};

extern const KernelSet kPortable;
extern const KernelSet kAvx2;
extern const KernelSet kAvx512;

}  // namespace lockstep::kernels
