#include "loader/sample_reader.h"

#include <c10/util/accumulate.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "core/tensor/value.h"
#include "media/raster_window.h"
#include "store/shard.h"

namespace lockstep {
namespace {

// Each thread keeps one scratch buffer, so that reading a sample allocates nothing.
std::vector<uint8_t>& thread_read_buffer() {
  thread_local std::vector<uint8_t> buffer;
  return buffer;
}

/// Fills what lies outside the top left `filled` of each [height, width] plane.
template <class T>
void fill_outside(T* sample, int64_t planes, PixelSize size, PixelSize filled, bool repeat, T pad) {
  const bool tiles = repeat && filled.height > 0 && filled.width > 0;
  for (T* plane = sample; planes-- > 0; plane += size.height * size.width) {
    for (int64_t y = 0; y < size.height; ++y) {
      for (int64_t x = y < filled.height ? filled.width : 0; x < size.width; ++x) {
        plane[(y * size.width) + x] =
            tiles ? plane[((y % filled.height) * size.width) + (x % filled.width)] : pad;
      }
    }
  }
}

// A one-bit or two-colour file stores white as 1, which the usual scale would all but erase.
void check_white_is_255(const Store& store) {
  for (const Store::Part& part : store.parts()) {
    if (part.appended > 0) continue;  // Its run has passed this check, and the tallies have grown.
    const auto& tallies = part.manifest.tallies;
    const auto has = [&](int number) {
      return tallies.contains(fmt::format("{}{}", kClassTally, number));
    };
    const auto classes = std::ranges::count_if(
        tallies, [](const auto& tally) { return tally.first.starts_with(kClassTally); });
    if (!has(1) || classes != std::ranges::count_if(std::array{0, 1, 255}, has)) continue;
    fail_option("scale", "takes white for 255, but {} has {}", part.folder.string(),
                has(255) ? "both 1 and 255; save all of its masks in one way"
                         : "masks of zeros and ones; say dtype = \"float32\" in its place");
  }
}

}  // namespace

SampleReader::SampleReader(std::shared_ptr<const Store> store, const DataOptions& options,
                           std::span<const int64_t> items, std::optional<CropAxes> array_axes)
    : store_(std::move(store)),
      values_(options, store_->kind()),
      pad_value_(options.padding(store_->kind())),
      filter_(options.filter == "bicubic" ? ResizeFilter::kBicubic : ResizeFilter::kBilinear),
      fast_decode_(options.fast_decode) {
  const std::string folder = store_->folder().string();
  const StoreSettings& settings = store_->settings();
  if (!options.kind.empty() && options.kind != name_of(settings.kind)) {
    fail_option("store", "must be of kind \"{}\", but {} is of kind \"{}\"", options.kind, folder,
                name_of(settings.kind));
  }
  options.check_applies_to(settings.kind);
  if (options.sample_rate && *options.sample_rate != settings.sample_rate) {
    fail_option("sample_rate",
                "is {0} Hz, but {1} holds {2} Hz; pack it again with --sample-rate {0}",
                *options.sample_rate, folder, settings.sample_rate);
  }
  dtype_ = values_.dtype(store_->encoding(items.front()));
  for (const int64_t item : items) {
    check_expectations(options, item);
    if (values_.dtype(store_->encoding(item)) != dtype_) dtype_ = c10::kFloat;
  }

  shape_ = values_.reshaped(store_->shape(items.front()));
  if (settings.kind == StoreKind::kArray) {
    choose_array_axes(options, items, array_axes);
  } else {
    axes_ = settings.kind == StoreKind::kAudio ? CropAxes::kSequence : CropAxes::kPlane;
    first_axis_ = settings.kind == StoreKind::kMask ? 0 : 1;
  }
  if (settings.kind == StoreKind::kAudio) check_channels(items);
  if (settings.kind == StoreKind::kMask && std::abs((255 * options.scale.value) - 1) < 0.01)
    check_white_is_255(*store_);
  if (settings.kind == StoreKind::kMask && dtype_ == c10::kLong &&
      !(pad_value_ == std::trunc(pad_value_) && std::abs(pad_value_) <= INT32_MAX)) {
    fail_option("pad_value", "of masks must be a label, but is {}", pad_value_);
  }
  const int64_t end_axis = first_axis_ + static_cast<int64_t>(axes_);
  before_ = c10::multiply_integers(std::span(shape_).first(first_axis_));
  after_ = c10::multiply_integers(std::span(shape_).subspan(end_axis));
  const int64_t channel_axis = first_axis_ > 0 ? 0 : end_axis;
  values_.check_channels(channel_axis < std::ssize(shape_) ? shape_[channel_axis] : 1);
}

void SampleReader::check_expectations(const DataOptions& options, int64_t item) const {
  const int64_t label = store_->label(item);
  if (options.classes && label == kNoLabel) {
    fail_option("classes", "needs labels, but {} has none; pack the store with --labels",
                store_->describe(item));
  }
  if (options.classes && (label < 0 || label >= *options.classes)) {
    fail_option("classes", "is {}, but {} has the label {}", *options.classes,
                store_->describe(item), label);
  }
  if (!options.shape) return;
  const std::vector<int64_t> shape = values_.reshaped(store_->shape(item));
  const auto allows = [](int64_t stated, int64_t found) { return stated == -1 || stated == found; };
  if (!std::ranges::equal(*options.shape, shape, allows)) {
    fail_option("shape", "is {}, but {} is {}", format_shape(*options.shape),
                store_->describe(item), format_shape(shape));
  }
}

void SampleReader::check_channels(std::span<const int64_t> items) const {
  for (const int64_t item : items) {
    const int64_t channels = store_->shape(item).front();
    if (channels == shape_.front()) continue;
    fail_input("{} has {} channels, but {} has {}; pack both with the same --channels",
               store_->describe(item), channels, store_->describe(items.front()), shape_.front());
  }
}

void SampleReader::choose_array_axes(const DataOptions& options, std::span<const int64_t> items,
                                     std::optional<CropAxes> wanted) {
  const auto rank = std::ssize(shape_);
  std::vector<int64_t> differing(rank, -1);  // For each axis, an item that differs along it.
  const auto fail_unlike = [&](int64_t item) {
    fail_input("arrays may differ only along the axis that is cropped, but {} is {} and {} is {}",
               store_->name(items.front()), format_shape(shape_), store_->name(item),
               format_shape(values_.reshaped(store_->shape(item))));
  };
  for (const int64_t item : items) {
    const std::vector<int64_t> shape = values_.reshaped(store_->shape(item));
    if (std::ssize(shape) != rank) fail_unlike(item);
    for (int64_t axis = 0; axis < rank; ++axis) {
      if (shape[axis] != shape_[axis]) differing[axis] = item;
    }
  }
  const int64_t varying =
      std::ranges::find_if(differing, [](int64_t item) { return item >= 0; }) - differing.begin();
  axes_ = wanted.value_or(array_axes_of(options, varying < rank));
  const auto count = static_cast<int64_t>(axes_);
  if (rank < count)
    fail_input("arrays of shape {} have too few axes to crop", format_shape(shape_));
  if (options.flip && axes_ != CropAxes::kPlane) {
    fail_option("flip", "of arrays needs a crop of two lengths, or none");
  }
  if (axes_ == CropAxes::kSequence) {
    first_axis_ = options.axis.value_or(varying < rank ? varying : -1);
    if (first_axis_ < -rank || first_axis_ >= rank) {
      fail_option("axis", "is {}, but the arrays are {}", first_axis_, format_shape(shape_));
    }
    if (first_axis_ < 0) first_axis_ += rank;
  } else if (axes_ == CropAxes::kPlane) {
    first_axis_ = rank - 2;
  }
  for (int64_t axis = 0; axis < rank; ++axis) {
    const bool is_cropped = axis >= first_axis_ && axis < first_axis_ + count;
    if (!is_cropped && differing[axis] >= 0) fail_unlike(differing[axis]);
  }
}

CropAxes array_axes_of(const DataOptions& options, bool lengths_vary) {
  if (options.crop.size() == 1 || options.axis) return CropAxes::kSequence;
  if (options.crop.size() == 2 || options.flip) return CropAxes::kPlane;
  return lengths_vary ? CropAxes::kSequence : CropAxes::kNone;
}

PixelSize scaled_size(PixelSize size, SizeRatio ratio, CropAxes axes) {
  return {axes == CropAxes::kPlane ? ratio.of(size.height) : 1, ratio.of(size.width)};
}

Pick scaled_pick(const Pick& lead, int64_t item, SizeRatio ratio, CropAxes axes) {
  const PixelWindow& window = lead.crop.window;
  const PixelSize size = scaled_size({window.height, window.width}, ratio, axes);
  return {item,
          scaled_size(lead.used, ratio, axes),
          {scaled_size(lead.crop.size, ratio, axes),
           {ratio.of(window.top), ratio.of(window.left), size.height, size.width},
           lead.crop.flip},
          {ratio.of(lead.origin.height), ratio.of(lead.origin.width)}};
}

CropRule crop_rule_of(const DataOptions& options, CropAxes axes) {
  CropRule rule{.align = options.align, .flip = options.flip};
  if (!options.crop.empty()) {
    rule.crop = {axes == CropAxes::kPlane ? options.crop.front() : 1, options.crop.back()};
  }
  if (!options.resize) return rule;
  const std::vector<int64_t>& size = options.resize->size;
  rule.short_side = options.resize->short_side;
  if (!size.empty()) rule.size = {size[0], size[1]};
  return rule;
}

PixelSize SampleReader::extent_of(std::span<const int64_t> stored_shape) const {
  if (axes_ == CropAxes::kNone) return {1, 1};
  const std::vector<int64_t> shape = values_.reshaped(stored_shape);
  if (axes_ == CropAxes::kSequence) return {1, shape[first_axis_]};
  return {shape[first_axis_], shape[first_axis_ + 1]};
}

std::vector<int64_t> SampleReader::sample_shape(PixelSize size) const {
  std::vector<int64_t> shape = shape_;
  if (axes_ == CropAxes::kSequence) shape[first_axis_] = size.width;
  if (axes_ == CropAxes::kPlane) {
    shape[first_axis_] = size.height;
    shape[first_axis_ + 1] = size.width;
  }
  return shape;
}

at::Tensor SampleReader::read(std::span<const Pick> picks, PixelSize size, bool repeat,
                              bool pin) const {
  std::vector<int64_t> shape = sample_shape(size);
  const int64_t sample_bytes =
      c10::multiply_integers(shape) * static_cast<int64_t>(c10::elementSize(dtype_));
  shape.insert(shape.begin(), std::ssize(picks));
  at::Tensor batch = tensors_.empty(shape, dtype_, pin);
  auto* sample = static_cast<char*>(batch.data_ptr());
  // For small items, finding a record costs about as much as reading the item.
  std::vector<int64_t> items(picks.size());
  std::ranges::transform(picks, items.begin(), &Pick::item);
  const std::vector<ItemRecord> records = store_->records(items);
  for (const ItemRecord* record = records.data(); !picks.empty();) {
    const int64_t count = neighbours(picks, record);
    const uint8_t* stored =
        count > 1
            ? store_->read_neighbours(picks[0].item, {record, record + count}, thread_read_buffer())
                  .data()
            : nullptr;
    for (const Pick& pick : picks.first(count)) {
      if (store_->kind() == StoreKind::kImage || store_->kind() == StoreKind::kMask) {
        read_image(pick, *record, size, sample);
      } else {
        read_numbers(pick, *record, size, stored, sample);
      }
      finish(pick, size, repeat, sample);
      sample += sample_bytes;
      if (stored != nullptr) stored += record->size;
      ++record;
    }
    picks = picks.subspan(count);
  }
  return batch;
}

// Returns how many of the first picks to read at once. Small arrays in their stored order share
// blocks, and would each cost two system calls and a checksum of more than themselves.
int64_t SampleReader::neighbours(std::span<const Pick> picks, const ItemRecord* records) const {
  constexpr uint64_t kMostBytes = 128 << 10;  // This much stays in the processor's cache.
  if (store_->kind() != StoreKind::kArray) return 1;
  const int64_t most = std::min(std::ssize(picks), store_->neighbours(picks[0].item));
  int64_t count = 0;
  for (uint64_t bytes = 0; count < most && picks[count].item == picks[0].item + count; ++count) {
    bytes += records[count].size;
    if (records[count].size > 4 * ShardLayout::kBlock || bytes > kMostBytes) break;
  }
  return std::max<int64_t>(count, 1);
}

void SampleReader::read_numbers(const Pick& pick, const ItemRecord& record, PixelSize size,
                                const uint8_t* stored, void* sample) const {
  const PixelSize whole = extent_of(record.shape());
  const PixelWindow& window = pick.crop.window;
  const int64_t run = window.width * after_;
  if (run * window.height * before_ == 0) return;
  const Encoding encoding = record.encoding;
  const int64_t element = element_size(encoding);
  const auto offset_of = [&](int64_t plane, int64_t y) {
    return ((((plane * whole.height) + window.top + y) * whole.width) + window.left) * after_ *
           element;
  };
  const int64_t around = first_axis_ > 0 ? before_ * size.height * size.width * after_ : after_;
  const NumberWriter writer{values_, encoding, record.peak,
                            dtype_,  sample,   around / values_.channels()};

  // One read covers all the runs, unless they lie so far apart that a read each is cheaper.
  const int64_t gap = (whole.width - window.width) * after_ * element;
  const bool at_once = gap <= static_cast<int64_t>(4 * ShardLayout::kBlock);
  const int64_t start = offset_of(0, 0);
  const int64_t end = offset_of(before_ - 1, window.height - 1) + (run * element);
  const auto read_bytes = [&](int64_t offset, int64_t bytes) {
    return store_->read(pick.item, record, offset, bytes, thread_read_buffer()).data();
  };
  const uint8_t* all = stored != nullptr ? stored + start : nullptr;
  if (all == nullptr && at_once) all = read_bytes(start, end - start);
  for (int64_t plane = 0; plane < before_; ++plane) {
    for (int64_t y = 0; y < window.height; ++y) {
      const int64_t offset = offset_of(plane, y);
      writer.write(all != nullptr ? all + (offset - start) : read_bytes(offset, run * element),
                   ((plane * size.height) + y) * size.width * after_, run);
    }
  }
}

void SampleReader::read_image(const Pick& pick, const ItemRecord& record, PixelSize size,
                              void* sample) const {
  if (pick.crop.window.height * pick.crop.window.width == 0) return;
  const WindowRequest request{extent_of(record.shape()),
                              pick.used,
                              pick.crop.size,
                              pick.crop.window,
                              pick.crop.flip,
                              filter_,
                              fast_decode_,
                              values_.levels(),
                              pick.origin};
  const Planes planes{static_cast<float*>(sample), size.width, size.height * size.width};
  const std::span<const uint8_t> bytes =
      store_->read(pick.item, record, 0, record.size, thread_read_buffer());
  const Encoding encoding = record.encoding;
  if (encoding == Encoding::kUint8) return rgb_window(bytes.data(), request, planes);
  const std::string_view file(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  const DecodeLimits limits = limits_for_stored(request.picture.height, request.picture.width);
  try {
    if (store_->kind() == StoreKind::kMask) {
      write_mask(mask_window(decode_mask(file, limits), request), request.window.width, size,
                 sample);
    } else if (encoding == Encoding::kPng16) {
      deep_window(decode_deep_image(file, limits), request, planes);
    } else {
      decode_window(file, request, planes);
    }
  } catch (const InputError& error) {
    fail_input("cannot decode {}: {}", store_->describe(pick.item), error.what());
  }
}

void SampleReader::write_mask(std::span<const uint16_t> classes, int64_t width, PixelSize size,
                              void* sample) const {
  const NumberWriter writer{values_, Encoding::kUint16,       0, dtype_,
                            sample,  size.height * size.width};
  for (int64_t y = 0; y * width < std::ssize(classes); ++y) {
    writer.write(&classes[y * width], y * size.width, width);
  }
}

void SampleReader::finish(const Pick& pick, PixelSize size, bool repeat, void* sample) const {
  const PixelSize filled{pick.crop.window.height, pick.crop.window.width * after_};
  const PixelSize full{size.height, size.width * after_};
  const auto finish_as = [&]<class T>(T* values) {
    // Pictures and masks were mirrored as they were written.
    if (pick.crop.flip && store_->kind() == StoreKind::kArray) {
      for (int64_t row = 0; row < before_ * full.height; ++row) {
        std::reverse(values + (row * full.width), values + (row * full.width) + filled.width);
      }
    }
    if (filled == full) return;
    fill_outside(values, before_, full, filled, repeat, static_cast<T>(pad_value_));
  };
  if (dtype_ == c10::kFloat) return finish_as(static_cast<float*>(sample));
  if (dtype_ == c10::kDouble) return finish_as(static_cast<double*>(sample));
  finish_as(static_cast<int64_t*>(sample));
}

}  // namespace lockstep
