#include "loader/dataset.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstdlib>
#include <deque>
#include <numeric>

#include "core/checksum.h"
#include "core/text.h"
#include "loader/sampler.h"
#include "loader/selection.h"
#include "loader/transforms.h"

namespace lockstep {
namespace {

using Columns = std::vector<Sampler::Column>;

std::string identity_of(const Sampler::Column& column) {
  Checksum sum;
  sum.add(column.store->manifest().identity);
  sum.add(column.items.data(), column.items.size() * sizeof(int64_t));
  return to_hex(sum.value());
}

void check_validation_store(const Store& training, const Store& validation) {
  const auto describe = [](const Store& store) {
    const int64_t rate = store.manifest().settings.sample_rate;
    return fmt::format("of kind \"{}\"{}", name_of(store.kind()),
                       rate > 0 ? fmt::format(" at {} Hz", rate) : "");
  };
  if (describe(validation) != describe(training)) {
    fail_option("validation", "{} is {}, but {} is {}", validation.folder().string(),
                describe(validation), training.folder().string(), describe(training));
  }
  const auto has_names = [](const Store& store) {
    return !store.manifest().settings.label_names.empty();
  };
  if (training.has_labels() &&
      (!validation.has_labels() || has_names(training) != has_names(validation))) {
    fail_option("validation",
                "{} must be labelled as {} is; pack both with the same kind of --labels",
                validation.folder().string(), training.folder().string());
  }
}

TableRecord record_of_stores(const DataOptions& options, const StoreSettings& training,
                             const StoreSettings& validated) {
  const auto side = validated.options.find("short-side");
  return {.kind = std::string(name_of(training.kind)),
          .classes = options.class_names.empty() ? training.label_names : options.class_names,
          .sample_rate = training.sample_rate,
          .short_side = side == validated.options.end()
                            ? 0
                            : std::strtoll(side->second.c_str(), nullptr, 10)};
}

Sampler::Column training_column(const std::string& key, const DataOptions& options,
                                const std::shared_ptr<const Store>& store,
                                std::vector<int64_t> items) {
  Sampler::Column column{key, &options, store, std::move(items), store->has_labels()};
  if (options.class_names.empty()) return column;
  if (store->manifest().settings.label_names.empty()) {
    fail_option("class_names", "needs labels with names, but {} has {}", store->folder().string(),
                store->has_labels() ? "bare numbers" : "no labels");
  }
  if (options.classes && std::ssize(options.class_names) > *options.classes) {
    fail_option("classes", "is {}, but the run has {} classes; see `class_names`", *options.classes,
                options.class_names.size());
  }
  column.label_map = match_labels(*store, options.class_names, "store", "the run's class list");
  return column;
}

}  // namespace

/// A table that is paired with no other, and those that are paired with it.
struct TableGroup {
  std::vector<std::string> keys;
  std::optional<Sampler> training;
  std::optional<Sampler> validation;
  int64_t excluded = 0;
};

struct Dataset::State {
  DataTables tables;
  std::map<fs::path, std::shared_ptr<const Store>> stores;
  std::deque<TableGroup> groups;
  std::map<std::string, std::string> identities;
  TableRecords records;

  /// Tables that name one store share its index, and its cache if any of them asks for one.
  std::shared_ptr<const Store> open(const fs::path& folder) {
    auto& store = stores[folder];
    if (store) return store;
    const bool cached = std::ranges::any_of(tables, [&](const auto& entry) {
      const DataOptions& options = entry.second;
      return options.cache == "memory" &&
             (options.stores.front() == folder || options.validation.path == folder);
    });
    store = std::make_shared<const Store>(folder, cached);
    if (store->size() == 0) fail_input("the store {} holds no items", folder.string());
    return store;
  }

  Sampler::Column validation_column(const Sampler::Column& training) {
    Sampler::Column column{training.key, training.options,  training.store,
                           {},           training.labelled, training.label_map};
    if (!validates_on_store(*training.options)) return column;
    column.store = open(training.options->validation.path);
    check_validation_store(*training.store, *column.store);
    if (!training.labelled) return column;
    const std::vector<std::string>& stated = training.options->class_names;
    column.label_map = match_labels(
        *column.store, stated.empty() ? training.store->manifest().settings.label_names : stated,
        "validation", stated.empty() ? training.store->folder().string() : "the run's class list");
    return column;
  }

  void add_leader(const std::string& key, TableGroup& group, Columns& training, Columns& held) {
    const DataOptions& options = tables.at(key);
    const auto store = open(options.stores.front());
    Split split = split_store(*store, options);
    group.excluded = split.excluded;
    training.push_back(training_column(key, options, store, std::move(split.training)));
    if (!options.validation.is_set()) return;
    held.push_back(validation_column(training.back()));
    if (validates_on_store(options)) {
      split.validation.resize(held.back().store->size());
      std::iota(split.validation.begin(), split.validation.end(), 0);
    }
    held.back().items = std::move(split.validation);
  }

  void add_partner(const std::string& key, Columns& training, Columns& held) {
    const DataOptions& options = tables.at(key);
    const bool has_store = validates_on_store(options);
    if (options.validation.is_set() != has_store ||
        has_store != validates_on_store(*training.front().options)) {
      fail_option("validation", "must name a store if data.{}.validation does, and else be unset",
                  options.paired_with);
    }
    const auto store = open(options.stores.front());
    const auto partners = [](const Columns& columns, const Store& partner) {
      return find_partners(*columns.front().store, columns.front().items, partner);
    };
    training.push_back(training_column(key, options, store, partners(training, *store)));
    if (held.empty()) return;
    held.push_back(validation_column(training.back()));
    held.back().items = partners(held, *held.back().store);
  }

  void add_group(const std::string& leader) {
    TableGroup& group = groups.emplace_back();
    Columns training;
    Columns held;
    in_data_table(leader, [&] { add_leader(leader, group, training, held); });
    for (const auto& entry : tables) {
      if (entry.second.paired_with != leader) continue;
      in_data_table(entry.first, [&] { add_partner(entry.first, training, held); });
    }
    // Identities are taken before short items are dropped, so that a resume may change the crop.
    for (size_t i = 0; i < training.size(); ++i) {
      const Sampler::Column& column = training[i];
      group.keys.push_back(column.key);
      identities[column.key] = identity_of(column);
      const Store& validated = *(held.empty() ? column : held[i]).store;
      records[column.key] = record_of_stores(*column.options, column.store->manifest().settings,
                                             validated.manifest().settings);
      if (!held.empty()) records[column.key].validation = identity_of(held[i]);
    }
    group.training.emplace(std::move(training));
    if (held.empty()) return;
    try {
      group.validation.emplace(std::move(held), &*group.training);
    } catch (const InputError& error) {
      fail_input("among the validation items: {}", error.what());
    }
  }

  int64_t validation_samples() const {
    int64_t most = 0;
    for (const TableGroup& group : groups) {
      if (group.validation) most = std::max(most, group.validation->fixed_samples());
    }
    return most;
  }

  std::string describe_items(const TableGroup& group) const {
    std::string text = fmt::format("{} items for training", format_count(group.training->rows()));
    int64_t dropped = group.training->dropped();
    if (const auto& held = group.validation) {
      text += fmt::format(", {} for validation", format_count(held->rows()));
      if (held->fixed_samples() != held->rows()) {
        text += fmt::format(" ({} crops)", format_count(held->fixed_samples()));
      }
      dropped += held->dropped();
    }
    if (group.excluded > 0) text += fmt::format(", {} excluded", format_count(group.excluded));
    if (dropped > 0) {
      text += fmt::format(", {} dropped as smaller than the crop", format_count(dropped));
    }
    return text;
  }
};

TableRecord read_table_record(const DataOptions& options) {
  const StoreSettings training = read_manifest(options.stores.front()).settings;
  return record_of_stores(
      options, training,
      validates_on_store(options) ? read_manifest(options.validation.path).settings : training);
}

Dataset::Dataset(const DataTables& tables) {
  check_data_tables(tables);
  auto state = std::make_shared<State>();
  state->tables = tables;
  for (const auto& [key, options] : tables) {
    if (options.paired_with.empty()) state->add_group(key);
  }
  state_ = std::move(state);
}

std::vector<std::string> Dataset::keys() const {
  std::vector<std::string> keys;
  for (const TableGroup& group : state_->groups) {
    for (size_t i = 0; i < group.keys.size(); ++i) group.training->list_keys(i, keys);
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
  for (const TableGroup& group : state_->groups) {
    for (size_t i = 0; i < group.keys.size(); ++i) {
      const auto rate = sample_rate(group.keys[i]);
      lines.push_back(fmt::format(
          "data.{}: {}{}; {}", group.keys[i], group.training->describe_samples(i),
          rate ? fmt::format(" at {} Hz", *rate) : "",
          i == 0 ? state_->describe_items(group) : "paired with data." + group.keys.front()));
    }
  }
  return fmt::to_string(fmt::join(lines, "\n"));
}

std::optional<int64_t> Dataset::sample_rate(const std::string& key) const {
  const auto table = state_->tables.find(key);
  if (table == state_->tables.end()) return std::nullopt;
  const StoreSettings& settings = state_->stores.at(table->second.stores.front())->manifest().settings;
  return settings.kind == StoreKind::kAudio ? std::optional(settings.sample_rate) : std::nullopt;
}

std::map<int64_t, std::string> Dataset::extreme_labels(const std::string& key) const {
  std::map<int64_t, std::string> labels;
  for (const auto& [name, options] : state_->tables) {
    if (key == name + "_label" && options.has_python_transform()) return labels;
  }
  for (const TableGroup& group : state_->groups) {
    labels.merge(group.training->extreme_labels(key));
    if (group.validation) labels.merge(group.validation->extreme_labels(key));
  }
  return labels;
}

void Dataset::start_transforms(int64_t workers, double timeout) {
  if (has_python_transforms(state_->tables))
    transforms_ = std::make_shared<Transforms>(state_->tables, workers, timeout);
}

void Dataset::fill_caches() const {
  for (const auto& [folder, store] : state_->stores) store->load_into_memory();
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
