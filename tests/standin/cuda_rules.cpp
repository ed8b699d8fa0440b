#include "standin/cuda_rules.h"

#include <ATen/native/ForeachUtils.h>

#include <algorithm>
#include <set>

namespace lockstep::standin {

bool makes_the_host_wait(const std::string& name, std::span<const c10::IValue> arguments) {
  static const std::set<std::string> always = {"_local_scalar_dense",
                                               "nonzero",
                                               "masked_select",
                                               "equal",
                                               "_unique",
                                               "_unique2",
                                               "unique_dim",
                                               "unique_consecutive",
                                               "bincount",
                                               "_ctc_loss"};
  if (always.contains(name)) return true;
  if (name == "repeat_interleave") return arguments.back().isNone();  // Its output_size.
  if (name != "index" && name != "_index_put_impl_") return false;
  // A mask is turned into positions, and positions on the host are copied and waited for.
  return std::ranges::any_of(arguments[1].toOptionalTensorVector(), [](const auto& index) {
    return index && index->defined() && (index->scalar_type() == at::kBool || index->is_cpu());
  });
}

// These are from the manual of torch.use_deterministic_algorithms.
bool is_nondeterministic(const std::string& name) {
  static const std::set<std::string> names = {"avg_pool3d_backward",
                                              "_adaptive_avg_pool2d_backward",
                                              "_adaptive_avg_pool3d_backward",
                                              "adaptive_max_pool2d_backward",
                                              "fractional_max_pool2d_backward",
                                              "fractional_max_pool3d_backward",
                                              "upsample_linear1d_backward",
                                              "upsample_bilinear2d_backward",
                                              "_upsample_bilinear2d_aa_backward",
                                              "upsample_bicubic2d_backward",
                                              "_upsample_bicubic2d_aa_backward",
                                              "upsample_trilinear3d_backward",
                                              "reflection_pad1d_backward",
                                              "reflection_pad2d_backward",
                                              "reflection_pad3d_backward",
                                              "replication_pad1d_backward",
                                              "replication_pad2d_backward",
                                              "replication_pad3d_backward",
                                              "nll_loss2d_forward",
                                              "_ctc_loss_backward",
                                              "histc",
                                              "grid_sampler_2d_backward",
                                              "grid_sampler_3d_backward"};
  return names.contains(name);
}

bool takes_host_scalars(const c10::OperatorHandle& op, const std::string& name) {
  static const std::set<std::string> names = {
      "fill_",       "masked_fill_",  "where",       "_index_put_impl_",
      "index_fill_", "_foreach_mul_", "_foreach_mul"};
  return op.hasTag(at::Tag::pointwise) || names.contains(name);
}

bool takes_the_fast_route(std::span<const c10::IValue> arguments) {
  std::vector<std::vector<at::Tensor>> lists;
  for (const c10::IValue& argument : arguments) {
    if (argument.isTensorList()) lists.push_back(argument.toTensorVector());
  }
  return at::native::can_use_fast_route(std::vector<at::TensorList>(lists.begin(), lists.end()));
}

}  // namespace lockstep::standin
