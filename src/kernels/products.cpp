#include "kernels/products.h"

#include <ATen/ceil_div.h>
#include <ATen/ops/empty.h>

#include <algorithm>

#include "core/tensor/parallel.h"
#include "kernels/kernel_choice.h"

namespace lockstep {
namespace {

constexpr int64_t kRowsAtOnce = 384;               // Enough to repay fetching a block of weights.
constexpr int64_t kRowsAtOnceUnpacked = 1536;      // Enough to repay packing that block too.
constexpr int64_t kMostCachedWeights = 128 << 10;  // Elements that stay in the cache once packed.

void check_matrix(const at::Tensor& tensor, int64_t rows, int64_t columns, const at::Tensor& like) {
  TORCH_CHECK(
      tensor.sizes().equals({rows, columns}) && tensor.dtype() == like.dtype() && tensor.is_cpu(),
      "a product expected ", like.toString(), " [", rows, ", ", columns, "], but got ",
      tensor.toString(), " ", tensor.sizes());
}

kernels::Matrix optional_matrix(const at::Tensor& tensor, const at::Tensor& like) {
  if (tensor.defined()) check_matrix(tensor, like.size(0), like.size(1), like);
  return as_matrix(tensor);
}

char* optional_vector(const at::Tensor& tensor, int64_t size, const at::Tensor& like) {
  if (!tensor.defined()) return nullptr;
  TORCH_CHECK(tensor.numel() == size && tensor.is_contiguous() && tensor.dtype() == like.dtype(),
              "a product expected a bias of ", size, ", but got ", tensor.sizes());
  return static_cast<char*>(tensor.data_ptr());
}

/// The inputs must have the rows of `like`, and `columns` columns together.
std::vector<kernels::Segment> as_segments(const std::vector<Shifted>& inputs, int64_t length,
                                          int64_t columns, const at::Tensor& like) {
  TORCH_CHECK(length > 0 && like.size(0) % length == 0, "sequences of ", length,
              " rows do not fill ", like.size(0));
  std::vector<kernels::Segment> segments;
  int64_t total = 0;
  for (const auto& [matrix, shift] : inputs) {
    check_matrix(matrix, like.size(0), matrix.size(1), like);
    segments.push_back({as_matrix(matrix), shift});
    total += matrix.size(1);
  }
  TORCH_CHECK(total == columns, "a product expected ", columns, " input columns, but got ", total);
  return segments;
}

/// Calls `multiply(begin, end)` and then `then` on ranges of at most `limit` rows, in parallel.
template <class Multiply>
void for_row_ranges(int64_t rows, int64_t limit, const ProductEpilogue& epilogue,
                    const Multiply& multiply) {
  parallel_ranges(at::ceil_div(rows, kernels::kTileRows), 2, [&](int64_t first, int64_t last) {
    const int64_t parts = at::ceil_div(last - first, limit / kernels::kTileRows);
    const int64_t step = at::ceil_div(last - first, parts) * kernels::kTileRows;
    const int64_t stop = std::min(last * kernels::kTileRows, rows);
    for (int64_t begin = first * kernels::kTileRows; begin < stop; begin += step) {
      const int64_t end = std::min(begin + step, stop);
      multiply(begin, end);
      if (epilogue.then) epilogue.then(begin, end);
    }
  });
}

kernels::Unpacked::Part as_unpacked(const at::Tensor& weight) {
  if (weight.stride(1) == 1) return {as_matrix(weight), false};
  TORCH_CHECK(weight.stride(0) == 1 || weight.size(0) == 1,
              "a weight needs contiguous rows or columns, but has strides ", weight.strides());
  return {{weight.data_ptr(), weight.size(1), weight.size(0), weight.stride(1)}, true};
}

}  // namespace

kernels::Epilogue ProductEpilogue::for_kernel(const at::Tensor& output) const {
  return {.bias = optional_vector(bias, output.size(1), output),
          .addend = optional_matrix(addend, output),
          .scale = scale,
          .relu = relu,
          .mask = optional_matrix(mask, output)};
}

PackedWeights::PackedWeights(const std::vector<at::Tensor>& weights) {
  const at::Tensor& first = weights.at(0);
  packed_.columns = first.size(1);
  std::vector<int64_t> first_rows;
  for (const at::Tensor& weight : weights) {
    check_matrix(weight, weight.size(0), packed_.columns, first);
    first_rows.push_back(packed_.depth);
    packed_.depth += weight.size(0);
  }
  const int64_t padded = at::round_up(packed_.columns, kernels::kMaxLanes);
  memory_ = at::empty({packed_.depth, padded}, first.options());
  packed_.data = memory_.data_ptr();
  parallel_ranges(std::ssize(weights), 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const auto [matrix, transposed] = as_unpacked(weights[i]);
      cpu_kernels(first).pack(matrix, transposed, first_rows[i], packed_);
    }
  });
}

void PackedWeights::multiply(const at::Tensor& output, const std::vector<Shifted>& inputs,
                             int64_t length, const ProductEpilogue& epilogue) const {
  check_matrix(output, output.size(0), packed_.columns, memory_);
  const kernels::Kernels& loops = cpu_kernels(output);
  const kernels::Matrix result = as_matrix(output);
  const auto segments = as_segments(inputs, length, packed_.depth, output);
  const kernels::Epilogue last = epilogue.for_kernel(output);
  for_row_ranges(result.rows, kRowsAtOnce, epilogue, [&](int64_t begin, int64_t end) {
    loops.multiply({segments.data(), std::ssize(segments), length}, packed_, last, result, begin,
                   end);
  });
}

void sum_products(const at::Tensor& output, const std::vector<ProductTerm>& terms, int64_t length,
                  const ProductEpilogue& epilogue) {
  std::vector<Shifted> inputs;
  std::vector<at::Tensor> weights;
  int64_t depth = 0;
  for (const auto& [input, weight] : terms) {
    check_matrix(weight, weight.size(0), output.size(1), output);
    inputs.push_back(input);
    weights.push_back(weight);
    depth += weight.size(0);
  }
  if (depth * output.size(1) <= kMostCachedWeights) {
    PackedWeights(weights).multiply(output, inputs, length, epilogue);
    return;
  }
  std::vector<kernels::Unpacked::Part> parts(weights.size());
  std::ranges::transform(weights, parts.begin(), as_unpacked);
  const kernels::Kernels& loops = cpu_kernels(output);
  const kernels::Matrix result = as_matrix(output);
  const auto segments = as_segments(inputs, length, depth, output);
  const kernels::Epilogue last = epilogue.for_kernel(output);
  for_row_ranges(result.rows, kRowsAtOnceUnpacked, epilogue, [&](int64_t begin, int64_t end) {
    const at::Tensor scratch =
        at::empty({kernels::kBlockDepth * kernels::kBlockColumns}, output.options());
    loops.multiply_unpacked(
        {segments.data(), std::ssize(segments), length},
        {parts.data(), std::ssize(parts), depth, result.columns, scratch.data_ptr()}, last, result,
        begin, end);
  });
}

void weight_gradients(const at::Tensor& weight, const at::Tensor& bias, const at::Tensor& gradient,
                      const std::vector<Shifted>& inputs, int64_t length, bool add) {
  const kernels::Kernels& loops = cpu_kernels(gradient);
  const int64_t outputs = gradient.size(1);
  check_matrix(weight, outputs, weight.size(1), gradient);
  const auto segments = as_segments(inputs, length, weight.size(1), gradient);
  char* sums = optional_vector(bias, outputs, gradient);
  const int64_t tiles = at::ceil_div(outputs, kernels::kTileRows);
  parallel_ranges(tiles, 2, [&](int64_t first_tile, int64_t last_tile) {
    const int64_t begin = first_tile * kernels::kTileRows;
    const int64_t end = std::min(last_tile * kernels::kTileRows, outputs);
    const int64_t offset = begin * gradient.element_size();
    kernels::Matrix part = as_matrix(gradient);
    part.data = static_cast<char*>(part.data) + offset;
    part.columns = end - begin;
    const at::Tensor scratch = at::empty({kernels::kCorrelationScratch}, gradient.options());
    loops.correlate(part, {segments.data(), std::ssize(segments), length},
                    as_matrix(weight, begin, end), sums == nullptr ? nullptr : sums + offset, add,
                    scratch.data_ptr());
  });
}

}  // namespace lockstep
