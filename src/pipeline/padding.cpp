#include "pipeline/padding.h"

#include <ATen/ATen.h>

#include <algorithm>

namespace lockstep {

at::Tensor to_device_of(const at::Tensor& x, const at::Tensor& other) {
  return x.to(other.device(), x.scalar_type(), /*non_blocking=*/!other.is_cpu());
}

void Padding::set(int64_t dim, const at::Tensor& lengths, int64_t size) {
  const at::Tensor given = lengths.to(at::kLong).contiguous();
  if (given.is_cpu() &&
      std::ranges::all_of(host_values(given), [&](int64_t length) { return length >= size; })) {
    lengths_.erase(dim);
  } else {
    lengths_[dim] = given.clamp(0, size);
  }
}

at::Tensor Padding::lengths_along(const at::Tensor& x, int64_t dim) const {
  const auto found = lengths_.find(dim);
  return found != lengths_.end() ? found->second : at::full({x.size(0)}, x.size(dim), at::kLong);
}

bool Padding::equals(const Padding& other) const {
  return std::ranges::equal(lengths_, other.lengths_, [](const auto& a, const auto& b) {
    if (a.first != b.first) return false;
    if (!a.second.is_cpu() || !b.second.is_cpu()) return a.second.is_same(b.second);
    return std::ranges::equal(host_values(a.second), host_values(b.second));
  });
}

at::Tensor Padding::fill(const at::Tensor& x, const at::Scalar& value) const {
  at::Tensor beyond;
  for (const auto& [dim, lengths] : lengths_) {
    std::vector<int64_t> shape(x.dim(), 1);
    shape[0] = x.size(0);
    shape[dim] = x.size(dim);
    const at::Tensor positions = at::arange(x.size(dim), x.options().dtype(at::kLong));
    const at::Tensor along = positions.ge(to_device_of(lengths, x).unsqueeze(1)).view(shape);
    beyond = beyond.defined() ? beyond.logical_or(along) : along;
  }
  return beyond.defined() ? x.masked_fill(beyond, value) : x;
}

at::Tensor Padding::crop(const at::Tensor& x, int64_t sample) const {
  at::Tensor part = x.narrow(0, sample, 1);
  for (const auto& [dim, lengths] : lengths_) {
    const at::Tensor host = lengths.cpu();
    part = part.narrow(dim, 0, host_values(host)[sample]);
  }
  return part;
}

// Counts each sample's true elements as int64 [B], on the CPU unless some lengths are not there.
at::Tensor Padding::true_elements(const at::Tensor& x) const {
  int64_t others = 1;
  for (int64_t dim = 1; dim < x.dim(); ++dim) others *= lengths_.contains(dim) ? 1 : x.size(dim);
  at::Tensor elements = at::full({x.size(0)}, others, at::kLong);
  for (const auto& [dim, lengths] : lengths_) {
    elements = lengths.is_cpu() ? elements * to_device_of(lengths, elements)
                                : to_device_of(elements, lengths) * lengths;
  }
  return elements;
}

Count Padding::count(const at::Tensor& x) const {
  return empty() ? Count::of(x.numel()) : Count::sum_of(true_elements(x));
}

Term Padding::mean(const at::Tensor& x) const {
  const Count elements = count(x);
  return {empty() ? x.mean() : elements.divide(fill(x).sum()), elements};
}

at::Tensor Padding::sample_sizes(const at::Tensor& x) const {
  return to_device_of(true_elements(x).clamp_min(1).to(x.scalar_type()), x);
}

at::Tensor Padding::sample_means(const at::Tensor& x) const {
  return empty() ? x.flatten(1).mean(1) : fill(x).flatten(1).sum(1) / sample_sizes(x);
}

}  // namespace lockstep
