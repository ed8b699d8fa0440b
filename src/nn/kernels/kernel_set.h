#pragma once

#include "nn/kernels/mix_loops.h"
#include "nn/kernels/product_loops.h"
#include "nn/kernels/row_loops.h"
#include "nn/kernels/transformer_loops.h"

namespace lockstep::kernels {

template <class Target, class T>
constexpr Kernels make_kernels() {
  return {
      .pack = ProductLoops<Target, T>::pack,
      .multiply = ProductLoops<Target, T>::multiply,
      .correlate = ProductLoops<Target, T>::correlate,
      .mix = MixLoops<Target, T>::mix,
      .gate = GateLoops<Target, T>::forward,
      .gate_backward = GateLoops<Target, T>::backward,
      .weight_norm = WeightNormLoops<Target, T>::forward,
      .weight_norm_backward = WeightNormLoops<Target, T>::backward,
      .upsample = UpsamplingLoops<Target, T>::forward,
      .upsample_backward = UpsamplingLoops<Target, T>::backward,
      .transformer = make_transformer_kernels<Target, T>(),
  };
}

/// `Target` gives `kVectorBytes`, and `kTileVectors`: a tile's width, which the number of registers
/// limits. See Note [instruction sets].
template <class Target>
constexpr KernelSet make_kernel_set(const char* name) {
  return {name, make_kernels<Target, float>(), make_kernels<Target, double>()};
}

}  // namespace lockstep::kernels
