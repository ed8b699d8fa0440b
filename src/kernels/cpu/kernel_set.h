#pragma once

#include "kernels/cpu/group_loops.h"
#include "kernels/cpu/mix_loops.h"
#include "kernels/cpu/product_loops.h"
#include "kernels/cpu/row_loops.h"
#include "kernels/cpu/sort_loops.h"
#include "kernels/cpu/transformer_loops.h"
#include "kernels/cpu/winograd_loops.h"

namespace lockstep::kernels {

template <class Target, class T>
constexpr ImageKernels make_image_kernels() {
  using Winograd = WinogradLoops<Target, T>;
  return {
      .winograd_weights = Winograd::weights,
      .winograd_weights_backward = Winograd::weights_backward,
      .winograd_input = Winograd::input,
      .winograd_input_backward = Winograd::input_backward,
      .winograd_output = Winograd::output,
      .winograd_output_backward = Winograd::output_backward,
      .convolve_groups = GroupLoops<Target, T>::forward,
      .convolve_groups_backward = GroupLoops<Target, T>::backward,
      .sort_channels = SortLoops<Target, T>::forward,
      .sort_channels_backward = SortLoops<Target, T>::backward,
  };
}

template <class Target, class T>
constexpr Kernels make_kernels() {
  return {
      .pack = PackLoops<Target, T>::pack,
      .multiply = ProductLoops<Target, T>::multiply,
      .multiply_unpacked = ProductLoops<Target, T>::multiply_unpacked,
      .correlate = ProductLoops<Target, T>::correlate,
      .mix = MixLoops<Target, T>::mix,
      .gate = GateLoops<Target, T>::forward,
      .gate_backward = GateLoops<Target, T>::backward,
      .weight_norm = WeightNormLoops<Target, T>::forward,
      .weight_norm_backward = WeightNormLoops<Target, T>::backward,
      .upsample = UpsamplingLoops<Target, T>::forward,
      .upsample_backward = UpsamplingLoops<Target, T>::backward,
      .transformer = make_transformer_kernels<Target, T>(),
      .image = make_image_kernels<Target, T>(),
  };
}

/// `Target` gives `kVectorBytes`; `kTileVectors`, a tile's width, which the number of registers
/// limits; and `kBlockDepth` and `kBlockColumns`, which the L2 cache limits. See Note [instruction
/// sets].
template <class Target>
constexpr KernelSet make_kernel_set(const char* name) {
  return {name, make_kernels<Target, float>(), make_kernels<Target, double>()};
}

}  // namespace lockstep::kernels
