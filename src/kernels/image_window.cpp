#include "kernels/image_window.h"

#include <ATen/ops/constant_pad_nd.h>

#include <algorithm>
#include <cstdlib>

#include "kernels/kernel_choice.h"

namespace lockstep {
namespace {

/// Lists the pixel that each position of a padded axis shows, or -1 where it shows zero.
std::vector<int64_t> padded_axis(int64_t size, int64_t before, int64_t after, Border border) {
  const int64_t period = std::max<int64_t>(2 * (size - 1), 1);
  std::vector<int64_t> pixels;
  for (int64_t i = -before; i < size + after; ++i) {
    const int64_t phase = std::abs(i) % period;
    const bool shown = border == Border::kReflect || (i >= 0 && i < size);
    pixels.push_back(shown ? std::min(phase, period - phase) : -1);
  }
  return pixels;
}

}  // namespace

ImageWindow::ImageWindow(at::Tensor maps, Border border, bool upsampled) : maps_(std::move(maps)) {
  TORCH_CHECK(maps_.is_contiguous(at::MemoryFormat::ChannelsLast) &&
                  maps_.size(1) % kernels::kChannelUnit == 0,
              "a kernel cannot read maps of shape ", maps_.sizes(), " and strides ",
              maps_.strides());
  const int shift = upsampled ? 1 : 0;
  const int64_t padding = border == Border::kNone ? 0 : 1;
  for (const auto& [table, dim] : {std::pair{&rows_, 2}, {&columns_, 3}}) {
    *table = padded_axis(maps_.size(dim) << shift, padding, padding, border);
    for (int64_t& pixel : *table) pixel >>= shift;
    table->resize(table->size() + kernels::kWinogradSide - 1, -1);
  }
}

kernels::Window ImageWindow::operator()(int64_t sample) const {
  return {.data = address_of(maps_, sample),
          .height = maps_.size(2),
          .width = maps_.size(3),
          .channels = maps_.size(1),
          .rows = rows_.data(),
          .columns = columns_.data()};
}

at::Tensor channels_last(const at::Tensor& maps) {
  return maps.contiguous(at::MemoryFormat::ChannelsLast);
}

at::Tensor with_whole_vectors(const at::Tensor& tensor, int64_t dim) {
  if (!tensor.defined() || tensor.size(dim) % kernels::kChannelUnit == 0) return tensor;
  std::vector<int64_t> padding(2 * (tensor.dim() - dim), 0);
  padding.back() = kernels::kChannelUnit - tensor.size(dim) % kernels::kChannelUnit;
  return at::constant_pad_nd(tensor, padding);
}

}  // namespace lockstep
