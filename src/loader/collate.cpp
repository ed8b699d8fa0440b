#include "loader/collate.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <numeric>

#include "loader/augment/augmenter.h"

namespace lockstep {
namespace {

/// Chooses the sample of a table that has its own crop, given the sample's number, the table's and
/// its usable extent.
using Picker = std::function<Pick(size_t, size_t, PixelSize)>;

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
                                         std::span<const Row> rows, const Picker& picker) {
  std::vector<std::vector<Pick>> picks(tables.size());
  std::vector<PixelSize> extents(tables.size());
  for (size_t sample = 0; sample < rows.size(); ++sample) {
    const std::span<const int64_t> items = rows[sample].items;
    for (size_t i = 0; i < tables.size(); ++i) extents[i] = tables[i].reader.extent(items[i]);
    for (size_t i = 0; i < tables.size(); ++i) {
      const SampledTable& table = tables[i];
      if (table.shared) {
        picks[i].push_back(
            scaled_pick(picks.front().back(), items[i], *table.shared, table.reader.axes()));
      } else {
        picks[i].push_back(picker(sample, i, usable_extent(tables, i, extents)));
      }
    }
  }
  return picks;
}

Pick random_pick(const SampledTable& table, int64_t item, PixelSize extent, SamplePlan& plan) {
  Pick pick{item, extent, random_crop(table.rule, extent, plan.key)};
  if (table.augmenter) table.augmenter->reframe(table.rule, pick, plan);
  return pick;
}

/// The size of a table's samples with their padding, given every table's picks.
PixelSize collated_size(std::span<const SampledTable> tables, size_t column,
                        const std::vector<std::vector<Pick>>& picks) {
  const SampledTable& table = tables[column];
  if (table.size) return *table.size;
  if (table.shared) {
    return scaled_size(collated_size(tables, 0, picks), *table.shared, table.reader.axes());
  }
  int64_t longest = 0;
  for (const Pick& pick : picks[column]) longest = std::max(longest, pick.crop.window.width);
  const int64_t align = table.rule.align;
  return {1, (longest + align - 1) / align * align};
}

/// Adds a table's `samples` to the batch, with what describes them.
void add_samples(const SampledTable& table, const std::vector<Pick>& picks, PixelSize size,
                 at::Tensor samples, MicroBatch& batch, bool pin) {
  batch.tensors.push_back({table.key, std::move(samples)});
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

/// Throws unless a store of that kind can follow what an augmentation does to the leader's
/// geometry.
void check_follows(const SampledTable& leader, const AugmentationSpec& moving, StoreKind kind) {
  const StoreKind lead = leader.reader.store().kind();
  // An array's numbers may be labels, frames of a spectrum or vectors, which no one rule would
  // move.
  if (kind == lead ? kind != StoreKind::kArray
                   : kind == StoreKind::kMask && lead != StoreKind::kAudio) {
    return;
  }
  fail_input(
      "a store of kind \"{}\" cannot follow the augmentation {} of data.{}; {}, or say "
      "share_crop = false if it need not",
      name_of(kind), moving.type, leader.key,
      lead == StoreKind::kAudio ? "compute it from the audio with an injector"
                                : "pack it as masks or images");
}

// Only the cross-entropies ignore -100, and a mask of floats may as well be a matte or a depth map.
void check_outside_is_stated(const SampledTable& table, const DataOptions& moved) {
  if (table.reader.store().kind() != StoreKind::kMask || table.reader.dtype() == at::kLong ||
      table.options->pad_value)
    return;
  for (const AugmentationSpec& spec : moved.augment) {
    const Augmentation::Traits& traits = spec.augmentation->traits();
    if (!traits.moves || traits.stage == Augmentation::Stage::kFrame) continue;
    fail_option("pad_value",
                "must say what {} brings into a mask of floats from outside the picture: -100, "
                "which only the cross-entropies ignore, or a value to learn, such as 0",
                spec.type);
  }
}

void share_crop(SampledTable& leader, SampledTable& table) {
  const StoreKind kind = table.reader.store().kind();
  if (table.reader.axes() != leader.reader.axes()) {
    fail_input("a store of kind \"{}\" cannot share the crop of data.{}; say share_crop = false",
               name_of(kind), leader.key);
  }
  if (leader.options->resize && kind != StoreKind::kImage && kind != StoreKind::kMask) {
    fail_input("only images and masks can follow the resize of data.{}; say share_crop = false",
               leader.key);
  }
  table.repeat = leader.repeat;
  table.shared = table.options->size_ratio();
  leader.rule.multiple = std::lcm(leader.rule.multiple, table.shared->denominator);
  leader.rule.align = std::lcm(leader.rule.align, table.shared->denominator);
}

void add_augmenter(SampledTable& table, const std::shared_ptr<const Store>& store,
                   std::span<const int64_t> items) {
  const SampleReader& reader = table.reader;
  if (store->kind() == StoreKind::kArray &&
      (reader.axes() != CropAxes::kPlane || reader.dtype() != at::kFloat)) {
    fail_option("augment", "of arrays needs float32 values, and a crop of two lengths or none");
  }
  table.augmenter = std::make_shared<const Augmenter>(*table.options, store, items, reader.axes());
  table.takes_any_size = table.augmenter->fills_crop();
}

}  // namespace

std::string format_extent(PixelSize size, CropAxes axes) {
  if (axes == CropAxes::kPlane) return fmt::format("{}x{}", size.height, size.width);
  return fmt::format("{} long", size.width);
}

void add_sampled_table(std::vector<SampledTable>& tables, const std::string& key,
                       const DataOptions& options, const std::shared_ptr<const Store>& store,
                       std::span<const int64_t> items, const SampledTable* training) {
  const bool trains = training == nullptr && !options.validates_all;
  const bool augments = trains && !options.augment.empty();
  if (augments) check_augmentations_apply(options, store->kind());
  const bool may_share = !tables.empty() && options.share_crop;
  const AugmentationSpec* followed =
      trains && may_share ? moving_augmentation(*tables.front().options) : nullptr;
  if (followed != nullptr) check_follows(tables.front(), *followed, store->kind());
  const bool shares =
      followed != nullptr || (may_share && tables.front().options->has_transforms());

  DataOptions read_as = options;
  std::optional<CropAxes> axes;
  if (augments && array_axes_of(options, false) == CropAxes::kNone) axes = CropAxes::kPlane;
  if (shares) axes = tables.front().reader.axes();
  // A few held-out arrays may be alike by chance, so they are read as the training ones are.
  if (training != nullptr) axes = training->reader.axes();
  if (training != nullptr && axes == CropAxes::kSequence && store->kind() == StoreKind::kArray) {
    read_as.axis = training->reader.first_axis();
  }
  SampledTable& table =
      tables.emplace_back(key, &options, SampleReader(store, read_as, items, axes));
  if (shares) {
    share_crop(tables.front(), table);
  } else {
    table.rule = crop_rule_of(options, table.reader.axes());
    table.repeat = options.short_items == "repeat" && table.rule.crop;
  }
  if (!augments && followed == nullptr) return;
  check_outside_is_stated(table, followed != nullptr ? *tables.front().options : options);
  add_augmenter(table, store, items);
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

int64_t drawn_length(std::span<const SampledTable> tables, const Row& row, int64_t seed) {
  const SampledTable& leader = tables.front();
  const PixelSize stored = leader.reader.extent(row.items.front());
  if (!leader.augmenter) return stored.width;
  SamplePlan plan{sample_key(seed, leader.key, row.position)};
  return random_pick(leader, row.items.front(), stored, plan).crop.size.width;
}

void collate_random(std::span<const SampledTable> tables, std::span<const Row> rows, int64_t seed,
                    MicroBatch& batch, bool pin) {
  std::vector<std::vector<SamplePlan>> plans(tables.size());
  const auto key_of = [&](size_t sample, size_t i) {
    return sample_key(seed, tables[i].key, rows[sample].position);
  };
  const auto picks = pick_rows(tables, rows, [&](size_t sample, size_t i, PixelSize extent) {
    SamplePlan& plan = plans[i].emplace_back(key_of(sample, i));
    return random_pick(tables[i], rows[sample].items[i], extent, plan);
  });
  for (size_t i = 0; i < tables.size(); ++i) {
    const SampledTable& table = tables[i];
    // The leader has been read by now, so its plans have their warps.
    for (size_t sample = 0; table.shared && table.augmenter && sample < rows.size(); ++sample) {
      plans[i].push_back(plans[0][sample].for_partner(key_of(sample, i), *table.shared));
    }
    const PixelSize size = collated_size(tables, i, picks);
    add_samples(table, picks[i], size,
                table.augmenter ? table.augmenter->read(picks[i], plans[i], size,
                                                        table.rule.multiple, table.repeat, pin)
                                : table.reader.read(picks[i], size, table.repeat, pin),
                batch, pin);
  }
}

void collate_fixed(std::span<const SampledTable> tables, std::span<const Row> rows,
                   MicroBatch& batch) {
  const auto picks = pick_rows(tables, rows, [&](size_t sample, size_t i, PixelSize extent) {
    const CropRule& rule = tables[i].rule;
    const bool in_turn = i == 0 && tables[i].reader.axes() == CropAxes::kSequence;
    return Pick{
        rows[sample].items[i], extent,
        in_turn ? consecutive_crop(rule, extent, rows[sample].part) : centre_crop(rule, extent)};
  });
  for (size_t i = 0; i < tables.size(); ++i) {
    const PixelSize size = collated_size(tables, i, picks);
    add_samples(tables[i], picks[i], size,
                tables[i].reader.read(picks[i], size, tables[i].repeat, false), batch, false);
  }
}

}  // namespace lockstep
