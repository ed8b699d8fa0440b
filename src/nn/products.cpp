#include "nn/products.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>

#include <algorithm>

#include "nn/kernel_choice.h"

namespace lockstep {
namespace {

constexpr int64_t kRowsAtOnce = 384;  // Enough to repay fetching a block of weights.

int64_t divide_up(int64_t total, int64_t part) {
  return (total + part - 1) / part;
}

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

kernels::Segment as_segment(const Shifted& input, int64_t length, const at::Tensor& like) {
  check_matrix(input.matrix, like.size(0), input.matrix.size(1), like);
  TORCH_CHECK(length > 0 && like.size(0) % length == 0, "sequences of ", length,
              " rows do not fill ", like.size(0));
  return {as_matrix(input.matrix), input.shift};
}

}  // namespace

void sum_products(const at::Tensor& output, const std::vector<ProductTerm>& terms, int64_t length,
                  const ProductEpilogue& epilogue) {
  const kernels::Kernels& loops = kernels_for(output);
  const kernels::Matrix result = as_matrix(output);
  std::vector<kernels::Segment> segments;
  std::vector<int64_t> first_rows;
  int64_t depth = 0;
  for (const auto& [input, weight] : terms) {
    segments.push_back(as_segment(input, length, output));
    check_matrix(weight, input.matrix.size(1), result.columns, output);
    first_rows.push_back(depth);
    depth += weight.size(0);
  }
  const auto count = static_cast<int64_t>(terms.size());

  const int64_t padded = divide_up(result.columns, kernels::kMaxLanes) * kernels::kMaxLanes;
  const at::Tensor memory = at::empty({depth, padded}, output.options());
  const kernels::Packed packed{memory.data_ptr(), depth, result.columns};
  at::parallel_for(0, count, 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const at::Tensor& weight = terms[i].weight;
      const bool transposed = weight.stride(1) != 1;
      loops.pack(as_matrix(transposed ? weight.t() : weight), transposed, first_rows[i], packed);
    }
  });

  const kernels::Epilogue last{.bias = optional_vector(epilogue.bias, result.columns, output),
                               .addend = optional_matrix(epilogue.addend, output),
                               .scale = epilogue.scale,
                               .relu = epilogue.relu,
                               .mask = optional_matrix(epilogue.mask, output)};
  const int64_t tiles = divide_up(result.rows, kernels::kTileRows);
  at::parallel_for(0, tiles, 2, [&](int64_t first_tile, int64_t last_tile) {
    const int64_t share = last_tile - first_tile;
    const int64_t parts = divide_up(share, kRowsAtOnce / kernels::kTileRows);
    const int64_t step = divide_up(share, parts) * kernels::kTileRows;
    const int64_t stop = std::min(last_tile * kernels::kTileRows, result.rows);
    for (int64_t begin = first_tile * kernels::kTileRows; begin < stop; begin += step) {
      const int64_t end = std::min(begin + step, stop);
      loops.multiply({segments.data(), count, length}, packed, last, result, begin, end);
      if (epilogue.then) epilogue.then(begin, end);
    }
  });
}

void weight_gradients(const at::Tensor& weight, const at::Tensor& bias, const at::Tensor& gradient,
                      const std::vector<Shifted>& inputs, int64_t length) {
  const kernels::Kernels& loops = kernels_for(gradient);
  const int64_t outputs = gradient.size(1);
  std::vector<kernels::Segment> segments;
  int64_t columns = 0;
  for (const Shifted& input : inputs) {
    segments.push_back(as_segment(input, length, gradient));
    columns += input.matrix.size(1);
  }
  check_matrix(weight, outputs, columns, gradient);
  char* sums = optional_vector(bias, outputs, gradient);
  const int64_t tiles = divide_up(outputs, kernels::kTileRows);
  at::parallel_for(0, tiles, 2, [&](int64_t first_tile, int64_t last_tile) {
    const int64_t begin = first_tile * kernels::kTileRows;
    const int64_t end = std::min(last_tile * kernels::kTileRows, outputs);
    const int64_t offset = begin * gradient.element_size();
    kernels::Matrix part = as_matrix(gradient);
    part.data = static_cast<char*>(part.data) + offset;
    part.columns = end - begin;
    const at::Tensor scratch =
        at::empty({kernels::correlation_scratch(part.columns)}, gradient.options());
    loops.correlate(part, {segments.data(), static_cast<int64_t>(segments.size()), length},
                    as_matrix(weight, begin, end), sums == nullptr ? nullptr : sums + offset,
                    scratch.data_ptr());
  });
}

std::vector<Shifted> three_taps(const at::Tensor& input, int64_t dilation) {
  return {{input, -dilation}, {input, 0}, {input, dilation}};
}

std::vector<ProductTerm> convolution_terms(const at::Tensor& input, const at::Tensor& weight,
                                           int64_t dilation) {
  const int64_t inputs = input.size(1);
  std::vector<ProductTerm> terms;
  for (int64_t tap = 0; tap < 3; ++tap) {
    terms.push_back({{input, (tap - 1) * dilation}, weight.narrow(1, tap * inputs, inputs).t()});
  }
  return terms;
}

std::vector<ProductTerm> transposed_convolution_terms(const at::Tensor& gradient,
                                                      const at::Tensor& weight, int64_t dilation) {
  const int64_t inputs = weight.size(1) / 3;
  std::vector<ProductTerm> terms;
  for (int64_t tap = 0; tap < 3; ++tap) {
    terms.push_back({{gradient, (1 - tap) * dilation}, weight.narrow(1, tap * inputs, inputs)});
  }
  return terms;
}

}  // namespace lockstep
