#include "comm/sliced_sum.h"

#include <ATen/ops/empty.h>

#include <algorithm>

namespace lockstep {

void sum_in_slices(const std::vector<at::Tensor>& parts, const Reduction& reduction, int rank,
                   TensorMover& mover) {
  const SumPlan& plan = reduction.plan;
  const int size = static_cast<int>(plan.first_part.size()) - 1;
  const at::Tensor result = parts[0].view(-1);
  const int64_t longest = (result.numel() + size - 1) / size;
  std::vector<int64_t> slices;
  int levels = 0;
  for (int peer = 0; peer < size; ++peer) {
    slices.push_back(std::clamp<int64_t>(result.numel() - peer * longest, 0, longest));
    levels = std::max(levels, plan.parts_of(peer));
  }
  const int64_t mine = slices[rank];

  // Every rank's first part, then the second part of those that have one, and so on.
  std::vector<at::Tensor> terms(plan.parts());
  for (int level = 0; level < levels; ++level) {
    std::vector<int64_t> sizes(size);
    int64_t senders = 0;
    for (int peer = 0; peer < size; ++peer) senders += level < plan.parts_of(peer) ? 1 : 0;
    const at::Tensor inbox = at::empty({senders, mine}, result.options());
    for (int peer = 0, row = 0; peer < size; ++peer) {
      if (level >= plan.parts_of(peer)) continue;
      sizes[peer] = mine;
      terms[plan.first_part[peer] + level] = inbox[row++];
    }
    const bool sends = level < plan.parts_of(rank);
    mover.all_to_all(inbox.view(-1), sizes, sends ? parts[level].view(-1) : result.narrow(0, 0, 0),
                     sends ? slices : std::vector<int64_t>(size));
  }
  for (const auto [into, from] : plan.additions) terms[into].add_(terms[from]);
  if (reduction.divisor != 1) terms[0].div_(reduction.divisor);

  const bool padded = longest * size != result.numel();
  const at::Tensor all = padded ? at::empty({longest * size}, result.options()) : result;
  all.narrow(0, rank * longest, mine).copy_(terms[0]);
  mover.all_gather(all, all.narrow(0, rank * longest, longest));
  if (padded) result.copy_(all.narrow(0, 0, result.numel()));
}

}  // namespace lockstep
