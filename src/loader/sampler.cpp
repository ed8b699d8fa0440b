#include "loader/sampler.h"

#include <ATen/ops/empty.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

namespace lockstep {
namespace {

std::string format_extent(PixelSize size, CropAxes axes) {
  if (axes == CropAxes::kPlane) return fmt::format("{}x{}", size.height, size.width);
  return fmt::format("{} long", size.width);
}

void check_sample_size(const std::vector<int64_t>& shape) {
  constexpr double kMostElements = 0x1p31;
  if (std::reduce(shape.begin(), shape.end(), 1.0, std::multiplies<double>()) <= kMostElements)
    return;
  fail_input("one sample would be {}, which is over two billion numbers; choose a smaller `crop`",
             format_shape(shape));
}

template <class Field>
at::Tensor integers_of(const std::vector<Pick>& picks, bool pin, Field field) {
  at::Tensor tensor =
      at::empty({std::ssize(picks)}, at::TensorOptions(at::kLong).pinned_memory(pin));
  std::ranges::transform(picks, tensor.mutable_data_ptr<int64_t>(), field);
  return tensor;
}

int64_t label_of(const Sampler::Column& column, int64_t item) {
  const int64_t own = column.store->label(item);
  return own < 0 || column.label_map.empty() ? own : column.label_map.at(own);
}

void note_true_lengths(MicroBatch& batch, const std::string& key, const SampleReader& reader,
                       const std::vector<Pick>& picks, PixelSize size) {
  const auto note = [&](int64_t dim, int64_t whole, auto length) {
    if (std::ranges::all_of(picks, [&](const Pick& pick) { return length(pick) >= whole; })) return;
    std::ranges::transform(picks, std::back_inserter(batch.true_lengths[key][dim]), length);
  };
  if (reader.axes() == CropAxes::kNone) return;
  int64_t dim = 1 + reader.first_axis();
  if (reader.axes() == CropAxes::kPlane)
    note(dim++, size.height, [](const Pick& pick) { return pick.crop.window.height; });
  note(dim, size.width, [](const Pick& pick) { return pick.crop.window.width; });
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

void Sampler::add_table(Column column, const Table* training) {
  DataOptions options = *column.options;
  const bool shares =
      !tables_.empty() && options.share_crop && tables_.front().options->has_transforms();
  std::optional<CropAxes> axes;
  if (shares) axes = tables_.front().reader.axes();
  // A few held-out arrays may be alike by chance, so they are read as the training ones are.
  if (training != nullptr) axes = training->reader.axes();
  if (training != nullptr && axes == CropAxes::kSequence &&
      column.store->kind() == StoreKind::kArray) {
    options.axis = training->reader.first_axis();
  }
  SampleReader reader(column.store, options, column.items, axes);
  Table& table = tables_.emplace_back(std::move(column), std::move(reader));
  Table& leader = tables_.front();
  table.repeat = (shares ? leader : table).options->short_items == "repeat";
  if (!shares) {
    table.rule = crop_rule_of(options, table.reader.axes());
    table.repeat = table.repeat && table.rule.crop;
    return;
  }
  if (table.reader.axes() != leader.reader.axes()) {
    fail_input("a store of kind \"{}\" cannot share the crop of data.{}; say share_crop = false",
               name_of(table.store->kind()), leader.key);
  }
  if (leader.options->resize && table.store->kind() != StoreKind::kImage) {
    fail_input("only images can follow the resize of data.{}; say share_crop = false", leader.key);
  }
  table.repeat = leader.repeat;
  table.shared = options.size_ratio();
  leader.rule.multiple = std::lcm(leader.rule.multiple, table.shared->denominator);
  leader.rule.align = std::lcm(leader.rule.align, table.shared->denominator);
  check_partner_sizes(table);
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

PixelSize Sampler::usable_extent(const Table& table, int64_t row) const {
  PixelSize extent = table.reader.extent(table.items[row]);
  if (&table != &tables_.front()) return extent;
  for (const Table& other : tables_) {
    if (!other.shared) continue;
    const auto trim = [&](int64_t& length, int64_t partner) {
      length = std::min(length, partner * other.shared->denominator / other.shared->numerator);
      length -= length % table.rule.multiple;
    };
    const PixelSize partner = other.reader.extent(other.items[row]);
    trim(extent.width, partner.width);
    if (table.reader.axes() == CropAxes::kPlane) trim(extent.height, partner.height);
  }
  return extent;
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

void Sampler::pick_row(int64_t row, const Cropper& cropper,
                       std::vector<std::vector<Pick>>& picks) const {
  for (size_t i = 0; i < tables_.size(); ++i) {
    const Table& table = tables_[i];
    if (table.shared) {
      picks[i].push_back(
          scaled_pick(picks.front().back(), table.items[row], *table.shared, table.reader.axes()));
    } else {
      const PixelSize extent = usable_extent(table, row);
      picks[i].push_back({table.items[row], extent, cropper(table, extent)});
    }
  }
}

void Sampler::collate(MicroBatch& batch, const std::vector<std::vector<Pick>>& picks,
                      bool pin) const {
  for (size_t i = 0; i < tables_.size(); ++i) {
    const Table& table = tables_[i];
    const Store& store = *table.store;
    int64_t longest = 0;
    for (const Pick& pick : picks[i]) {
      longest = std::max(longest, pick.crop.window.width);
      batch.items.push_back(std::string(table.key).append(": ").append(store.name(pick.item)));
    }
    const int64_t align = table.rule.align;
    const PixelSize size = table.size.value_or(PixelSize{1, (longest + align - 1) / align * align});
    batch.tensors.push_back({table.key, table.reader.read(picks[i], size, table.repeat, pin)});
    if (!table.repeat) note_true_lengths(batch, table.key, table.reader, picks[i], size);
    if (table.reader.axes() == CropAxes::kSequence) {
      const auto length = [&](const Pick& p) {
        return table.repeat ? size.width : p.crop.window.width;
      };
      batch.time_dims[table.key] = 1 + table.reader.first_axis();
      batch.tensors.push_back({table.key + "_length", integers_of(picks[i], pin, length)});
    }
    if (table.labelled) {
      const auto label = [&](const Pick& pick) { return label_of(table, pick.item); };
      batch.tensors.push_back({table.key + "_label", integers_of(picks[i], pin, label)});
    }
    if (store.kind() == StoreKind::kAudio) {
      batch.sample_rates[table.key] = store.manifest().settings.sample_rate;
    }
  }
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
