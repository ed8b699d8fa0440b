#include "store/loader/files.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <cmath>

#include "media/array.h"
#include "media/audio.h"
#include "media/image.h"
#include "media/image_window.h"
#include "store/loader/sample_values.h"

namespace lockstep {
namespace {

/// The first axis that is not the one of time.
size_t channel_axis_of(const DataOptions& options, size_t rank) {
  return options.axis == 0 || options.axis == -static_cast<int64_t>(rank) ? 1 : 0;
}

at::Tensor tensor_of_numbers(PackedItem item, StoreKind kind, const DataOptions& options) {
  measure(item, kind);
  if (!std::isfinite(item.moments.front().sum)) fail_input("it holds a value that is not finite");
  const ValueRule rule(options, kind);
  std::vector<int64_t> shape = rule.reshaped(item.shape);
  const size_t channel_axis = channel_axis_of(options, shape.size());
  rule.check_channels(channel_axis < shape.size() ? shape[channel_axis] : 1);
  int64_t channel_stride = 1;
  for (size_t axis = channel_axis + 1; axis < shape.size(); ++axis) channel_stride *= shape[axis];

  shape.insert(shape.begin(), 1);
  at::Tensor tensor = at::empty(shape, rule.dtype(item.encoding));
  NumberWriter{rule,          item.encoding, item.peak, tensor.scalar_type(), tensor.data_ptr(),
               channel_stride}
      .write(item.bytes.data(), 0, tensor.numel());
  return tensor;
}

at::Tensor tensor_of_image(const Image& image, const DataOptions& options) {
  const ValueRule rule(options, StoreKind::kImage);
  rule.check_channels(3);
  const PixelSize size{image.height, image.width};
  at::Tensor tensor = at::empty({1, 3, size.height, size.width}, at::kFloat);
  rgb_window(image.pixels.data(),
             {.picture = size,
              .used = size,
              .size = size,
              .window = {0, 0, size.height, size.width},
              .levels = rule.levels()},
             {tensor.mutable_data_ptr<float>(), size.width, size.height * size.width});
  return tensor;
}

template <class Make>
at::Tensor naming_file(const fs::path& file, Make make) {
  try {
    return make();
  } catch (const OptionError& error) {
    fail_input("{}: `{}` {}", file.string(), error.key, error.what());
  } catch (const InputError& error) {
    fail_input("{}: {}", file.string(), error.what());
  }
}

}  // namespace

LoadedFile load_file(const fs::path& file, StoreKind kind, const DataOptions& options,
                     std::optional<int64_t> sample_rate) {
  if (kind == StoreKind::kImage) {
    const Image image = read_image(file);
    return {naming_file(file, [&] { return tensor_of_image(image, options); })};
  }
  if (kind == StoreKind::kArray) {
    Array array = read_array(file);
    PackedItem item{.encoding = encoding_named(element_name(array.type)).value(),
                    .shape = std::move(array.shape),
                    .bytes = std::move(array.bytes)};
    return {naming_file(file, [&] { return tensor_of_numbers(std::move(item), kind, options); })};
  }
  Audio audio = read_audio(file);
  const int64_t rate = sample_rate.value_or(audio.sample_rate);
  const auto make = [&] {
    const std::vector<float> samples = resample(std::move(audio), rate).samples;
    return tensor_of_numbers(
        {.encoding = Encoding::kFloat32,
         .shape = {1, std::ssize(samples)},
         .bytes = {reinterpret_cast<const char*>(samples.data()), samples.size() * sizeof(float)}},
        kind, options);
  };
  return {naming_file(file, make), rate};
}

at::Tensor restore_values(const at::Tensor& tensor, const DataOptions& options) {
  if (!options.normalize) return options.scale.value == 1 ? tensor : tensor / options.scale.value;
  const auto per_channel = [&](const std::vector<double>& values) {
    std::vector<int64_t> shape(tensor.dim(), 1);
    if (values.size() > 1) {
      shape.at(1 + channel_axis_of(options, shape.size() - 1)) = std::ssize(values);
    }
    return at::tensor(values, at::kDouble).to(tensor.options()).view(shape);
  };
  return (tensor * per_channel(options.normalize->std) + per_channel(options.normalize->mean)) /
         options.scale.value;
}

}  // namespace lockstep
