#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <span>

#include "loader/sample_values.h"
#include "loader/tensor_pool.h"
#include "store/order.h"
#include "store/store.h"

namespace lockstep {

/// Along how many axes items are cropped and padded: none, time, or height and width.
enum class CropAxes : uint8_t { kNone, kSequence, kPlane };

/// The cropped axes of a table of arrays that shares no other's crop.
CropAxes array_axes_of(const DataOptions& options, bool lengths_vary);

/// Where one sample comes from: an item, and a crop of it.
struct Pick {
  int64_t item;
  PixelSize used;  ///< The part of the item that `crop.size` stands for.
  Crop crop;
  PixelSize origin;  ///< The rows above `used` and the columns to its left, in a picture or mask.
};

/// What a table's `resize`, `crop`, `align` and `flip` say.
CropRule crop_rule_of(const DataOptions& options, CropAxes axes);

/// The size, and the sample of `item`, in a paired table that shares another's crop at `ratio`.
PixelSize scaled_size(PixelSize size, SizeRatio ratio, CropAxes axes);
Pick scaled_pick(const Pick& lead, int64_t item, SizeRatio ratio, CropAxes axes);

/// Turns the items of one store into tensors, as one table's options say. It is thread-safe.
class SampleReader {
 public:
  /// Checks the options against the `items` in use, and throws `InputError`. Arrays are cropped
  /// along `array_axes` if that is given, and otherwise as their options and shapes suggest.
  SampleReader(std::shared_ptr<const Store> store, const DataOptions& options,
               std::span<const int64_t> items, std::optional<CropAxes> array_axes);

  const Store& store() const { return *store_; }
  CropAxes axes() const { return axes_; }
  int64_t first_axis() const { return first_axis_; }
  c10::ScalarType dtype() const { return dtype_; }
  /// What padding holds. For masks it is by default the label that losses ignore.
  double pad_value() const { return pad_value_; }
  /// An item's size along the axes that are cropped. A sequence is one row high.
  PixelSize extent(int64_t item) const {
    return axes_ == CropAxes::kNone ? PixelSize{1, 1} : extent_of(store_->record(item).shape());
  }
  PixelSize extent_of(std::span<const int64_t> stored_shape) const;
  /// One sample's shape, if it has that size along those axes.
  std::vector<int64_t> sample_shape(PixelSize size) const;

  /// Reads the samples into one [B, ...] tensor. Those smaller than `size` are padded or, with
  /// `repeat`, tiled.
  at::Tensor read(std::span<const Pick> picks, PixelSize size, bool repeat, bool pin) const;

 private:
  void check_expectations(const DataOptions& options, int64_t item) const;
  void choose_array_axes(const DataOptions& options, std::span<const int64_t> items,
                         std::optional<CropAxes> wanted);
  void check_channels(std::span<const int64_t> items) const;
  int64_t neighbours(std::span<const Pick> picks, const ItemRecord* records) const;
  /// `stored` is the whole item if that has been read, and otherwise null.
  void read_numbers(const Pick& pick, const ItemRecord& record, PixelSize size,
                    const uint8_t* stored, void* sample) const;
  /// Reads a picture or a mask.
  void read_image(const Pick& pick, const ItemRecord& record, PixelSize size, void* sample) const;
  void write_mask(std::span<const uint16_t> classes, int64_t width, PixelSize size,
                  void* sample) const;
  void finish(const Pick& pick, PixelSize size, bool repeat, void* sample) const;

  std::shared_ptr<const Store> store_;
  ValueRule values_;
  c10::ScalarType dtype_ = c10::kFloat;
  double pad_value_;
  ResizeFilter filter_;
  bool fast_decode_;
  TensorPool tensors_;

  // A sample is [before_, height, width, after_]: the axes that are cropped, and those around them.
  CropAxes axes_ = CropAxes::kNone;
  std::vector<int64_t> shape_;  ///< The first item's shape.
  int64_t first_axis_ = 0;      ///< The first axis that is cropped.
  int64_t before_ = 1;
  int64_t after_ = 1;
};

}  // namespace lockstep
