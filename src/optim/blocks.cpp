#include "optim/blocks.h"

#include <ATen/ops/zeros.h>

#include <algorithm>

#include "core/error.h"
#include "core/tensor/parallel.h"

namespace lockstep {

std::vector<Block> blocks_of(const std::vector<at::Tensor>& tensors) {
  constexpr int64_t kBlock = int64_t{1} << 16U;
  std::vector<Block> blocks;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (!tensors[i].defined()) continue;
    if (!tensors[i].is_contiguous()) fail("an optimiser was given a tensor that is not contiguous");
    const int64_t size = tensors[i].numel();
    for (int64_t begin = 0; begin < size; begin += kBlock) {
      blocks.push_back({i, begin, std::min(kBlock, size - begin)});
    }
  }
  return blocks;
}

void for_each_block(size_t count, const std::function<void(size_t)>& work) {
  parallel_ranges(static_cast<int64_t>(count), 4, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) work(static_cast<size_t>(i));
  });
}

std::vector<at::Tensor> flat_zeros_like(const std::vector<at::Tensor>& like) {
  if (like.empty()) return {};
  const auto padded = [](const at::Tensor& tensor) { return (tensor.numel() + 15) / 16 * 16; };
  int64_t total = 0;
  for (const at::Tensor& tensor : like) {
    if (tensor.dtype() != like[0].dtype()) fail_input("a phase's parameters must share one type");
    total += padded(tensor);
  }
  const at::Tensor flat = at::zeros({total}, like[0].options());
  std::vector<at::Tensor> views;
  int64_t offset = 0;
  for (const at::Tensor& tensor : like) {
    views.push_back(flat.narrow(0, offset, tensor.numel()).view(tensor.sizes()));
    offset += padded(tensor);
  }
  return views;
}

}  // namespace lockstep
