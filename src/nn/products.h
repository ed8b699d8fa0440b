#pragma once

// Linear layers and 1-D convolutions on the CPU, for hand-written forward and backward passes: none
// of this is seen by autograd. Activations are time-major: a matrix with a row a time step, and
// sequences of `length` rows one after another. A convolution is then a sum of shifted products.
// Matrices may be views, if their rows are contiguous. The work is shared among ATen's threads,
// whose number does not change the result.

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

namespace lockstep {

/// Row r is row r + shift of `matrix`, or zeros if that lies outside r's sequence.
struct Shifted {
  at::Tensor matrix;
  int64_t shift = 0;
};

struct ProductTerm {
  Shifted input;      ///< [rows, depth]
  at::Tensor weight;  ///< [depth, columns]; may be a transposed view.
};

/// Applied in this order, while the sum is still in registers. Undefined tensors are left out.
struct ProductEpilogue {
  at::Tensor bias;    ///< [columns]
  at::Tensor addend;  ///< [rows, columns]; may be the output.
  double scale = 1;
  bool relu = false;
  at::Tensor mask;  ///< [rows, columns]: the output is zero wherever this is not positive.
  /// Called, from several threads, on each range of finished rows while they are in the cache.
  std::function<void(int64_t begin, int64_t end)> then;
};

/// Writes the sum of the terms' products to `output` [rows, columns], which no term may overlap.
void sum_products(const at::Tensor& output, const std::vector<ProductTerm>& terms, int64_t length,
                  const ProductEpilogue& epilogue = {});

/// The gradients of a layer's weight [outputs, the inputs' columns side by side] and, unless it is
/// undefined, bias [outputs], given that of its output [rows, outputs]. Both are overwritten.
void weight_gradients(const at::Tensor& weight, const at::Tensor& bias, const at::Tensor& gradient,
                      const std::vector<Shifted>& inputs, int64_t length);

/// The three taps of a centred convolution, for `weight_gradients`.
std::vector<Shifted> three_taps(const at::Tensor& input, int64_t dilation);
/// That convolution, with a weight [outputs, 3 * inputs] whose columns go tap by tap.
std::vector<ProductTerm> convolution_terms(const at::Tensor& input, const at::Tensor& weight,
                                           int64_t dilation);
/// The gradient of its input, given that of its output.
std::vector<ProductTerm> transposed_convolution_terms(const at::Tensor& gradient,
                                                      const at::Tensor& weight, int64_t dilation);

}  // namespace lockstep
