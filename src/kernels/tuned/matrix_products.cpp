#include <ATen/ATen.h>
#include <ATen/SavedTensorHooks.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>

#include "core/tensor/gradient_buffer.h"
#include "core/tensor/parallel.h"
#include "kernels/kernel_choice.h"
#include "kernels/products.h"
#include "kernels/tuned/operators.h"

namespace lockstep::tuned {
namespace {

// A smaller side does not repay packing the other operand.
constexpr int64_t kLeastProductSide = 16;
constexpr int64_t kLeastFusedSide = 384;  // This is the same where MKL is at its best.
// With fewer multiplications, setting up each matrix of a batch takes longer than is gained.
constexpr int64_t kLeastBatchedWork = 1 << 19;

bool is_row_major(const at::Tensor& x) {
  return x.stride(-1) == 1 && x.stride(-2) >= x.size(-1);
}

bool is_column_major(const at::Tensor& x) {
  return x.stride(-2) == 1 && x.stride(-1) >= x.size(-2);
}

bool is_large_enough(const at::Tensor& a, const at::Tensor& b) {
  const int64_t side = std::min({a.size(-2), a.size(-1), b.size(-1)});
  if (!own_products_win())
    return own_fused_products_win() && a.dim() == 2 && side >= kLeastFusedSide;
  return side >= kLeastProductSide &&
         (a.dim() == 2 || a.size(-2) * a.size(-1) * b.size(-1) >= kLeastBatchedWork);
}

bool suits_product(const at::Tensor& a, const at::Tensor& b, int64_t dims) {
  return a.dim() == dims && b.dim() == dims && a.size(-1) == b.size(-2) && is_large_enough(a, b) &&
         (is_row_major(a) ? is_row_major(b) || is_column_major(b)
                          : is_column_major(a) && is_row_major(b)) &&
         are_tunable({a, b});
}

void write_product(const at::Tensor& result, const at::Tensor& a, const at::Tensor& b) {
  if (is_row_major(a)) return sum_products(result, {{{a}, b}}, a.size(0));
  weight_gradients(result, {}, a.t(), {{b}}, b.size(0));
}

// Whether a tensor is an ordinary one, with no tangent, and no mode or transform is watching.
bool is_ordinary(const at::Tensor& x) {
  constexpr c10::DispatchKeySet kUsual(
      {c10::DispatchKey::CPU, c10::DispatchKey::BackendSelect, c10::DispatchKey::ADInplaceOrView,
       c10::DispatchKey::AutogradCPU, c10::DispatchKey::AutocastCPU});
  return !x.defined() ||
         (kUsual.isSupersetOf(x.key_set() | c10::impl::tls_local_dispatch_key_set().included_) &&
          !x._fw_grad(0).defined());
}

struct LinearIntoBucket : torch::autograd::Function<LinearIntoBucket> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& x,
                            const at::Tensor& weight, const Optional& bias) {
    // As in ATen, the weight may change in place meanwhile if no gradient needs its values.
    context->save_for_backward({x, x.requires_grad() ? weight : at::Tensor()});
    context->set_materialize_grads(false);
    context->saved_data["weight"] = weight;
    context->saved_data["has_bias"] = bias.has_value();
    const at::Tensor rows = x.reshape({-1, x.size(-1)});
    std::vector<int64_t> shape = x.sizes().vec();
    shape.back() = weight.size(0);
    // A view that is made in here could not be changed in place later.
    return at::_unsafe_view(bias ? at::addmm(*bias, rows, weight.t()) : rows.mm(weight.t()), shape);
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& given) {
    torch::autograd::variable_list results(3);
    if (!given[0].defined()) return results;
    const at::Tensor x = context->get_saved_variables()[0];
    const at::Tensor weight = context->saved_data["weight"].toTensor();
    const at::Tensor to_rows = given[0].reshape({-1, weight.size(0)});
    if (context->needs_input_grad(0)) results[0] = to_rows.mm(weight).view(x.sizes());
    const bool wants_bias =
        context->saved_data["has_bias"].toBool() && context->needs_input_grad(2);
    if (context->needs_input_grad(1)) {
      std::tie(results[1], results[2]) =
          parameter_gradients(to_rows, x.reshape({-1, x.size(-1)}), weight, wants_bias);
    }
    if (wants_bias && !results[2].defined()) results[2] = to_rows.sum(0);
    return results;
  }

  // The bias's gradient comes too where it can be summed while its rows are in the cache.
  static std::pair<at::Tensor, at::Tensor> parameter_gradients(const at::Tensor& to_rows,
                                                               const at::Tensor& rows,
                                                               const at::Tensor& weight,
                                                               bool wants_bias) {
    const at::Tensor columns = to_rows.t();
    if (c10::GradMode::is_enabled() || !is_ordinary(to_rows) || !is_ordinary(rows) ||
        !are_tunable({to_rows, rows}))
      return {columns.mm(rows), {}};
    at::Tensor result = gradient_buffer(weight);
    if (!suits_product(columns, rows, 2) || !is_row_major(to_rows))
      return {at::mm_out(result, columns, rows), {}};
    const at::Tensor sums = wants_bias ? to_rows.new_empty({weight.size(0)}) : at::Tensor();
    weight_gradients(result, sums, to_rows, {{rows}}, rows.size(0));
    return {result, sums};
  }
};

}  // namespace

Optional mm(const at::Tensor& a, const at::Tensor& b) {
  if (!suits_product(a, b, 2)) return {};
  at::Tensor result = a.new_empty({a.size(0), b.size(1)});
  write_product(result, a, b);
  return result;
}

Optional addmm(const at::Tensor& addend, const at::Tensor& a, const at::Tensor& b,
               const at::Scalar& beta, const at::Scalar& alpha) {
  if (!suits_product(a, b, 2) || !are_tunable({addend}) || beta.isComplex() || alpha.isComplex() ||
      beta.equal(0) || alpha.equal(0) ||
      !at::is_expandable_to(addend.sizes(), {a.size(0), b.size(1)}))
    return {};
  at::Tensor result = a.new_empty({a.size(0), b.size(1)});
  if (beta.equal(1) && alpha.equal(1) && is_row_major(a) && addend.sizes().equals({b.size(1)})) {
    sum_products(result, {{{a}, b}}, a.size(0), {.bias = addend.contiguous()});
    return result;
  }
  write_product(result, a, b);
  if (!alpha.equal(1)) result.mul_(alpha);
  return result.add_(addend, beta);
}

Optional bmm(const at::Tensor& a, const at::Tensor& b) {
  if (!suits_product(a, b, 3) || a.size(0) != b.size(0)) return {};
  at::Tensor result = a.new_empty({a.size(0), a.size(1), b.size(2)});
  const std::array<std::vector<at::Tensor>, 3> parts = {result.unbind(), a.unbind(), b.unbind()};
  parallel_ranges(a.size(0), 1, [&](int64_t begin, int64_t end) {
    const at::AutoDispatchBelowADInplaceOrView plain;  // Another thread does not inherit this.
    for (int64_t i = begin; i < end; ++i) write_product(parts[0][i], parts[1][i], parts[2][i]);
  });
  return result;
}

Optional linear(const at::Tensor& x, const at::Tensor& weight, const Optional& bias) {
  // Copying a smaller gradient costs less than the node does.
  constexpr int64_t kLeastWeights = 1 << 16;
  const at::Tensor offsets = bias.value_or(at::Tensor());
  // A checkpoint must find the same tensors saved when it recomputes, on whichever thread.
  if (at::SavedTensorDefaultHooks::get_hooks()) return {};
  if (!c10::GradMode::is_enabled() || !is_ordinary(x) || !is_ordinary(weight) ||
      !is_ordinary(offsets) || !weight.requires_grad() || !weight.is_leaf() || weight.dim() != 2 ||
      weight.numel() < kLeastWeights || x.dim() < 2 || !x.is_contiguous() ||
      x.size(-1) != weight.size(1) ||
      (offsets.defined() && !offsets.sizes().equals({weight.size(0)})) ||
      !are_tunable({x, weight, offsets}))
    return {};
  return LinearIntoBucket::apply(x, weight, offsets.defined() ? bias : std::nullopt);
}

}  // namespace lockstep::tuned
