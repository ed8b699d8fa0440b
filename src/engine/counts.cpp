#include "engine/counts.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <cstring>

namespace lockstep {
namespace {

// One term's count in one micro-batch: NaN if only the device knows it.
struct CountRecord {
  size_t loss;
  size_t term;
  double count;
};

// What all micro-batches of all ranks counted, in their order, by loss and term.
using CountTable = std::map<std::pair<size_t, size_t>, std::vector<double>>;

CountTable gather_counts(Communicator& comm, const std::vector<LossCounts>& local) {
  std::string bytes;
  for (const LossCounts& losses : local) {
    for (const auto& [loss, counts] : losses) {
      for (size_t term = 0; term < counts.size(); ++term) {
        const Count& count = counts[term];
        const CountRecord record{loss, term, count.on_device.defined() ? NAN : count.known};
        bytes.append(reinterpret_cast<const char*>(&record), sizeof record);
      }
    }
  }
  CountTable table;
  for (const std::string& theirs : comm.size() > 1 ? comm.all_gather(bytes) : std::vector{bytes}) {
    for (size_t offset = 0; offset < theirs.size(); offset += sizeof(CountRecord)) {
      CountRecord record{};
      std::memcpy(&record, theirs.data() + offset, sizeof record);
      table[{record.loss, record.term}].push_back(record.count);
    }
  }
  return table;
}

bool counts_are_even(const std::vector<double>& counts, int64_t micro_batches) {
  return std::ranges::count(counts, counts.front()) == micro_batches;
}

}  // namespace

std::set<size_t> uneven_losses(Communicator& comm, const std::vector<LossCounts>& local,
                               int64_t micro_batches) {
  std::set<size_t> uneven;
  if (micro_batches == 1 || local.front().empty()) return uneven;
  for (const auto& [place, counts] : gather_counts(comm, local)) {
    if (!counts_are_even(counts, micro_batches)) uneven.insert(place.first);
  }
  return uneven;
}

StepCounts::StepCounts(Communicator& comm, const std::vector<LossCounts>& local, int64_t first,
                       int64_t micro_batches)
    : micro_batches_(micro_batches) {
  std::set<Place> on_device;
  for (const auto& [place, counts] : gather_counts(comm, local)) {
    Total& total = totals_[place];
    total.even = counts_are_even(counts, micro_batches);
    for (const double count : counts) {
      if (std::isnan(count)) {
        on_device.insert(place);
      } else {
        total.count.known += count;
      }
    }
  }
  if (!on_device.empty()) add_on_device(comm, local, first, on_device);
}

// Each element of the table is zero on all ranks but one, so the all-reduce is exact.
void StepCounts::add_on_device(Communicator& comm, const std::vector<LossCounts>& local,
                               int64_t first, const std::set<Place>& places) {
  const at::Tensor table =
      at::zeros({std::ssize(places), micro_batches_}, at::device(comm.device()).dtype(at::kDouble));
  int64_t row = 0;
  for (const auto& [loss, term] : places) {
    for (int64_t i = 0; i < std::ssize(local); ++i) {
      const std::vector<Count>& counts = local[i].at(loss);
      if (term < counts.size() && counts[term].on_device.defined())
        table[row][first + i].copy_(counts[term].on_device);
    }
    ++row;
  }
  const Reduction sum{.plan = plan_sum(comm.size(), comm.size()), .ordered = false};
  comm.all_reduce({table.view(-1)}, sum)->wait();
  const at::Tensor sums = table.sum(1);
  row = 0;
  for (const Place& place : places) {
    Count& total = totals_.at(place).count;
    total.on_device = sums[row++] + total.known;
  }
}

void StepCounts::weigh(LossTerms& losses) const {
  const auto micro_batches = static_cast<double>(micro_batches_);
  for (const auto& [place, total] : totals_) {
    Terms& terms = losses.at(place.first);
    if (total.even || place.second >= terms.size()) continue;
    Term& term = terms[place.second];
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
