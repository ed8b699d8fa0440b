#include "comm/bucket_writes.h"

#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/_foreach_copy.h>

#include <utility>

namespace lockstep {

void BucketWrites::write(const at::Tensor& sum, const at::Tensor& term, bool adds, int round) {
  // One term in another layout would turn its whole batch into a loop.
  if (sum.is_cpu() || (round == 0 && !term.is_contiguous())) {
    adds ? sum.add_(term) : sum.copy_(term);
    return;
  }
  Batch& batch = batches_[{round, adds, sum.scalar_type()}];
  batch.sums.push_back(sum);
  batch.terms.push_back(term);
  bytes_ += static_cast<int64_t>(term.nbytes());
  if (bytes_ >= most_bytes_) flush();
}

void BucketWrites::flush() {
  bytes_ = 0;
  for (const auto& [key, batch] : std::exchange(batches_, {})) {
    const bool adds = std::get<bool>(key);
    adds ? at::_foreach_add_(batch.sums, batch.terms) : at::_foreach_copy_(batch.sums, batch.terms);
  }
}

}  // namespace lockstep
