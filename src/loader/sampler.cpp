#include "loader/sampler.h"

#include <ATen/ops/empty.h>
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

}  // namespace

Sampler::Sampler(std::vector<Column> columns, const Sampler* training) {
  const auto counterpart = [&](size_t i) {
    return training != nullptr ? &training->tables_[i] : nullptr;
  };
  for (size_t i = 0; i < columns.size(); ++i) {
    const std::string key = columns[i].key;
    in_data_table(key, [&] { add_table(std::move(columns[i]), counterpart(i)); });
  }
  drop_short_rows();
  for (size_t i = 0; i < tables_.size(); ++i) {
    in_data_table(tables_[i].key, [&] { choose_size(tables_[i], counterpart(i)); });
  }
}

void Sampler::check_partner_sizes(const Table& table) const {
  const Table& leader = tables_.front();
  const CropAxes axes = leader.reader.axes();
  const SizeRatio ratio = *table.shared;
  // The tolerance is in the coarser table's units. A picture's side is rounded when it is scaled; a
  // spectrogram has a few frames more or fewer, as its ends were padded or not.
  const int64_t allowed =
      (axes == CropAxes::kPlane ? 1 : 8) * std::max(ratio.numerator, ratio.denominator);
  const auto agree = [&](int64_t lead, int64_t own) {
    return std::abs((own * ratio.denominator) - (lead * ratio.numerator)) < allowed;
  };
  for (int64_t row = 0; row < rows(); ++row) {
    const PixelSize lead = leader.reader.extent(leader.items[row]);
    const PixelSize own = table.reader.extent(table.items[row]);
    if (agree(lead.width, own.width) &&
        (axes != CropAxes::kPlane || agree(lead.height, own.height))) {
      continue;
    }
    fail_option("ratio",
                "is {}/{}, but {} is {} where its partner {} in data.{} is {}; state the true "
                "ratio, or say share_crop = false",
                ratio.numerator, ratio.denominator, table.store->name(table.items[row]),
                format_extent(own, axes), leader.store->name(leader.items[row]), leader.key,
                format_extent(lead, axes));
  }
}

bool Sampler::is_short(const Table& table, int64_t row) const {
  if (table.shared || !table.options->has_transforms()) return false;
  const PixelSize extent = usable_extent(table, row);
  if (extent.height == 0 || extent.width == 0) return true;
  const std::string& policy = table.options->short_items;
  if (!table.rule.crop || policy == "pad" || policy == "repeat") return false;
  const PixelSize size = table.rule.smallest(extent);
  return size.height < table.rule.crop->height || size.width < table.rule.crop->width;
}

void Sampler::drop_short_rows() {
  const int64_t before = rows();
  int64_t kept = 0;
  for (int64_t row = 0; row < before; ++row) {
    const auto culprit = std::ranges::find_if(tables_, [&](auto& t) { return is_short(t, row); });
    if (culprit == tables_.end()) {
      for (Table& table : tables_) table.items[kept] = table.items[row];
      ++kept;
      continue;
    }
    const bool none_left = kept == 0 && row + 1 == before;
    if (culprit->options->short_items != "error" && !none_left) continue;
    fail_input(
        "data.{}: {} smaller than the crop of {}: {} is {}; choose a smaller `crop`, or set "
        "short_items = \"pad\"",
        culprit->key, none_left ? fmt::format("all {} items are", before) : "an item is",
        fmt::join(culprit->options->crop, "x"), culprit->store->name(culprit->items[row]),
        format_extent(usable_extent(*culprit, row), culprit->reader.axes()));
  }
  for (Table& table : tables_) table.items.resize(kept);
  dropped_ = before - kept;
}

void Sampler::choose_size(Table& table, const Table* training) const {
  const CropAxes axes = table.reader.axes();
  const CropRule& rule = table.rule;
  if (table.shared) {
    table.size = scaled_size(*tables_.front().size, *table.shared, axes);
  } else if (rule.crop) {
    table.size = rule.crop;
  } else if (axes != CropAxes::kSequence) {
    if (!rule.short_side.empty() && rule.short_side.front() != rule.short_side.back()) {
      fail_option("resize", "to a random size needs a `crop`, for samples to be of one size");
    }
    table.size = rule.smallest(usable_extent(table, 0));
    for (int64_t row = 1; row < rows(); ++row) {
      const PixelSize size = rule.smallest(usable_extent(table, row));
      if (size == *table.size) continue;
      fail_input("samples must be of one size, but {} gives {} and {} gives {}; set `crop`{}",
                 table.store->name(table.items[0]), format_extent(*table.size, axes),
                 table.store->name(table.items[row]), format_extent(size, axes),
                 table.store->kind() == StoreKind::kImage ? ", or resize = [height, width]" : "");
    }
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

void Sampler::list_keys(size_t column, std::vector<std::string>& keys) const {
  const Table& table = tables_[column];
  keys.push_back(table.key);
  if (table.reader.axes() == CropAxes::kSequence) keys.push_back(table.key + "_length");
  if (table.labelled) keys.push_back(table.key + "_label");
}

std::string Sampler::describe_samples(size_t column) const {
  const Table& table = tables_[column];
  std::vector<std::string> lengths;
  for (const int64_t length : table.reader.sample_shape(table.size.value_or(PixelSize{1, -1}))) {
    lengths.push_back(length < 0 ? "*" : fmt::to_string(length));
  }
  return fmt::format("{} [{}]", dtype_name(table.reader.dtype()), fmt::join(lengths, ", "));
}

std::map<int64_t, std::string> Sampler::extreme_labels(const std::string& key) const {
  std::map<int64_t, std::string> named;
  for (const Table& table : tables_) {
    if (!table.labelled || key != table.key + "_label") continue;
    std::map<int64_t, int64_t> firsts;
    for (const int64_t item : table.items) {
      firsts.try_emplace(label_of(table, item), item);
      if (firsts.size() > 4) firsts.erase(std::next(firsts.begin(), 2));
    }
    for (const auto& [label, item] : firsts)
      named[label] =
          fmt::format("{} in {}", table.store->name(item), table.store->folder().string());
  }
  return named;
}

void Sampler::sample_random(MicroBatch& batch, int64_t seed, int64_t first_position,
                            bool pin) const {
  const Table& leader = tables_.front();
  std::vector<std::vector<Pick>> picks(tables_.size());
  for (int64_t position = first_position; position < first_position + batch.samples; ++position) {
    const int64_t row =
        leader.options->shuffle ? item_at(seed, leader.key, position, rows()) : position % rows();
    const auto cropper = [&](const Table& table, PixelSize extent) {
      return random_crop(table.rule, extent, sample_key(seed, table.key, position));
    };
    pick_row(row, cropper, picks);
  }
  collate(batch, picks, pin);
}

int64_t Sampler::fixed_samples() const {
  // They are counted on demand, since most training items are never read as fixed samples.
  std::call_once(counted_, [&] {
    const Table& leader = tables_.front();
    const bool is_sequence = leader.reader.axes() == CropAxes::kSequence;
    int64_t total = 0;
    for (int64_t row = 0; row < rows(); ++row) {
      total += is_sequence ? consecutive_crops(leader.rule, usable_extent(leader, row)) : 1;
      fixed_ends_.push_back(total);
    }
  });
  return fixed_ends_.back();
}

void Sampler::sample_fixed(MicroBatch& batch, int64_t first) const {
  const int64_t total = fixed_samples();
  std::vector<std::vector<Pick>> picks(tables_.size());
  for (int64_t position = first; position < first + batch.samples; ++position) {
    const int64_t sample = position % total;
    const int64_t row = std::ranges::upper_bound(fixed_ends_, sample) - fixed_ends_.begin();
    const int64_t part = sample - (row == 0 ? 0 : fixed_ends_[row - 1]);
    const auto cropper = [&](const Table& table, PixelSize extent) {
      const bool in_turn = &table == &tables_.front() && table.reader.axes() == CropAxes::kSequence;
      return in_turn ? consecutive_crop(table.rule, extent, part) : centre_crop(table.rule, extent);
    };
    pick_row(row, cropper, picks);
  }
  collate(batch, picks, false);
}

}  // namespace lockstep
