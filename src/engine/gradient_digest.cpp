#include "engine/gradient_digest.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>

#include "core/checksum.h"

namespace lockstep {

bool agree(const GradientDigest& a, const GradientDigest& b, double tolerance) {
  if (a.bits != b.bits || a.moments.size() != b.moments.size()) return false;
  double squares = 0;
  for (size_t i = 0; i < a.moments.size(); i += 2) {
    const double least = std::min(a.moments[i], b.moments[i]);
    if (std::isfinite(least)) squares += least * least;
  }
  for (size_t i = 0; i < a.moments.size(); ++i) {
    if (!std::isfinite(a.moments[i]) && !std::isfinite(b.moments[i])) continue;
    const size_t norm = i - (i % 2);
    const double scale =
        std::max(std::min(a.moments[norm], b.moments[norm]), std::sqrt(squares) / 100);
    if (!(std::abs(a.moments[i] - b.moments[i]) <= tolerance * scale)) return false;
  }
  return true;
}

void DigestSums::add(size_t phase, int part, const at::Tensor& tensor) {
  if (!tensor.defined()) return;
  const at::Tensor dense = (tensor.layout() == at::kStrided ? tensor : tensor.to_dense()).detach();
  const at::Tensor flat = (dense.element_size() < 4 ? dense.to(at::kFloat) : dense).reshape(-1);
  // Adding 0 gives every zero one sign, which depends on where a kernel wrote its result.
  sums_[{phase, part}] =
      exact_ ? flat.add(0.0).view(at::kInt).sum(at::kLong).view(-1)
             : at::stack({flat.norm(2, {0}, false, at::kDouble), flat.sum(at::kDouble)});
}

GradientDigest DigestSums::finish() const {
  GradientDigest digest;
  if (sums_.empty()) return digest;
  std::vector<at::Tensor> parts;
  const auto placed =
      std::ranges::find_if(sums_, [](const auto& sum) { return !sum.second.is_cpu(); });
  for (const auto& [name, sum] : sums_)
    parts.push_back(placed == sums_.end() ? sum : sum.to(placed->second.device()));
  const at::Tensor host = at::cat(parts).cpu();
  if (exact_) {
    digest.bits = checksum(host.const_data_ptr(), host.nbytes());
  } else {
    digest.moments.assign(host.const_data_ptr<double>(),
                          host.const_data_ptr<double>() + host.numel());
  }
  return digest;
}

}  // namespace lockstep
