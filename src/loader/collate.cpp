#include "loader/collate.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <numeric>

namespace lockstep {
namespace {

/// Chooses the crop of a table that has its own, given the sample's number and its usable extent.
using Cropper = std::function<Crop(const SampledTable&, size_t, PixelSize)>;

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

std::vector<std::vector<Pick>> pick_rows(std::span<const SampledTable> tables,
                                         std::span<const Row> rows, const Cropper& cropper) {
  std::vector<std::vector<Pick>> picks(tables.size());
  std::vector<PixelSize> extents(tables.size());
  for (size_t sample = 0; sample < rows.size(); ++sample) {
    const std::vector<int64_t>& items = rows[sample].items;
    for (size_t i = 0; i < tables.size(); ++i) extents[i] = tables[i].reader.extent(items[i]);
    for (size_t i = 0; i < tables.size(); ++i) {
      const SampledTable& table = tables[i];
      if (table.shared) {
        picks[i].push_back(
            scaled_pick(picks.front().back(), items[i], *table.shared, table.reader.axes()));
      } else {
        const PixelSize extent = usable_extent(tables, i, extents);
        picks[i].push_back({items[i], extent, cropper(table, sample, extent)});
      }
    }
  }
  return picks;
}

void collate_table(const SampledTable& table, const std::vector<Pick>& picks, MicroBatch& batch,
                   bool pin) {
  int64_t longest = 0;
  for (const Pick& pick : picks) longest = std::max(longest, pick.crop.window.width);
  const int64_t align = table.rule.align;
  const PixelSize size = table.size.value_or(PixelSize{1, (longest + align - 1) / align * align});
  batch.tensors.push_back({table.key, table.reader.read(picks, size, table.repeat, pin)});
  if (!table.repeat) note_true_lengths(batch, table.key, table.reader, picks, size);
  if (table.reader.axes() == CropAxes::kSequence) {
    at::Tensor lengths =
        at::empty({std::ssize(picks)}, at::TensorOptions(at::kLong).pinned_memory(pin));
    std::ranges::transform(picks, lengths.mutable_data_ptr<int64_t>(), [&](const Pick& pick) {
      return table.repeat ? size.width : pick.crop.window.width;
    });
    batch.time_dims[table.key] = 1 + table.reader.first_axis();
    batch.tensors.push_back({table.key + "_length", std::move(lengths)});
  }
  const Store& store = table.reader.store();
  if (store.kind() == StoreKind::kAudio)
    batch.sample_rates[table.key] = store.settings().sample_rate;
}

}  // namespace

std::string format_extent(PixelSize size, CropAxes axes) {
  if (axes == CropAxes::kPlane) return fmt::format("{}x{}", size.height, size.width);
  return fmt::format("{} long", size.width);
}

void add_sampled_table(std::vector<SampledTable>& tables, const std::string& key,
                       const DataOptions& options, const std::shared_ptr<const Store>& store,
                       std::span<const int64_t> items, const SampledTable* training) {
  DataOptions read_as = options;
  const bool shares =
      !tables.empty() && options.share_crop && tables.front().options->has_transforms();
  std::optional<CropAxes> axes;
  if (shares) axes = tables.front().reader.axes();
  // A few held-out arrays may be alike by chance, so they are read as the training ones are.
  if (training != nullptr) axes = training->reader.axes();
  if (training != nullptr && axes == CropAxes::kSequence && store->kind() == StoreKind::kArray) {
    read_as.axis = training->reader.first_axis();
  }
  SampledTable& table =
      tables.emplace_back(key, &options, SampleReader(store, read_as, items, axes));
  SampledTable& leader = tables.front();
  table.repeat = (shares ? leader : table).options->short_items == "repeat";
  if (!shares) {
    table.rule = crop_rule_of(options, table.reader.axes());
    table.repeat = table.repeat && table.rule.crop;
    return;
  }
  if (table.reader.axes() != leader.reader.axes()) {
    fail_input("a store of kind \"{}\" cannot share the crop of data.{}; say share_crop = false",
               name_of(store->kind()), leader.key);
  }
  if (leader.options->resize && store->kind() != StoreKind::kImage) {
    fail_input("only images can follow the resize of data.{}; say share_crop = false", leader.key);
  }
  table.repeat = leader.repeat;
  table.shared = options.size_ratio();
  leader.rule.multiple = std::lcm(leader.rule.multiple, table.shared->denominator);
  leader.rule.align = std::lcm(leader.rule.align, table.shared->denominator);
}

PixelSize usable_extent(std::span<const SampledTable> tables, size_t column,
                        std::span<const PixelSize> extents) {
  PixelSize extent = extents[column];
  if (column > 0) return extent;
  for (size_t i = 1; i < tables.size(); ++i) {
    const std::optional<SizeRatio>& ratio = tables[i].shared;
    if (!ratio) continue;
    const auto trim = [&](int64_t& length, int64_t partner) {
      length = std::min(length, partner * ratio->denominator / ratio->numerator);
      length -= length % tables.front().rule.multiple;
    };
    trim(extent.width, extents[i].width);
    if (tables.front().reader.axes() == CropAxes::kPlane) trim(extent.height, extents[i].height);
  }
  return extent;
}

int64_t drawn_length(std::span<const SampledTable> tables, const Row& row, int64_t /*seed*/) {
  return tables.front().reader.extent(row.items.front()).width;
}

void collate_random(std::span<const SampledTable> tables, std::span<const Row> rows, int64_t seed,
                    MicroBatch& batch, bool pin) {
  const auto picks =
      pick_rows(tables, rows, [&](const SampledTable& table, size_t sample, PixelSize extent) {
        return random_crop(table.rule, extent, sample_key(seed, table.key, rows[sample].position));
      });
  for (size_t i = 0; i < tables.size(); ++i) collate_table(tables[i], picks[i], batch, pin);
}

void collate_fixed(std::span<const SampledTable> tables, std::span<const Row> rows,
                   MicroBatch& batch) {
  const auto picks =
      pick_rows(tables, rows, [&](const SampledTable& table, size_t sample, PixelSize extent) {
        const bool in_turn =
            &table == &tables.front() && table.reader.axes() == CropAxes::kSequence;
        return in_turn ? consecutive_crop(table.rule, extent, rows[sample].part)
                       : centre_crop(table.rule, extent);
      });
  for (size_t i = 0; i < tables.size(); ++i) collate_table(tables[i], picks[i], batch, false);
}

}  // namespace lockstep
