// Self-attention on [B, heads, tokens, width]. As in ATen, the backward pass recomputes the
// weights.
#include <ATen/ATen.h>

#include <algorithm>

#include "core/tensor/parallel.h"
#include "kernels/kernel_choice.h"
#include "kernels/tuned/operators.h"

namespace lockstep::tuned {
namespace {

constexpr int64_t kLeastTokens = 16;
constexpr int64_t kMostTokens = 512;  // The weights of one head must stay in the cache.

bool suits_attention(std::initializer_list<at::Tensor> heads, double dropout, bool is_causal,
                     const Optional& mask, std::optional<double> scale) {
  const at::Tensor& query = *heads.begin();
  return own_fused_products_win() && dropout == 0 && !is_causal && (!mask || !mask->defined()) &&
         scale.value_or(1) > 0 && query.dim() == 4 && query.size(2) >= kLeastTokens &&
         query.size(2) <= kMostTokens && are_tunable(heads) &&
         std::ranges::all_of(heads, [&](const at::Tensor& x) {
           return x.sizes() == query.sizes() && x.stride(3) == 1;
         });
}

kernels::Matrix head_of(const at::Tensor& x, int64_t index) {
  return {
      x.data_ptr<float>() + (index / x.size(1) * x.stride(0)) + (index % x.size(1) * x.stride(1)),
      x.size(2), x.size(3), x.stride(2)};
}

// Calls `work(job, index)` for each head of each sample.
template <class Work>
void for_each_head(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                   std::optional<double> scale, const Work& work) {
  const int64_t tokens = query.size(2);
  parallel_ranges(query.size(0) * query.size(1), 1, [&](int64_t begin, int64_t end) {
    const at::Tensor weights = at::empty({kernels::attention_weights(tokens)}, at::kFloat);
    const at::Tensor scratch =
        at::empty({kernels::attention_scratch(tokens, query.size(3))}, at::kFloat);
    for (int64_t i = begin; i < end; ++i) {
      work({head_of(query, i), head_of(key, i), head_of(value, i), weights.data_ptr(),
            scratch.data_ptr(), scale.value_or(0)},
           i);
    }
  });
}

// ATen's gradients have the heads of a token side by side.
at::Tensor heads_by_token(const at::Tensor& like) {
  return like.new_empty({like.size(0), like.size(2), like.size(1), like.size(3)}).transpose(1, 2);
}

}  // namespace

Pair attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
               double dropout, bool is_causal, const Optional& mask, std::optional<double> scale) {
  if (!suits_attention({query, key, value}, dropout, is_causal, mask, scale)) return {};
  const at::Tensor output = at::empty_like(query);
  if (output.stride(3) != 1) return {};
  const at::Tensor log_totals = query.new_empty({query.size(0), query.size(1), query.size(2)});
  for_each_head(query, key, value, scale, [&](kernels::Attention job, int64_t index) {
    job.log_totals = log_totals.data_ptr<float>() + (index * query.size(2));
    cpu_kernels(query).transformer.attend(job, head_of(output, index));
  });
  return {{output, log_totals.transpose(1, 2).contiguous().transpose(1, 2)}};
}

Triple attention_backward(const at::Tensor& to_output, const at::Tensor& query,
                          const at::Tensor& key, const at::Tensor& value,
                          const at::Tensor& /*output*/, const at::Tensor& log_totals,
                          double dropout, bool is_causal, const Optional& mask,
                          std::optional<double> scale) {
  if (!suits_attention({query, key, value, to_output}, dropout, is_causal, mask, scale)) return {};
  const std::array to = {heads_by_token(query), heads_by_token(key), heads_by_token(value)};
  const kernels::TransformerKernels& loops = cpu_kernels(query).transformer;
  const at::Tensor own_totals = query.new_empty(query.sizes().slice(0, 3));
  for_each_head(query, key, value, scale, [&](kernels::Attention job, int64_t index) {
    job.log_totals = own_totals.data_ptr<float>() + (index * query.size(2));
    loops.attend(job, {});
    loops.attend_backward(job, head_of(to_output, index), head_of(to[0], index),
                          head_of(to[1], index), head_of(to[2], index));
  });
  // Ring attention passes the totals of more keys than these.
  if (log_totals.sizes() != own_totals.sizes() || !log_totals.allclose(own_totals, 1e-6, 1e-5))
    return {};
  return {{to[0], to[1], to[2]}};
}

}  // namespace lockstep::tuned
