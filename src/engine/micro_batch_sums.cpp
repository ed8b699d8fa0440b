#include "engine/micro_batch_sums.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <limits>
#include <span>

namespace lockstep {
namespace {

// Concatenates the parts as float64, on the device if any part is there.
at::Tensor join(std::vector<at::Tensor> parts) {
  const auto placed = std::ranges::find_if_not(parts, &at::Tensor::is_cpu);
  const at::Device device = placed == parts.end() ? at::kCPU : placed->device();
  for (at::Tensor& part : parts) part = part.to(device, at::kDouble, /*non_blocking=*/true);
  return at::cat(parts);
}

}  // namespace

at::Tensor sum_over_micro_batches(Communicator& comm, const std::vector<at::Tensor>& local) {
  std::vector<std::pair<std::vector<int64_t>, std::vector<double>>> mine;
  for (const at::Tensor& part : local) {
    const at::Tensor host = part.to(at::kCPU, at::kDouble).contiguous();
    const auto* values = host.const_data_ptr<double>();
    mine.emplace_back(host.sizes().vec(), std::vector<double>(values, values + host.numel()));
  }
  at::Tensor total;
  for (auto& theirs : comm.all_gather(mine)) {
    for (auto& [shape, values] : theirs) {
      if (!total.defined()) total = at::zeros(shape, at::kDouble);
      if (!total.sizes().equals(shape))
        fail_input("micro-batches gave statistics of unequal shapes");
      total.add_(at::from_blob(values.data(), shape, at::kDouble));
    }
  }
  return total;
}

size_t Meter::add(const std::string& name, const Term& term) {
  const size_t place = places_;
  if (term.mean.defined() && term.mean.numel() != 1) fail("the metric {} is not one number", name);
  const auto place_of = [&](const at::Tensor& tensor) {
    return tensor.defined() ? std::optional(note(tensor)) : std::nullopt;
  };
  entries_.push_back(
      {name, place_of(term.mean), term.weight, term.count.known, place_of(term.count.on_device)});
  return place;
}

void Meter::refuse_if(const at::Tensor& wrong, std::string message) {
  refusals_.emplace_back(note(wrong), std::move(message));
}

size_t Meter::note(const at::Tensor& tensor) {
  open_.push_back((tensor.requires_grad() ? tensor.detach() : tensor).reshape(-1));
  return std::exchange(places_, places_ + tensor.numel());
}

void Meter::end_round() {
  entries_.emplace_back();
  if (!open_.empty()) rounds_.push_back(join(std::exchange(open_, {})));
}

void Meter::read_values() {
  end_round();
  const size_t known = values_.size();
  values_.resize(places_);
  if (places_ > known) {
    at::from_blob(&values_[known], {static_cast<int64_t>(places_ - known)}, at::kDouble)
        .copy_(join(std::exchange(rounds_, {})));
  }
  for (const auto& [place, message] : std::exchange(refusals_, {})) {
    if (values_[place] != 0) throw InputError(message);
  }
}

void Meter::share(Communicator& comm) {
  read_values();
  std::vector<Round> mine;
  Round round;
  for (Entry& entry : std::exchange(entries_, {})) {
    if (entry.name.empty()) {
      mine.push_back(std::exchange(round, {}));
      continue;
    }
    const double count = entry.count_place ? values_[*entry.count_place] : entry.count;
    const double sum = entry.place && count != 0 ? values_[*entry.place] * entry.weight * count : 0;
    // The least positive count changes no other, and keeps a mean of nothing from being 0/0.
    round.emplace_back(std::move(entry.name), sum,
                       std::max(count, std::numeric_limits<double>::min()));
  }
  const auto all = comm.all_gather(mine);
  for (size_t i = 0; i < mine.size(); ++i) {
    for (const std::vector<Round>& theirs : all)
      shared_.insert(shared_.end(), theirs.at(i).begin(), theirs.at(i).end());
  }
}

std::vector<double> Meter::gather_into(Communicator& comm, std::map<std::string, Mean>& means) {
  share(comm);
  return add_shared_to(shared_.size(), means);
}

std::vector<double> Meter::add_shared_to(size_t count, std::map<std::string, Mean>& means) {
  read_values();
  for (const auto& [name, sum, weight] : std::span(shared_).first(count)) {
    Mean& mean = means[name];
    mean.sum += sum;
    mean.count += weight;
  }
  shared_.clear();
  entries_.clear();
  places_ = 0;
  return std::exchange(values_, {});
}

}  // namespace lockstep
