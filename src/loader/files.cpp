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
#include "media/raster_window.h"
#include "store/stored_item.h"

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

// The size to which `pack` would have shrunk a picture of this size, if to any.
std::optional<PixelSize> packed_size(PixelSize size, const std::optional<PictureCrop>& crop) {
  if (!crop || crop->short_side == 0 || std::min(size.height, size.width) <= crop->short_side)
    return {};
  return with_short_side(size, crop->short_side);
}

WindowRequest request_for(PixelSize size, const DataOptions& options,
                          const std::optional<PictureCrop>& crop) {
  const Pick pick =
      crop ? validation_pick(*crop, size) : Pick{0, size, {size, {0, 0, size.height, size.width}}};
  return {.picture = size,
          .used = pick.used,
          .size = pick.crop.size,
          .window = pick.crop.window,
          .filter = options.filter == "bicubic" ? ResizeFilter::kBicubic : ResizeFilter::kBilinear,
          .shrink_in_decoder = options.fast_decode};
}

/// `write` is given the request and the planes to fill.
template <class Write>
at::Tensor tensor_of_planes(PixelSize size, const DataOptions& options,
                            const std::optional<PictureCrop>& crop, const Write& write) {
  const ValueRule rule(options, StoreKind::kImage);
  rule.check_channels(3);
  WindowRequest request = request_for(size, options, crop);
  request.levels = rule.levels();
  const PixelWindow& window = request.window;
  const at::Tensor tensor = at::empty({1, 3, window.height, window.width}, at::kFloat);
  write(request,
        Planes{tensor.mutable_data_ptr<float>(), window.width, window.height * window.width});
  return crop ? fill_crop(tensor, *crop, options.padding(StoreKind::kImage)) : tensor;
}

/// `file` holds the bytes that `image` was decoded from, if it came from a file.
at::Tensor tensor_of_image(Image image, std::string_view file, const DataOptions& options,
                           const std::optional<PictureCrop>& crop) {
  PixelSize size{image.height, image.width};
  if (const std::optional<PixelSize> packed = packed_size(size, crop)) {
    image.pixels = resize_rgb(image.pixels.data(), size, *packed, ResizeFilter::kBicubic);
    size = *packed;
    file = {};
  }
  return tensor_of_planes(size, options, crop,
                          [&](const WindowRequest& request, const Planes& out) {
                            // In validation the JPEG decoder does the first part of a large
                            // reduction, which moves pixels.
                            if (options.fast_decode && 2 * request.size.width <= size.width &&
                                sniff_format(file) == Format::kJpeg) {
                              decode_window(file, request, out);
                            } else {
                              rgb_window(image.pixels.data(), request, out);
                            }
                          });
}

at::Tensor tensor_of_deep_image(Raster picture, const DataOptions& options,
                                const std::optional<PictureCrop>& crop) {
  if (const auto packed = packed_size({picture.height, picture.width}, crop)) {
    picture = resize_deep(picture, *packed, ResizeFilter::kBicubic);
  }
  return tensor_of_planes(
      {picture.height, picture.width}, options, crop,
      [&](const WindowRequest& request, const Planes& out) { deep_window(picture, request, out); });
}

at::Tensor tensor_of_mask(Raster mask, const DataOptions& options,
                          const std::optional<PictureCrop>& crop) {
  if (const auto packed = packed_size({mask.height, mask.width}, crop))
    mask = resize_mask(mask, *packed);
  const WindowRequest request = request_for({mask.height, mask.width}, options, crop);
  const ValueRule rule(options, StoreKind::kMask);
  rule.check_channels(1);
  const at::Tensor tensor =
      at::empty({1, request.window.height, request.window.width}, rule.dtype(Encoding::kUint16));
  NumberWriter{rule, Encoding::kUint16, 0, tensor.scalar_type(), tensor.data_ptr(), tensor.numel()}
      .write(mask_window(mask, request).data(), 0, tensor.numel());
  return crop ? fill_crop(tensor, *crop, options.padding(StoreKind::kMask)) : tensor;
}

at::Tensor tensor_of_array(PackedItem item, const DataOptions& options,
                           const std::optional<PictureCrop>& crop) {
  const at::Tensor whole = tensor_of_numbers(std::move(item), StoreKind::kArray, options);
  return crop ? crop_array(whole, *crop, options.padding(StoreKind::kArray)) : whole;
}

LoadedFile loaded_audio(Audio audio, const DataOptions& options,
                        std::optional<int64_t> sample_rate) {
  const int64_t rate = sample_rate.value_or(audio.sample_rate);
  audio = resample(std::move(audio), rate);
  return {tensor_of_numbers({.encoding = Encoding::kFloat32,
                             .shape = {audio.channels, audio.frames()},
                             .bytes = {reinterpret_cast<const char*>(audio.samples.data()),
                                       audio.samples.size() * sizeof(float)}},
                            StoreKind::kAudio, options),
          rate};
}

template <class Make>
LoadedFile naming(const std::string& source, const Make& make) {
  try {
    return make();
  } catch (const OptionError& error) {
    fail_input("{}: `{}` {}", source, error.key, error.what());
  } catch (const InputError& error) {
    fail_input("{}: {}", source, error.what());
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
                     std::optional<int64_t> sample_rate, const std::optional<PictureCrop>& crop,
                     int64_t channels) {
  if (kind == StoreKind::kArray) {
    Array array = read_array(file);
    PackedItem item{.encoding = encoding_named(element_name(array.type)).value(),
                    .shape = std::move(array.shape),
                    .bytes = std::move(array.bytes)};
    return naming(file.string(),
                  [&] { return LoadedFile{tensor_of_array(std::move(item), options, crop)}; });
  }
  const InputFile input(file);
  return naming(file.string(), [&]() -> LoadedFile {
    if (kind == StoreKind::kAudio)
      return loaded_audio(decode_audio(input, {}, channels), options, sample_rate);
    const std::string bytes = read_media(input, {});
    if (kind == StoreKind::kMask) return {tensor_of_mask(decode_mask(bytes), options, crop)};
    if (probe_image(bytes).bits > 8)
      return {tensor_of_deep_image(decode_deep_image(bytes), options, crop)};
    return {tensor_of_image(decode_image(bytes), bytes, options, crop)};
  });
}

LoadedFile load_item(const Store& store, int64_t item, const DataOptions& options,
                     std::optional<int64_t> sample_rate, const std::optional<PictureCrop>& crop,
                     int64_t channels) {
  const StoredItem stored(store, item);
  return naming(store.describe(item), [&]() -> LoadedFile {
    if (store.kind() == StoreKind::kAudio) {
      return loaded_audio(with_channels(stored.audio(), channels), options, sample_rate);
    }
    if (store.kind() == StoreKind::kArray) {
      return {tensor_of_array(
          {.encoding = stored.encoding, .shape = stored.shape, .bytes = stored.bytes}, options,
          crop)};
    }
    if (store.kind() == StoreKind::kMask) return {tensor_of_mask(stored.raster(), options, crop)};
    if (stored.encoding == Encoding::kPng16)
      return {tensor_of_deep_image(stored.raster(), options, crop)};
    const bool is_jpeg = stored.encoding == Encoding::kJpeg;
    return {tensor_of_image(stored.image(), is_jpeg ? stored.bytes : std::string_view(), options,
                            crop)};
  });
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
