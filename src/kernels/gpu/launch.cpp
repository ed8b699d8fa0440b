#include "kernels/gpu/launch.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>

#include <array>
#include <optional>

namespace lockstep::gpu {
namespace {

/// Emulates a warp, running lanes last to first so that a kernel that relies on their order fails.
struct HostWarp {
  template <class Work>
  void each(int64_t count, const Work& work) const {
    for (int lane = kWarpLanes - 1; lane >= 0; --lane) Lane{lane}.each(count, work);
  }
  template <class Term, class How>
  auto reduce(int64_t count, const Term& term, How how) const {
    std::array<decltype(term(count)), kWarpLanes> parts{};
    for (int lane = kWarpLanes - 1; lane >= 0; --lane) {
      parts[lane] = Lane{lane}.reduce(count, term, how);
    }
    for (int distance = kWarpLanes / 2; distance > 0; distance /= 2) {
      for (int lane = 0; lane < distance; ++lane) {
        parts[lane] = how(parts[lane], parts[lane + distance]);
      }
    }
    return parts[0];
  }
};

template <class T, class Work>
void run_on_host(const Work& work) {
  for (int64_t block = blocks_for(work.jobs()) - 1; block >= 0; --block) {
    for (int thread = kBlockThreads - 1; thread >= 0; thread -= kWarpLanes) {
      const int64_t job = job_of(block, thread);
      if (job < work.jobs()) work.template run<T>(job, HostWarp{});
    }
  }
}

/// Counts the elements from one row to the next, if rows are contiguous and evenly spaced.
std::optional<int64_t> row_stride(const at::Tensor& tensor) {
  if (tensor.size(-1) > 1 && tensor.stride(-1) != 1) return {};
  int64_t stride = 0;
  int64_t rows = 1;
  for (int64_t dim = tensor.dim() - 2; dim >= 0; rows *= tensor.size(dim--)) {
    if (rows == 1) stride = tensor.stride(dim);
    if (tensor.size(dim) > 1 && tensor.stride(dim) != rows * stride) return {};
  }
  return stride;
}

Array::Type array_type(at::ScalarType type) {
  if (type == at::kDouble) return Array::Type::kDouble;
  if (type == at::kHalf) return Array::Type::kHalf;
  if (type == at::kBFloat16) return Array::Type::kBFloat16;
  TORCH_CHECK(type == at::kFloat, "no kernel reads ", type);
  return Array::Type::kFloat;
}

}  // namespace

void fail_outside_array(int64_t row, int64_t column) {
  TORCH_CHECK(false, "a kernel reached outside an array, at row ", row, " and column ", column);
}

void launch(const Kernel& kernel, const at::Tensor& like) {
  const bool wide = like.scalar_type() == at::kDouble;
  if (like.is_cuda()) {
    launch_on_gpu(kernel, wide, like.device().index());
    return;
  }
  TORCH_CHECK(like.is_cpu(), "no kernel runs on ", like.device());
  std::visit([&](const auto& work) { wide ? run_on_host<double>(work) : run_on_host<float>(work); },
             kernel);
}

at::Tensor with_plain_rows(const at::Tensor& tensor) {
  return row_stride(tensor) ? tensor : tensor.contiguous();
}

Array as_array(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  const std::optional<int64_t> stride = row_stride(tensor);
  if (!stride) C10_THROW_ERROR(Error, c10::str("no kernel reads strides of ", tensor.strides()));
  const int64_t columns = tensor.size(-1);
  return {tensor.data_ptr(), array_type(tensor.scalar_type()),
          columns > 0 ? tensor.numel() / columns : 0, columns, *stride};
}

at::Tensor empty_sums(at::IntArrayRef shape, const at::Tensor& like) {
  return at::empty(shape, like.options().dtype(at::toOpMathType(like.scalar_type())));
}

void refuse_second_derivative() {
  TORCH_CHECK(!c10::GradMode::is_enabled(),
              "the CUDA kernels have no second derivative; set LOCKSTEP_KERNELS=aten");
}

}  // namespace lockstep::gpu
