#include "kernels/weight_norm.h"

#include <ATen/ATen.h>

#include "core/tensor/parallel.h"
#include "kernels/gpu/launch.h"
#include "kernels/kernel_choice.h"

namespace lockstep {
namespace {

const int32_t* order_of(const NormedMatrix& matrix) {
  return matrix.order.defined() ? matrix.order.const_data_ptr<int32_t>() : nullptr;
}

/// Calls `work(job, begin, end)` on ranges of rows, in parallel.
template <class Work>
void for_normed_rows(const NormedMatrix& matrix, const Work& work) {
  const at::Tensor& direction = matrix.direction;
  parallel_ranges(
      direction.size(0), 1 + 32768 / direction.size(1), [&](int64_t begin, int64_t end) {
        work({as_matrix(direction, begin, end), address_of(matrix.gain, begin), order_of(matrix)},
             begin, end);
      });
}

gpu::NormedRows normed_rows(const NormedMatrix& matrix) {
  return {gpu::as_array(matrix.direction), gpu::as_array(matrix.gain), order_of(matrix)};
}

// Returns the matrix before its reordering, and the norms of the direction's rows.
std::tuple<at::Tensor, at::Tensor> aten_weight_norm(const NormedMatrix& matrix) {
  const at::Tensor& direction = matrix.direction;
  if (direction.is_cpu() || direction.scalar_type() != at::kDouble) {
    return at::_weight_norm_interface(direction, matrix.gain);
  }
  // On a GPU that operator takes its root in float32. With norms of 1 its backward pass gives each
  // row's sum of squares, and unlike `sum` it adds a row alike in any batch.
  const at::Tensor squares = std::get<1>(at::_weight_norm_interface_backward(
      direction, direction, matrix.gain, at::ones_like(matrix.gain), 0));
  const at::Tensor norms = squares.sqrt();
  return {direction * (matrix.gain / norms), norms};
}

}  // namespace

at::Tensor weight_norm(const NormedMatrix& matrix, const at::Tensor& out) {
  const Backend backend = backend_for(matrix.direction);
  if (backend == Backend::kCpu) {
    for_normed_rows(matrix, [&](const kernels::WeightNorm& job, int64_t begin, int64_t end) {
      cpu_kernels(out).weight_norm(job, as_matrix(out, begin, end));
    });
    return out;
  }
  if (backend == Backend::kCuda) {
    gpu::launch(gpu::NormWeight{normed_rows(matrix), gpu::as_array(out)}, out);
    return out;
  }
  const at::Tensor normed = std::get<0>(aten_weight_norm(matrix));
  return matrix.order.defined() ? normed.index_select(1, matrix.order) : normed;
}

std::pair<at::Tensor, at::Tensor> weight_norm_backward(const NormedMatrix& matrix,
                                                       const at::Tensor& gradient) {
  const Backend backend = backend_for(matrix.direction);
  const bool reordered = matrix.order.defined();
  if (backend == Backend::kCpu) {
    const at::Tensor to_gain = at::empty(matrix.gain.sizes(), matrix.gain.options());
    for_normed_rows(matrix, [&](const kernels::WeightNorm& job, int64_t begin, int64_t end) {
      const at::Tensor scratch = at::empty({gradient.size(1)}, gradient.options());
      cpu_kernels(gradient).weight_norm_backward(job, as_matrix(gradient, begin, end),
                                                 address_of(to_gain, begin), scratch.data_ptr());
    });
    return {to_gain, gradient};
  }
  if (backend == Backend::kCuda) {
    const at::Tensor given = reordered ? gradient.clone() : gradient;
    const at::Tensor to_gain = at::empty(matrix.gain.sizes(), matrix.gain.options());
    gpu::launch(gpu::NormWeightBackward{normed_rows(matrix), gpu::as_array(given),
                                        gpu::as_array(gradient), gpu::as_array(to_gain)},
                gradient);
    return {to_gain, gradient};
  }
  const at::Tensor given = reordered ? gradient.index_select(1, matrix.inverse_order) : gradient;
  const at::Tensor norms = std::get<1>(aten_weight_norm(matrix));
  const auto [to_direction, to_gain] =
      at::_weight_norm_interface_backward(given, matrix.direction, matrix.gain, norms, 0);
  return {to_gain, to_direction};
}

}  // namespace lockstep
