#include "loader/table_group.h"

#include <algorithm>
#include <cstdlib>

#include "core/checksum.h"
#include "core/text.h"
#include "loader/augment/augmentation.h"
#include "loader/split.h"

namespace lockstep {
namespace {

/// The training side of a group, or its validation side.
struct GroupSide {
  std::vector<TableItems> tables;
  ItemSet items;  ///< The leader's.
};

// It is taken before short items are dropped, so that a resume may change the crop.
std::string identity_of(const TableItems& table, const ItemSet& leading) {
  Checksum sum;
  sum.add(table.store->identity());
  std::vector<int64_t> run;
  run.reserve(4096);
  const auto flush = [&] {
    sum.add(run.data(), run.size() * sizeof(int64_t));
    run.clear();
  };
  const Partners& partner_of = *table.partners;
  leading.for_each([&](int64_t item) {
    run.push_back(partner_of(item));
    if (run.size() == run.capacity()) flush();
  });
  flush();
  return to_hex(sum.value());
}

// Adds a table on `store` to a side, whose first table leads.
TableItems& add_table(GroupSide& side, const std::string& key, const DataOptions& options,
                      std::shared_ptr<const Store> store, const ItemSet& used) {
  TableItems table{key, &options, std::move(store)};
  if (!side.tables.empty()) {
    table.partners =
        std::make_shared<Partners>(*side.tables.front().store, used, *table.store, options.partner);
  }
  table.use(table.partners->of(used, table.store->size()));
  return side.tables.emplace_back(std::move(table));
}

void add_validation_store(GroupSide& held, const TableItems& training, OpenStores& stores) {
  const DataOptions& options = *training.options;
  const std::shared_ptr<const Store> store = stores.open({options.validation.path}, options);
  if (describe_kind(store->settings()) != describe_kind(training.store->settings())) {
    fail_option("validation", "{} is {}, but {} is {}", store->folder().string(),
                describe_kind(store->settings()), training.store->folder().string(),
                describe_kind(training.store->settings()));
  }
  if (held.tables.empty()) held.items = ItemSet::all(store->size());
  number_labels_like(add_table(held, training.key, options, store, held.items), training);
}

// Both sides get one list of classes for each field.
void number_fields(TableItems& training, TableItems* held, TableRecord& record) {
  const std::optional<TableRecord>& trained = training.options->trained;
  for (size_t i = 0; i < training.fields.size(); ++i) {
    FieldReader& field = training.fields[i];
    if (!field.option().has_classes()) continue;
    std::vector<std::string> names = field.option().names;
    if (names.empty() && trained && trained->field_classes.contains(field.name()))
      names = trained->field_classes.at(field.name());
    if (names.empty())
      names = list_classes(
          std::array<const FieldReader*, 2>{&field, held != nullptr ? &held->fields[i] : &field});
    field.number_classes(names);
    if (held != nullptr) held->fields[i].number_classes(names);
    record.field_classes[field.name()] = std::move(names);
  }
}

TableRecord finish_table(GroupSide& training, GroupSide& held) {
  TableItems& own = training.tables.back();
  TableItems* validated = held.tables.empty() ? nullptr : &held.tables.back();
  const Store& other = *(validated != nullptr ? *validated : own).store;
  TableRecord record = record_of_stores(*own.options, own.store->settings(), other.settings());
  if (validated != nullptr) record.validation = identity_of(*validated, held.items);
  for (const Store::Part& part : own.store->parts())
    record.editions.push_back(part.manifest.identity);
  if (&other != own.store.get()) record.editions.push_back(other.manifest().identity);
  number_fields(own, validated, record);
  return record;
}

std::string describe_items(const TableGroup& group) {
  const std::optional<Sampler>& held = group.validation;
  const TableItems& leader = group.training->tables().front();
  const bool trains = !leader.options->validates_all;
  std::string text =
      trains ? fmt::format("{} items for training", format_count(group.training->rows())) : "";
  if (held) {
    const std::string rows = format_count(held->rows());
    text += trains ? fmt::format(", {} for validation", rows) : rows + " items";
    if (held->fixed_samples() != held->rows())
      text += fmt::format(" ({} crops)", format_count(held->fixed_samples()));
  }
  const auto add = [&](int64_t count, std::string_view what) {
    if (count > 0) text += fmt::format(", {} {}", format_count(count), what);
  };
  int64_t appended = 0;
  for (const Store::Part& part : leader.store->parts()) appended += part.appended;
  add(group.excluded, "excluded");
  add(group.copies, "left out as copies of held-out items");
  add((trains ? group.training->dropped() : 0) + (held ? held->dropped() : 0),
      "dropped as smaller than the crop");
  add(appended, "not used, which were appended after the run began");
  return text;
}

}  // namespace

std::shared_ptr<const Store> OpenStores::open(const std::vector<fs::path>& folders,
                                              const DataOptions& options) {
  Editions editions;
  if (options.trained && !options.validates_all) editions = options.trained->editions;
  auto& store = stores_[{folders, editions}];
  if (store) return store;
  const bool cached = std::ranges::any_of(tables_, [&](const auto& entry) {
    const DataOptions& table = entry.second;
    return table.cache == "memory" &&
           (table.stores == folders || std::vector{table.validation.path} == folders);
  });
  store = std::make_shared<const Store>(folders, StoreOptions{cached, editions});
  for (const Store::Part& part : store->parts()) {
    if (part.manifest.items == 0) fail_input("the store {} holds no items", part.folder.string());
  }
  return store;
}

void OpenStores::load_into_memory() const {
  for (const auto& [name, store] : stores_) store->load_into_memory();
}

TableRecord record_of_stores(const DataOptions& options, const StoreSettings& training,
                             const StoreSettings& validated) {
  const auto side = validated.options.find("short-side");
  return {.kind = std::string(name_of(training.kind)),
          .classes = options.class_names.empty() ? training.label_names : options.class_names,
          .sample_rate = training.sample_rate,
          .short_side =
              side == validated.options.end() ? 0 : std::strtoll(side->second.c_str(), nullptr, 10),
          .channels = channels_of(training),
          .joins_copies = !options.trained || options.trained->joins_copies};
}

TableGroup::TableGroup(const DataTables& tables, const std::string& leader, OpenStores& stores) {
  const DataOptions& lead = tables.at(leader);
  std::vector<std::string> keys = {leader};
  for (const auto& [key, options] : tables) {
    if (options.paired_with == leader) keys.push_back(key);
  }
  Split split;
  GroupSide trained;
  GroupSide held;
  const auto add = [&](const std::string& key, const DataOptions& options) {
    const bool has_store = !lead.validates_all && validates_on_store(options);
    if (key != leader && !lead.validates_all &&
        (options.validation.is_set() != has_store || has_store != validates_on_store(lead))) {
      fail_option("validation", "must name a store if data.{}.validation does, and else be unset",
                  leader);
    }
    const std::shared_ptr<const Store> store = stores.open(options.stores, options);
    if (key == leader) {
      split = split_store(*store, options);
      trained.items = split.training;
      held.items = split.validation;
    }
    number_labels(add_table(trained, key, options, store, split.used));
    if (has_store) add_validation_store(held, trained.tables.back(), stores);
    if (split.validation.size() > 0) held.tables.push_back(trained.tables.back());
    records[key] = finish_table(trained, held);
    identities[key] = identity_of(trained.tables.back(), trained.items);
    if (!lead.validates_all) identities[key] += augmentation_identity(options);
  };
  for (const std::string& key : keys) in_data_table(key, [&] { add(key, tables.at(key)); });
  excluded = split.excluded;
  copies = split.copies;
  training.emplace(std::move(trained.tables), std::move(trained.items));
  if (held.tables.empty()) return;
  try {
    validation.emplace(std::move(held.tables), std::move(held.items), &*training);
  } catch (const InputError& error) {
    fail_input("among the validation items: {}", error.what());
  }
}

std::vector<std::string> TableGroup::describe() const {
  std::vector<std::string> lines;
  for (const TableItems& table : training->tables()) {
    const TableRecord& record = records.at(table.key);
    std::string line =
        fmt::format("data.{}: {}", table.key, training->describe_samples(lines.size()));
    if (record.sample_rate > 0) line += fmt::format(" at {} Hz", record.sample_rate);
    for (const auto& [field, names] : record.field_classes)
      line += fmt::format(", {} classes of {}", format_count(std::ssize(names)), field);
    lines.push_back(
        line + "; " +
        (lines.empty() ? describe_items(*this) : "paired with data." + table.options->paired_with));
  }
  return lines;
}

}  // namespace lockstep
