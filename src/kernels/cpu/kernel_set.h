#pragma once

#include "kernels/cpu/batch_norm_loops.h"
#include "kernels/cpu/group_loops.h"
#include "kernels/cpu/mix_loops.h"
#include "kernels/cpu/pool_loops.h"
#include "kernels/cpu/product_loops.h"
#include "kernels/cpu/row_loops.h"
#include "kernels/cpu/sort_loops.h"
#include "kernels/cpu/transformer_loops.h"
#include "kernels/cpu/winograd_loops.h"

namespace lockstep::kernels {

template <class Target, class T>
constexpr Kernels make_kernels() {
  using Winograd = WidestWinogradLoops<Target, T>;
  return {
      .pack = PackLoops<Target, T>::pack,
      .transpose = PackLoops<Target, T>::transpose_matrix,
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
      .max_pool = PoolLoops<Target, T>::max_pool,
      .max_pool_last = ChannelsLastPoolLoops<Target, T>::forward,
      .max_pool_last_backward = ChannelsLastPoolLoops<Target, T>::backward,
      .batch_norm = BatchNormLoops<Target, T>::forward,
      .batch_norm_backward = BatchNormLoops<Target, T>::backward,
      .transformer = {.attend = AttentionLoops<Target, T>::forward,
                      .attend_backward = AttentionLoops<Target, T>::backward,
                      .modulate = ModulationLoops<Target, T>::forward,
                      .modulate_backward = ModulationLoops<Target, T>::backward,
                      .add_gated = BranchLoops<Target, T>::add_gated,
                      .add_gated_backward = BranchLoops<Target, T>::add_gated_backward,
                      .gelu = BranchLoops<Target, T>::gelu,
                      .gelu_backward = BranchLoops<Target, T>::gelu_backward},
      .image = {.winograd_weights = Winograd::weights,
                .winograd_weights_backward = Winograd::weights_backward,
                .winograd_input = Winograd::input,
                .winograd_input_backward = Winograd::input_backward,
                .winograd_output = Winograd::output,
                .winograd_output_backward = Winograd::output_backward,
                .convolve_groups = GroupLoops<Target, T>::forward,
                .convolve_groups_backward = GroupLoops<Target, T>::backward,
                .sort_channels = SortLoops<Target, T>::forward,
                .sort_channels_backward = SortLoops<Target, T>::backward},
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
