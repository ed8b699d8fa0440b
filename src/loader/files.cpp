#include "loader/files.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "loader/sample_reader.h"
#include "loader/sample_values.h"
#include "media/array.h"
#include "media/audio.h"
#include "media/image.h"
#include "media/image_window.h"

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

// The middle of a picture of this size, as validation takes it.
Pick validation_pick(const PictureCrop& crop, PixelSize size) {
  CropRule rule = crop_rule_of(crop.leader, CropAxes::kPlane);
  rule.multiple = crop.multiple;
  rule.align = std::lcm(rule.align, crop.multiple);
  const auto of_leader = [&](int64_t length) {
    return length * crop.ratio.denominator / crop.ratio.numerator / crop.multiple * crop.multiple;
  };
  const PixelSize used{of_leader(size.height), of_leader(size.width)};
  if (used.height == 0 || used.width == 0) fail_input("it is too small for the table's `ratio`");
  return scaled_pick({0, used, centre_crop(rule, used)}, 0, crop.ratio, CropAxes::kPlane);
}

// Brings [..., H, W] up to the size of the crop, as the table's `short_items` says.
at::Tensor fill_crop(const at::Tensor& tensor, const PictureCrop& crop, double pad_value) {
  const std::vector<int64_t>& sides = crop.leader.crop;
  if (sides.empty()) return tensor;
  const PixelSize full = scaled_size({sides.front(), sides.back()}, crop.ratio, CropAxes::kPlane);
  const PixelSize found{tensor.size(-2), tensor.size(-1)};
  if (found == full) return tensor;
  if (crop.leader.short_items == "pad") {
    return at::constant_pad_nd(tensor, {0, full.width - found.width, 0, full.height - found.height},
                               pad_value);
  }
  if (crop.leader.short_items != "repeat") {
    fail_input(
        "it is smaller than the crop of {}x{}, so validation would not take it; set the data "
        "table's short_items = \"pad\", or the input's whole = true",
        full.height, full.width);
  }
  return tensor.tile({(full.height / found.height) + 1, (full.width / found.width) + 1})
      .narrow(-2, 0, full.height)
      .narrow(-1, 0, full.width)
      .contiguous();
}

at::Tensor crop_array(const at::Tensor& tensor, const PictureCrop& crop, double pad_value) {
  if (crop.leader.crop.size() != 2) return tensor;
  if (tensor.dim() < 3) fail_input("it has too few axes to crop");
  const PixelWindow window = validation_pick(crop, {tensor.size(-2), tensor.size(-1)}).crop.window;
  return fill_crop(tensor.narrow(-2, window.top, window.height)
                       .narrow(-1, window.left, window.width)
                       .contiguous(),
                   crop, pad_value);
}

at::Tensor tensor_of_image(const fs::path& file, Image image, const DataOptions& options,
                           const std::optional<PictureCrop>& crop) {
  const ValueRule rule(options, StoreKind::kImage);
  rule.check_channels(3);
  PixelSize size{image.height, image.width};
  const bool shrunk =
      crop && crop->short_side > 0 && std::min(size.height, size.width) > crop->short_side;
  if (shrunk) {  // The picture is shrunk as `pack` would have stored it.
    const PixelSize stored = with_short_side(size, crop->short_side);
    image.pixels = resize_rgb(image.pixels.data(), size, stored, ResizeFilter::kBicubic);
    size = stored;
  }
  const Pick pick =
      crop ? validation_pick(*crop, size) : Pick{0, size, {size, {0, 0, size.height, size.width}}};
  const PixelWindow& window = pick.crop.window;
  const WindowRequest request{
      .picture = size,
      .used = pick.used,
      .size = pick.crop.size,
      .window = window,
      .filter = options.filter == "bicubic" ? ResizeFilter::kBicubic : ResizeFilter::kBilinear,
      .shrink_in_decoder = options.fast_decode,
      .levels = rule.levels()};
  const at::Tensor tensor = at::empty({1, 3, window.height, window.width}, at::kFloat);
  const Planes planes{tensor.mutable_data_ptr<float>(), window.width, window.height * window.width};
  // In validation the JPEG decoder does the first part of a large reduction, which moves pixels.
  if (!shrunk && options.fast_decode && 2 * request.size.width <= size.width) {
    decode_window(read_file(file), request, planes);
  } else {
    rgb_window(image.pixels.data(), request, planes);
  }
  return crop ? fill_crop(tensor, *crop, options.pad_value.value_or(0)) : tensor;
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

PictureCrop::PictureCrop(const DataTables& tables, const std::string& key,
                         int64_t stored_short_side)
    : short_side(stored_short_side) {
  const auto leader_of = [&](const std::string& name) {
    const DataOptions& table = tables.at(name);
    const auto other = tables.find(table.paired_with);
    return other != tables.end() && table.share_crop && other->second.has_transforms()
               ? other->first
               : name;
  };
  const std::string leading = leader_of(key);
  leader = tables.at(leading);
  if (leading != key) ratio = tables.at(key).size_ratio();
  for (const auto& [name, table] : tables) {
    if (name != leading && leader_of(name) == leading)
      multiple = std::lcm(multiple, table.size_ratio().denominator);
  }
}

LoadedFile load_file(const fs::path& file, StoreKind kind, const DataOptions& options,
                     std::optional<int64_t> sample_rate, const std::optional<PictureCrop>& crop) {
  if (kind == StoreKind::kImage) {
    Image image = read_image(file);
    return {
        naming_file(file, [&] { return tensor_of_image(file, std::move(image), options, crop); })};
  }
  if (kind == StoreKind::kArray) {
    Array array = read_array(file);
    PackedItem item{.encoding = encoding_named(element_name(array.type)).value(),
                    .shape = std::move(array.shape),
                    .bytes = std::move(array.bytes)};
    return {naming_file(file, [&] {
      const at::Tensor whole = tensor_of_numbers(std::move(item), kind, options);
      return crop ? crop_array(whole, *crop, options.pad_value.value_or(0)) : whole;
    })};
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
