#include "train/engine/sums.h"

#include <ATen/ATen.h>

#include <cstring>

namespace lockstep {
namespace {

template <class T>
void append_bytes(std::string& bytes, const T* values, size_t count) {
  bytes.append(reinterpret_cast<const char*>(values), count * sizeof(T));
}

}  // namespace

at::Tensor sum_over_micro_batches(Communicator& ranks, const std::vector<at::Tensor>& local) {
  std::string shape_bytes;
  std::string bytes;
  for (const at::Tensor& part : local) {
    if (part.sizes() != local[0].sizes())
      fail_input("micro-batches gave statistics of unequal shapes");
    const at::Tensor host = part.to(at::kCPU, at::kDouble).contiguous();
    append_bytes(bytes, host.const_data_ptr<double>(), host.numel());
  }
  if (!local.empty()) append_bytes(shape_bytes, local[0].sizes().data(), local[0].dim());
  shape_bytes = ranks.broadcast(std::move(shape_bytes));
  std::vector<int64_t> shape(shape_bytes.size() / sizeof(int64_t));
  std::ranges::copy(shape_bytes, reinterpret_cast<char*>(shape.data()));

  at::Tensor total = at::zeros(shape, at::kDouble);
  const at::Tensor part = at::empty_like(total);
  for (const std::string& theirs : ranks.all_gather(bytes)) {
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

void Meter::add(const std::string& name, const at::Tensor& value, double weight, double count) {
  entries_.push_back(
      {name, value.defined() ? value.detach().to(at::kDouble).reshape({}) : value, weight, count});
}

void Meter::gather_into(Communicator& ranks, std::map<std::string, Mean>& means) {
  std::string bytes;
  for (const Entry& entry : entries_) {
    const Mean part{entry.value.defined() ? entry.value.item<double>() * entry.weight : 0,
                    entry.count};
    append_bytes(bytes, entry.name.c_str(), entry.name.size() + 1);
    append_bytes(bytes, &part, 1);
  }
  entries_.clear();
  for (const std::string& theirs : ranks.all_gather(bytes)) {
    for (size_t offset = 0; offset < theirs.size();) {
      const size_t name_end = theirs.find('\0', offset);
      Mean part;
      std::memcpy(&part, theirs.data() + name_end + 1, sizeof part);
      Mean& mean = means[theirs.substr(offset, name_end - offset)];
      mean.sum += part.sum;
      mean.count += part.count;
      offset = name_end + 1 + sizeof part;
    }
  }
}

}  // namespace lockstep
