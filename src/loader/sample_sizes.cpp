#include "loader/sample_sizes.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

namespace lockstep {
namespace {

void check_sample_size(const std::vector<int64_t>& shape) {
  constexpr double kMostElements = 0x1p31;
  if (std::reduce(shape.begin(), shape.end(), 1.0, std::multiplies<double>()) <= kMostElements)
    return;
  fail_input("one sample would be {}, which is over two billion numbers; choose a smaller `crop`",
             format_shape(shape));
}

bool is_short(const SampledTable& table, PixelSize extent) {
  if (table.shared || !table.options->has_transforms()) return false;
  if (extent.height == 0 || extent.width == 0) return true;
  const std::string& policy = table.options->short_items;
  if (!table.rule.crop || table.takes_any_size || policy == "pad" || policy == "repeat")
    return false;
  const PixelSize size = table.rule.smallest(extent);
  return size.height < table.rule.crop->height || size.width < table.rule.crop->width;
}

// Whether the table's samples are its whole items, resized or not, which must then be alike.
bool needs_like_items(const SampledTable& table) {
  return !table.shared && !table.rule.crop && table.reader.axes() != CropAxes::kSequence;
}

/// Looks at the extents of a group's items, a row at a time.
class SizeCheck {
 public:
  SizeCheck(std::vector<SampledTable>& tables, std::span<const TableItems> sources)
      : tables_(tables), sources_(sources), extents_(tables.size()) {}

  /// Whether the first row can stand for all.
  bool is_first_row_enough() const {
    const auto is_alike = [](const TableItems& source) { return have_one_shape(source.extremes); };
    if (std::ranges::all_of(sources_, is_alike)) return true;
    for (size_t i = 0; i < tables_.size(); ++i) {
      const SampledTable& table = tables_[i];
      if (is_alike(sources_[i]) && !table.shared) continue;
      if (table.shared || !table.options->reshape.empty() ||
          (needs_like_items(table) && !table.rule.size))
        return false;
      // Resizing by the short side makes a square the worst case.
      const bool by_side = !table.rule.short_side.empty();
      for (const ItemForm& form : sources_[i].extremes) {
        const PixelSize extent = table.reader.extent_of(form.shape);
        const int64_t side = std::min(extent.height, extent.width);
        if (is_short(table, by_side ? PixelSize{side, side} : extent)) return false;
      }
    }
    return true;
  }

  /// Returns false if the row is too short. `shape` is that of the leader's item.
  bool accept(int64_t item, std::span<const int64_t> shape) {
    item_ = item;
    extents_.front() = tables_.front().reader.extent_of(shape);
    for (size_t i = 1; i < tables_.size(); ++i) {
      extents_[i] = tables_[i].reader.extent((*sources_[i].partners)(item));
      if (tables_[i].shared) check_ratio(i);
    }
    for (size_t i = 0; i < tables_.size(); ++i) {
      if (!is_short(tables_[i], usable_extent(tables_, i, extents_))) continue;
      short_table_ = i;
      if (tables_[i].options->short_items == "error") fail_as_short("an item is");
      return false;
    }
    if (first_ < 0) first_ = item;
    for (size_t i = 0; i < tables_.size(); ++i) {
      if (needs_like_items(tables_[i])) check_like_first(i);
    }
    return true;
  }

  /// Blames the row that was last refused.
  [[noreturn]] void fail_as_short(std::string_view subject) const {
    const SampledTable& table = tables_[short_table_];
    fail_input(
        "data.{}: {} smaller than the crop of {}: {} is {}; choose a smaller `crop`, or set "
        "short_items = \"pad\"",
        table.key, subject, fmt::join(table.options->crop, "x"), name_in(short_table_, item_),
        format_extent(usable_extent(tables_, short_table_, extents_), table.reader.axes()));
  }

 private:
  std::string name_in(size_t column, int64_t item) const {
    return sources_[column].store->name((*sources_[column].partners)(item));
  }

  void check_ratio(size_t column) const {
    const CropAxes axes = tables_.front().reader.axes();
    const SizeRatio ratio = *tables_[column].shared;
    // The tolerance is in the coarser table's units. A picture's side is rounded when it is scaled;
    // a spectrogram has a few frames more or fewer, as its ends were padded or not.
    const int64_t allowed =
        (axes == CropAxes::kPlane ? 1 : 8) * std::max(ratio.numerator, ratio.denominator);
    const auto agree = [&](int64_t lead, int64_t own) {
      return std::abs((own * ratio.denominator) - (lead * ratio.numerator)) < allowed;
    };
    const PixelSize lead = extents_.front();
    const PixelSize own = extents_[column];
    if (agree(lead.width, own.width) &&
        (axes != CropAxes::kPlane || agree(lead.height, own.height)))
      return;
    fail_input(
        "data.{}.ratio: is {}/{}, but {} is {} where its partner {} in data.{} is {}; state the "
        "true "
        "ratio, or say share_crop = false",
        tables_[column].key, ratio.numerator, ratio.denominator, name_in(column, item_),
        format_extent(own, axes), name_in(0, item_), tables_.front().key,
        format_extent(lead, axes));
  }

  void check_like_first(size_t column) {
    SampledTable& table = tables_[column];
    const PixelSize size = table.rule.smallest(usable_extent(tables_, column, extents_));
    if (!table.size) table.size = size;
    if (size == *table.size) return;
    const CropAxes axes = table.reader.axes();
    fail_input(
        "data.{}: samples must be of one size, but {} gives {} and {} gives {}; set `crop`{}",
        table.key, name_in(column, first_), format_extent(*table.size, axes),
        name_in(column, item_), format_extent(size, axes),
        table.reader.store().kind() == StoreKind::kArray ? "" : ", or resize = [height, width]");
  }

  std::vector<SampledTable>& tables_;
  std::span<const TableItems> sources_;
  std::vector<PixelSize> extents_;
  int64_t item_ = 0;
  int64_t first_ = -1;  ///< The first row that was accepted.
  size_t short_table_ = 0;
};

void settle_size(SampledTable& table, const SampledTable& leader, const SampledTable* training) {
  if (table.shared) {
    if (leader.size) table.size = scaled_size(*leader.size, *table.shared, table.reader.axes());
  } else if (table.rule.crop) {
    table.size = table.rule.crop;
  }
  if (table.size) check_sample_size(table.reader.sample_shape(*table.size));
  if (training == nullptr) return;
  // Any size will do along the axes that are cropped.
  const std::vector<int64_t> shape = table.reader.sample_shape({-1, -1});
  const std::vector<int64_t> expected = training->reader.sample_shape({-1, -1});
  if (shape != expected || table.reader.dtype() != training->reader.dtype()) {
    fail_option("validation", "gives {} samples of shape {}, but training gives {} of shape {}",
                dtype_name(table.reader.dtype()), format_shape(shape),
                dtype_name(training->reader.dtype()), format_shape(expected));
  }
}

}  // namespace

ItemSet fit_sample_sizes(std::vector<SampledTable>& tables, std::span<const TableItems> sources,
                         const ItemSet& items, std::span<const SampledTable> training) {
  for (const SampledTable& table : tables) {
    const std::vector<int64_t>& side = table.rule.short_side;
    if (!needs_like_items(table) || side.empty() || side.front() == side.back()) continue;
    fail_input("data.{}.resize: to a random size needs a `crop`, for samples to be of one size",
               table.key);
  }
  const Store& store = *sources.front().store;
  SizeCheck check(tables, sources);
  std::vector<int64_t> short_items;
  if (!check.is_first_row_enough() || !check.accept(items[0], store.shape(items[0]))) {
    store.for_each_record(items, [&](int64_t item, const ItemRecord& record) {
      if (!check.accept(item, record.shape())) short_items.push_back(item);
    });
  }
  if (std::ssize(short_items) == items.size())
    check.fail_as_short(fmt::format("all {} items are", items.size()));
  for (size_t i = 0; i < tables.size(); ++i) {
    in_data_table(tables[i].key, [&] {
      settle_size(tables[i], tables.front(), training.empty() ? nullptr : &training[i]);
    });
  }
  return items.without(ItemSet::of(items.total(), short_items));
}

}  // namespace lockstep
