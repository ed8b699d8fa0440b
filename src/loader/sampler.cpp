#include "loader/sampler.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "loader/sample_sizes.h"
#include "store/shard.h"

namespace lockstep {

Sampler::Sampler(std::vector<TableItems> tables, ItemSet items, const Sampler* training)
    : sources_(std::move(tables)), items_(std::move(items)) {
  std::span<const SampledTable> trained;
  if (training != nullptr) trained = training->tables_;
  for (const TableItems& source : sources_) {
    std::vector<int64_t> extremes;
    for (const ItemForm& form : source.extremes) extremes.push_back(form.item);
    in_data_table(source.key, [&] {
      add_sampled_table(tables_, source.key, *source.options, source.store, extremes,
                        trained.empty() ? nullptr : &trained[tables_.size()]);
    });
  }
  dropped_ = items_.size();
  items_ = fit_sample_sizes(tables_, sources_, items_, trained);
  dropped_ -= items_.size();
  if (training == nullptr) in_data_table(sources_.front().key, [&] { start_order(); });
}

void Sampler::start_order() {
  const SampledTable& leader = tables_.front();
  order_.emplace(sources_.front(), items_);
  if (!leader.options->bucket_by_length || leader.options->validates_all) return;
  if (leader.size) {
    fail_option("bucket_by_length", "has no use where every sample is {}", describe_samples(0));
  }
  buckets_.emplace(leader.key, leader.options->step_samples, order_->shortest_epoch(),
                   [this](int64_t seed, int64_t position) {
                     try {
                       return drawn_length(tables_, row_at(seed, position), seed);
                     } catch (const DamagedBlock&) {
                       return int64_t{0};  // Reading the sample meets the damage again.
                     }
                   });
}

void Sampler::list_keys(size_t column, std::vector<std::string>& keys) const {
  const TableItems& source = sources_[column];
  keys.push_back(source.key);
  if (tables_[column].reader.axes() == CropAxes::kSequence) keys.push_back(source.key + "_length");
  if (source.labelled) keys.push_back(source.key + "_label");
  for (const FieldReader& field : source.fields) keys.push_back(source.key + "_" + field.name());
}

std::string Sampler::describe_samples(size_t column) const {
  const SampledTable& table = tables_[column];
  std::vector<std::string> lengths;
  for (const int64_t length : table.reader.sample_shape(table.size.value_or(PixelSize{1, -1}))) {
    lengths.push_back(length < 0 ? "*" : fmt::to_string(length));
  }
  return fmt::format("{} [{}]", dtype_name(table.reader.dtype()), fmt::join(lengths, ", "));
}

Row Sampler::row_of(int64_t item) const {
  Row row;
  for (const TableItems& source : sources_) row.items.push_back((*source.partners)(item));
  return row;
}

Row Sampler::row_at(int64_t seed, int64_t position) const {
  Row row = row_of(order_->item_at(seed, position));
  row.position = position;
  return row;
}

void Sampler::add_beside(MicroBatch& batch, const std::vector<Row>& rows, bool pin) const {
  std::vector<int64_t> items(rows.size());
  for (size_t i = 0; i < sources_.size(); ++i) {
    std::ranges::transform(rows, items.begin(), [&](const Row& row) { return row.items[i]; });
    sources_[i].add_to(batch, items, pin);
  }
}

void Sampler::sample_random(MicroBatch& batch, int64_t seed, int64_t first_position,
                            bool pin) const {
  std::vector<Row> rows;
  rows.reserve(batch.samples);
  for (int64_t position = first_position; position < first_position + batch.samples; ++position)
    rows.push_back(row_at(seed, buckets_ ? buckets_->source_of(seed, position) : position));
  const auto collate = [&] {
    collate_random(tables_, rows, seed, batch, pin);
    add_beside(batch, rows, pin);
  };
  if (!tables_.front().options->replaces_damaged) return collate();
  const MicroBatch before = batch;
  try {
    collate();
  } catch (const DamagedBlock&) {
    batch = before;
    for (Row& row : rows) row = sound_row(row, seed, batch.bad_blocks);
    collate();
  }
}

// A row is read alone, so that what stands in for it follows from its position and the damage only.
Row Sampler::sound_row(Row row, int64_t seed, std::vector<std::string>& bad_blocks) const {
  constexpr int64_t kMostAttempts = 64;
  for (int64_t attempt = 0;; ++attempt) {
    try {
      MicroBatch alone{.samples = 1};
      collate_random(tables_, {&row, 1}, seed, alone, false);
      add_beside(alone, {row}, false);
      return row;
    } catch (const DamagedBlock& damage) {
      if (attempt == kMostAttempts) throw;
      bad_blocks.push_back(damage.place());
    }
    const int64_t position = row.position;
    row = row_of(order_->item_at(
        seed,
        static_cast<int64_t>(Key(seed).fold("stand-in").fold(position).draw(attempt) >> 24U)));
    row.position = position;
  }
}

int64_t Sampler::fixed_samples() const {
  const SampledTable& leader = tables_.front();
  if (leader.reader.axes() != CropAxes::kSequence || !leader.rule.crop) return rows();
  // They are counted on demand, since most training items are never read as fixed samples.
  std::call_once(counted_, [&] {
    std::vector<int64_t> ends;
    std::vector<PixelSize> extents(tables_.size());
    leader.reader.store().for_each_record(items_, [&](int64_t item, const ItemRecord& record) {
      extents.front() = leader.reader.extent_of(record.shape());
      for (size_t i = 1; i < tables_.size(); ++i)
        extents[i] = tables_[i].reader.extent((*sources_[i].partners)(item));
      const int64_t crops = consecutive_crops(leader.rule, usable_extent(tables_, 0, extents));
      ends.push_back((ends.empty() ? 0 : ends.back()) + crops);
    });
    fixed_ends_ = std::move(ends);
  });
  return fixed_ends_.back();
}

void Sampler::sample_fixed(MicroBatch& batch, int64_t first) const {
  const int64_t total = fixed_samples();
  std::vector<Row> rows;
  for (int64_t position = first; position < first + batch.samples; ++position) {
    const int64_t sample = position % total;
    if (fixed_ends_.empty()) {
      rows.push_back(row_of(items_[sample]));
      continue;
    }
    const int64_t place = std::ranges::upper_bound(fixed_ends_, sample) - fixed_ends_.begin();
    rows.push_back(row_of(items_[place]));
    rows.back().part = sample - (place == 0 ? 0 : fixed_ends_[place - 1]);
  }
  collate_fixed(tables_, rows, batch);
  add_beside(batch, rows, false);
  for (const TableItems& source : sources_) {
    std::vector<SampleOrigin>& origins = batch.origins.at(source.key);
    for (int64_t i = 0; i < batch.samples; ++i) {
      origins[i].part = rows[i].part;
      origins[i].is_repeat = first + i >= total;
    }
  }
}

}  // namespace lockstep
