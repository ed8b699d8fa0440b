#include "pipeline/count.h"

#include <ATen/ATen.h>

#include <numeric>

namespace lockstep {

Count Count::sum_of(const at::Tensor& counts) {
  const at::Tensor wide = counts.detach().to(at::kDouble).contiguous();
  if (!wide.is_cpu()) return {.on_device = wide.sum()};
  const auto* first = wide.const_data_ptr<double>();
  return {std::accumulate(first, first + wide.numel(), 0.0)};
}

at::Tensor Count::divide(const at::Tensor& sum) const {
  if (!on_device.defined()) return sum / (known == 0 ? 1 : known);
  return sum / on_device.masked_fill(on_device == 0, 1).to(at::result_type(sum, 1.0));
}

at::Tensor add_terms(const Terms& terms) {
  at::Tensor total;
  for (const Term& term : terms) {
    if (total.defined()) {
      total = total.add(term.mean, term.weight);
    } else {
      total = term.weight == 1 ? term.mean : term.mean * term.weight;
    }
  }
  return total;
}

}  // namespace lockstep
