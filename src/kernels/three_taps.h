#pragma once

#include "kernels/products.h"

namespace lockstep {

/// A centred, zero-padded 1-D convolution with three taps, on the time-major matrices of
/// kernels/products.h. Large ones take half the multiplications, by Winograd's F(4, 3) (Lavin and
/// Gray, "Fast Algorithms for Convolutional Neural Networks", 2016); the shapes alone decide.
struct ThreeTaps {
  at::Tensor weight;  ///< Contiguous [outputs, 3 * inputs]; the columns go tap by tap.
  int64_t dilation;
  int64_t length;

  /// output = epilogue(the convolution of `input` + the products of `more`).
  void forward(const at::Tensor& output, const at::Tensor& input, std::vector<ProductTerm> more,
               const ProductEpilogue& epilogue = {}) const;

  /// These are overwritten. Leave `bias`, or it and the contiguous `weight`, undefined to skip.
  struct Gradients {
    at::Tensor input;
    at::Tensor weight;
    at::Tensor bias;
  };
  /// `gradient` is the output's. `epilogue` applies to the input's gradient.
  void backward(const at::Tensor& gradient, const at::Tensor& input, const Gradients& results,
                const ProductEpilogue& epilogue = {}) const;

  bool uses_winograd(int64_t rows) const;
};

}  // namespace lockstep
