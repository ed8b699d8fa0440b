#include "engine/counts.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <tuple>

#include "pipeline/loss.h"

namespace lockstep {
namespace {

// Collective. Returns the counts of all ranks' micro-batches in order, by loss and term. A count
// that only the device knows is NaN.
auto gather_counts(Communicator& comm, const std::vector<LossCounts>& local) {
  std::vector<std::tuple<size_t, size_t, double>> mine;
  for (const LossCounts& losses : local) {
    for (const auto& [loss, counts] : losses) {
      for (size_t term = 0; term < counts.size(); ++term)
        mine.emplace_back(loss, term, counts[term].on_device.defined() ? NAN : counts[term].known);
    }
  }
  std::map<std::pair<size_t, size_t>, std::vector<double>> table;
  for (const auto& theirs : comm.all_gather(mine)) {
    for (const auto& [loss, term, count] : theirs) table[{loss, term}].push_back(count);
  }
  return table;
}

bool counts_are_even(const std::vector<double>& counts, int64_t micro_batches) {
  return std::ranges::count(counts, counts.front()) == micro_batches;
}

}  // namespace

void LossWeighting::begin(std::vector<LossCounts> counted) {
  counted_ = std::move(counted);
  assumed_even_.assign(counted_.size(), {});
  totals_.clear();
}

bool LossWeighting::find_uneven_losses() {
  if (micro_batches_ == 1 || assumed_even_.front().empty()) return false;
  const size_t known = uneven_.size();
  for (const auto& [id, counts] : gather_counts(comm_, assumed_even_)) {
    if (!counts_are_even(counts, micro_batches_)) uneven_.insert(id.first);
  }
  return uneven_.size() > known;
}

void LossWeighting::add_up_counts() {
  std::set<TermId> on_device;
  for (const auto& [id, counts] : gather_counts(comm_, counted_)) {
    Total& total = totals_[id];
    total.even = counts_are_even(counts, micro_batches_);
    for (const double count : counts) {
      if (std::isnan(count)) {
        on_device.insert(id);
      } else {
        total.count.known += count;
      }
    }
  }
  if (!on_device.empty()) add_on_device(on_device);
}

// Each element of the table is zero on all ranks but one, so the all-reduce is exact.
void LossWeighting::add_on_device(const std::set<TermId>& ids) {
  const at::Tensor table =
      at::zeros({std::ssize(ids), micro_batches_}, at::device(comm_.device()).dtype(at::kDouble));
  int64_t row = 0;
  for (const auto& [loss, term] : ids) {
    for (int64_t i = 0; i < std::ssize(counted_); ++i) {
      const std::vector<Count>& counts = counted_[i].at(loss);
      if (term < counts.size() && counts[term].on_device.defined())
        table[row][first_ + i].copy_(counts[term].on_device);
    }
    ++row;
  }
  const Reduction sum{.plan = plan_sum(comm_.size(), comm_.size()), .ordered = false};
  comm_.all_reduce({table.view(-1)}, sum)->wait();
  const at::Tensor sums = table.sum(1);
  row = 0;
  for (const TermId& id : ids) {
    Count& total = totals_.at(id).count;
    total.on_device = sums[row++] + total.known;
  }
}

void LossWeighting::weigh(size_t index, LossTerms& losses) {
  for (const auto& [loss, terms] : losses)
    (uneven_.contains(loss) ? counted_ : assumed_even_)[index].try_emplace(loss, counts_of(terms));
  if (index == 0 && !counted_[0].empty()) add_up_counts();
  apply(losses);
}

void LossWeighting::apply(LossTerms& losses) const {
  const auto micro_batches = static_cast<double>(micro_batches_);
  for (const auto& [id, total] : totals_) {
    Terms& terms = losses.at(id.first);
    if (total.even || id.second >= terms.size()) continue;
    Term& term = terms[id.second];
    const Count& own = term.count;
    if (!total.count.on_device.defined() && !own.on_device.defined()) {
      term.weight *= own.known == 0 ? 0 : own.known * micro_batches / total.count.known;
      continue;
    }
    const at::Tensor count =
        own.on_device.defined() ? own.on_device : at::full_like(total.count.on_device, own.known);
    term.mean = term.mean * total.count.divide(count * micro_batches).to(term.mean.scalar_type());
  }
}

}  // namespace lockstep
