#pragma once

// Matrix products on the CPU, for hand-written forward and backward passes: none
// of this is seen by autograd. Activations are time-major: a matrix with a row a time step, and
// sequences of `length` rows one after another. A convolution is then a sum of shifted products.
// Matrices may be views, if their rows are contiguous. The work is shared among ATen's threads,
// whose number does not change the result.

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

#include "kernels/cpu/kernels.h"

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

/// These steps follow a product in this order, while the sum is still in registers. Undefined
/// tensors are left out.
struct ProductEpilogue {
  at::Tensor bias;    ///< [columns]
  at::Tensor addend;  ///< [rows, columns]; may be the output.
  double scale = 1;
  bool relu = false;
  at::Tensor mask;  ///< [rows, columns]: the output is zero wherever this is not positive.
  /// Several threads call this on each range of finished rows, while those are in the cache.
  std::function<void(int64_t begin, int64_t end)> then;

  /// Checks the fields against `output`, and converts all but `then` for a kernel.
  kernels::Epilogue for_kernel(const at::Tensor& output) const;
};

/// A copy of weights [depth, columns], one below the other, in the order that products read.
class PackedWeights {
 public:
  explicit PackedWeights(const std::vector<at::Tensor>& weights);

  /// Writes the product of `inputs`, side by side, and these weights to `output`.
  void multiply(const at::Tensor& output, const std::vector<Shifted>& inputs, int64_t length,
                const ProductEpilogue& epilogue = {}) const;

 private:
  at::Tensor memory_;
  kernels::Packed packed_;
};

/// Writes the sum of the terms' products to `output` [rows, columns], which no term may overlap.
void sum_products(const at::Tensor& output, const std::vector<ProductTerm>& terms, int64_t length,
                  const ProductEpilogue& epilogue = {});

/// Computes the gradients of a layer's weight [outputs, the inputs' columns side by side] and,
/// unless it is undefined, bias [outputs], given that of its output [rows, outputs]. They are
/// overwritten, or with `add` added to.
void weight_gradients(const at::Tensor& weight, const at::Tensor& bias, const at::Tensor& gradient,
                      const std::vector<Shifted>& inputs, int64_t length, bool add = false);

}  // namespace lockstep
