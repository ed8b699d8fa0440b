#include "engine/sums.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cstring>
#include <limits>

namespace lockstep {
namespace {

template <class T>
void append_bytes(std::string& bytes, const T* values, size_t count) {
  bytes.append(reinterpret_cast<const char*>(values), count * sizeof(T));
}

// One float64 vector, on the device if any part is.
at::Tensor join(std::vector<at::Tensor> parts) {
  const auto placed = std::ranges::find_if_not(parts, &at::Tensor::is_cpu);
  const at::Device device = placed == parts.end() ? at::kCPU : placed->device();
  for (at::Tensor& part : parts) part = part.to(device, at::kDouble, /*non_blocking=*/true);
  return at::cat(parts);
}

void add_round(std::string_view& bytes, std::map<std::string, Mean>& means) {
  while (!bytes.empty()) {
    const std::string name(bytes.substr(0, bytes.find('\0')));
    Mean part;
    std::memcpy(&part, bytes.data() + name.size() + 1, sizeof part);
    bytes.remove_prefix(name.size() + 1 + sizeof part);
    if (name.empty()) return;
    Mean& mean = means[name];
    mean.sum += part.sum;
    mean.count += part.count;
  }
}

}  // namespace

at::Tensor sum_over_micro_batches(Communicator& comm, const std::vector<at::Tensor>& local) {
  std::string shape_bytes;
  std::string bytes;
  for (const at::Tensor& part : local) {
    if (part.sizes() != local[0].sizes())
      fail_input("micro-batches gave statistics of unequal shapes");
    const at::Tensor host = part.to(at::kCPU, at::kDouble).contiguous();
    append_bytes(bytes, host.const_data_ptr<double>(), host.numel());
  }
  if (!local.empty()) append_bytes(shape_bytes, local[0].sizes().data(), local[0].dim());
  shape_bytes = comm.broadcast(std::move(shape_bytes));
  std::vector<int64_t> shape(shape_bytes.size() / sizeof(int64_t));
  std::ranges::copy(shape_bytes, reinterpret_cast<char*>(shape.data()));

  at::Tensor total = at::zeros(shape, at::kDouble);
  const at::Tensor part = at::empty_like(total);
  for (const std::string& theirs : comm.all_gather(bytes)) {
    if (theirs.empty()) continue;
    if (part.nbytes() == 0 || theirs.size() % part.nbytes() != 0) {
      fail_input("micro-batches gave statistics of unequal shapes");
    }
    for (size_t offset = 0; offset < theirs.size(); offset += part.nbytes()) {
      std::memcpy(part.data_ptr(), theirs.data() + offset, part.nbytes());
      total.add_(part);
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

std::vector<double> Meter::gather_into(Communicator& comm, std::map<std::string, Mean>& means) {
  end_round();
  std::vector<double> values(std::exchange(places_, 0));
  if (!values.empty()) {
    at::from_blob(values.data(), {std::ssize(values)}, at::kDouble)
        .copy_(join(std::exchange(rounds_, {})));
  }
  for (const auto& [place, message] : std::exchange(refusals_, {})) {
    if (values[place] != 0) throw InputError(message);
  }
  std::string bytes;
  for (const Entry& entry : std::exchange(entries_, {})) {
    const double count = entry.count_place ? values[*entry.count_place] : entry.count;
    // The least positive count changes no other, and keeps a mean of nothing from being 0/0.
    Mean part{0, std::max(count, std::numeric_limits<double>::min())};
    if (entry.place && count != 0) part.sum = values[*entry.place] * entry.weight * count;
    append_bytes(bytes, entry.name.c_str(), entry.name.size() + 1);
    append_bytes(bytes, &part, 1);
  }
  const std::vector<std::string> all = comm.all_gather(bytes);
  std::vector<std::string_view> unread(all.begin(), all.end());
  while (!unread[0].empty()) {
    for (std::string_view& theirs : unread) add_round(theirs, means);
  }
  return values;
}

}  // namespace lockstep
