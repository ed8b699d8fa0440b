#include "comm/device_sum.h"

#include <ATen/ops/empty.h>

#include <algorithm>

namespace lockstep {
namespace {

// Returns each rank's shard of the flat parts.
std::vector<Range> shards_of(const Reduction& reduction, int64_t count) {
  const int64_t size = std::ssize(reduction.plan.first_part) - 1;
  std::vector<Range> shards;
  for (int64_t rank = 0, begin = 0; rank < size; ++rank) {
    const int64_t length =
        reduction.owned.empty() ? (count + size - 1) / size : reduction.owned[rank];
    shards.push_back({begin, std::min(begin + length, count)});
    begin = shards.back().end;
  }
  return shards;
}

at::Tensor cut_out(const at::Tensor& flat, Range range) {
  return flat.narrow(0, range.begin, range.size());
}

void sum_unordered(const at::Tensor& flat, const Reduction& reduction, int rank,
                   DeviceCollectives& collectives) {
  const bool compress = reduction.compress && flat.scalar_type() == at::kFloat;
  const at::Tensor wire = compress ? flat.to(at::kBFloat16) : flat;
  Range mine{0, flat.numel()};
  if (reduction.owned.empty()) {
    collectives.all_reduce(wire);
  } else {
    const std::vector<Range> shards = shards_of(reduction, flat.numel());
    std::vector<Owned> owned;
    for (int owner = 0; owner < std::ssize(shards); ++owner) {
      if (!shards[owner].empty()) owned.push_back({cut_out(wire, shards[owner]), owner});
    }
    collectives.reduce_to_owners(owned);
    mine = shards[rank];
  }
  if (reduction.divisor != 1) cut_out(wire, mine).div_(reduction.divisor);
  if (compress) cut_out(flat, mine).copy_(cut_out(wire, mine));
}

// Each rank receives its slice of all parts, and returns their sum.
at::Tensor sum_slices(const std::vector<at::Tensor>& parts, const SumPlan& plan,
                      const std::vector<Range>& slices, int rank, DeviceCollectives& collectives) {
  const int size = static_cast<int>(slices.size());
  int levels = 0;
  for (int peer = 0; peer < size; ++peer) levels = std::max(levels, plan.parts_of(peer));
  const std::vector<at::Tensor> terms =
      at::empty({plan.parts(), slices[rank].size()}, parts[0].options()).unbind();
  at::Tensor nothing = cut_out(parts[0], {});
  // The ranks exchange their first parts, then the second parts of those that have one, and so on.
  for (int level = 0; level < levels; ++level) {
    std::vector<at::Tensor> received(size, nothing);
    std::vector<at::Tensor> sent(size, nothing);
    for (int peer = 0; peer < size; ++peer) {
      if (level < plan.parts_of(peer)) received[peer] = terms[plan.first_part[peer] + level];
      if (level < plan.parts_of(rank)) sent[peer] = cut_out(parts[level], slices[peer]);
    }
    collectives.all_to_all(std::move(received), std::move(sent));
  }
  if (slices[rank].empty()) return nothing;
  for (const auto [into, from] : plan.additions) terms[into].add_(terms[from]);
  return terms[0];
}

void sum_ordered(const std::vector<at::Tensor>& parts, const Reduction& reduction, int rank,
                 DeviceCollectives& collectives, int64_t inbox_bytes) {
  const at::Tensor& result = parts[0];
  const std::vector<Range> shards = shards_of(reduction, result.numel());
  const int64_t size = std::ssize(shards);
  const int64_t even = (result.numel() + size - 1) / size;
  const int64_t stride =
      std::max<int64_t>(even, inbox_bytes / reduction.plan.parts() / result.element_size());
  const int64_t longest = std::ranges::max(shards, {}, &Range::size).size();
  for (int64_t done = 0; done < longest; done += stride) {
    std::vector<Range> slices = shards;
    for (Range& slice : slices) {
      slice = {std::min(slice.begin + done, slice.end),
               std::min(slice.begin + done + stride, slice.end)};
    }
    const at::Tensor sum = sum_slices(parts, reduction.plan, slices, rank, collectives);
    if (reduction.divisor != 1) sum.div_(reduction.divisor);
    cut_out(result, slices[rank]).copy_(sum);
  }
  if (!reduction.owned.empty()) return;

  const bool padded = even * size != result.numel();
  const at::Tensor all = padded ? at::empty({even * size}, result.options()) : result;
  if (padded) cut_out(all, shards[rank]).copy_(cut_out(result, shards[rank]));
  collectives.all_gather(all, all.narrow(0, rank * even, even));
  if (padded) result.copy_(all.narrow(0, 0, result.numel()));
}

}  // namespace

void sum_on_device(const std::vector<at::Tensor>& parts, const Reduction& reduction, int rank,
                   DeviceCollectives& collectives, int64_t inbox_bytes) {
  if (parts[0].numel() == 0) return;
  std::vector<at::Tensor> flat = parts;
  for (at::Tensor& part : flat) part = part.view(-1);
  if (reduction.ordered) {
    sum_ordered(flat, reduction, rank, collectives, inbox_bytes);
  } else {
    sum_unordered(flat[0], reduction, rank, collectives);
  }
}

}  // namespace lockstep
