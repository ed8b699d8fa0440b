#include "loader/dataset.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <deque>

#include "loader/split.h"
#include "loader/table_group.h"
#include "loader/transforms.h"

namespace lockstep {

struct Dataset::State {
  DataTables tables;
  OpenStores stores{tables};
  std::deque<TableGroup> groups;
  std::map<std::string, std::string> identities;
  TableRecords records;

  int64_t validation_samples() const {
    int64_t most = 0;
    for (const TableGroup& group : groups) {
      if (group.validation) most = std::max(most, group.validation->fixed_samples());
    }
    return most;
  }
};

TableRecord read_table_record(const DataOptions& options) {
  std::vector<Store::Part> parts;
  for (const fs::path& folder : options.stores) parts.push_back(read_edition(folder, std::nullopt));
  const StoreSettings training = joint_settings(parts);
  return record_of_stores(
      options, training,
      validates_on_store(options) ? read_manifest(options.validation.path).settings : training);
}

Dataset::Dataset(const DataTables& tables) {
  check_data_tables(tables);
  auto state = std::make_shared<State>();
  state->tables = tables;
  for (const auto& [key, options] : tables) {
    if (!options.paired_with.empty()) continue;
    const TableGroup& group = state->groups.emplace_back(state->tables, key, state->stores);
    state->identities.insert(group.identities.begin(), group.identities.end());
    state->records.insert(group.records.begin(), group.records.end());
  }
  state_ = std::move(state);
}

std::vector<std::string> Dataset::keys() const {
  std::vector<std::string> keys;
  for (const TableGroup& group : state_->groups) {
    for (size_t i = 0; i < group.records.size(); ++i) group.training->list_keys(i, keys);
  }
  return keys;
}

std::map<std::string, std::string> Dataset::identities() const {
  return state_->identities;
}

const TableRecords& Dataset::records() const {
  return state_->records;
}

int64_t Dataset::training_items() const {
  int64_t most = 0;
  for (const TableGroup& group : state_->groups) most = std::max(most, group.training->rows());
  return most;
}

std::string Dataset::describe() const {
  std::vector<std::string> lines;
  for (const TableGroup& group : state_->groups)
    std::ranges::move(group.describe(), std::back_inserter(lines));
  return fmt::to_string(fmt::join(lines, "\n"));
}

int64_t Dataset::dropped_from_validation() const {
  int64_t dropped = 0;
  for (const TableGroup& group : state_->groups)
    dropped += group.validation ? group.validation->dropped() : 0;
  return dropped;
}

std::optional<int64_t> Dataset::sample_rate(const std::string& key) const {
  const auto record = state_->records.find(key);
  if (record == state_->records.end() || record->second.sample_rate == 0) return std::nullopt;
  return record->second.sample_rate;
}

std::vector<std::string> Dataset::class_names(const std::string& key) const {
  ClassLists lists = class_lists(state_->records);
  return std::move(lists[key]);
}

std::map<int64_t, std::string> Dataset::extreme_labels(const std::string& key) const {
  std::map<int64_t, std::string> labels;
  for (const TableGroup& group : state_->groups) {
    for (size_t i = 0; i < group.records.size(); ++i) {
      const TableItems& table = group.training->tables()[i];
      if (table.options->has_python_transform()) continue;
      labels.merge(table.extreme_labels(key));
      if (group.validation && group.validation->tables()[i].store != table.store)
        labels.merge(group.validation->tables()[i].extreme_labels(key));
    }
  }
  return labels;
}

void Dataset::start_transforms(int64_t workers, double timeout) {
  if (!has_python_transforms(state_->tables)) return;
  DataTables tables = state_->tables;
  for (auto& [key, options] : tables)
    options.pad_value = options.padding(*store_kind_named(state_->records.at(key).kind));
  transforms_ = std::make_shared<Transforms>(tables, workers, timeout);
}

void Dataset::fill_caches() const {
  state_->stores.load_into_memory();
}

MicroBatch Dataset::training(int64_t seed, int64_t first_position, int64_t samples,
                             bool pin) const {
  MicroBatch batch{.samples = samples};
  for (const TableGroup& group : state_->groups) {
    group.training->sample_random(batch, seed, first_position, pin);
  }
  if (transforms_) transforms_->apply(batch, SampleUse::kTraining, Key(seed), first_position, pin);
  return batch;
}

int64_t Dataset::validation_micro_batches(int64_t micro_batch) const {
  return (state_->validation_samples() + micro_batch - 1) / micro_batch;
}

MicroBatch Dataset::validation(int64_t index, int64_t micro_batch) const {
  const int64_t first = index * micro_batch;
  MicroBatch batch{.samples = std::min(micro_batch, state_->validation_samples() - first)};
  if (index < 0 || batch.samples <= 0) fail("there is no validation micro-batch {}", index);
  for (const TableGroup& group : state_->groups) {
    (group.validation ? *group.validation : *group.training).sample_fixed(batch, first);
  }
  if (transforms_) transforms_->apply(batch, SampleUse::kValidation, Key(), first);
  return batch;
}

}  // namespace lockstep
