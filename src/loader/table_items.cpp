#include "loader/table_items.h"

#include <ATen/ops/empty.h>

#include <algorithm>

#include "core/utf8.h"

namespace lockstep {
namespace {

// A name that `classes` lacks is blamed on `option`; `owner` says in words whose classes they are.
std::vector<int64_t> match_labels(const Store& store, const std::vector<std::string>& classes,
                                  const char* option, const std::string& owner) {
  std::map<std::string, int64_t> numbers;
  for (int64_t number = 0; number < std::ssize(classes); ++number)
    numbers[classes[number]] = number;
  // Folders that were named on macOS have their accents apart.
  for (int64_t number = 0; number < std::ssize(classes); ++number)
    numbers.try_emplace(to_nfc(classes[number]), number);
  std::vector<int64_t> labels;
  for (const std::string& name : store.settings().label_names) {
    const auto found = numbers.find(numbers.contains(name) ? name : to_nfc(name));
    if (found == numbers.end()) {
      fail_option(option, "{} has the label '{}', which {} lacks", store.folder().string(), name,
                  owner);
    }
    labels.push_back(found->second);
  }
  return labels;
}

// Bare numbers beside named classes count places in the sorted names, as ImageNet's val.txt does.
void check_labels_are_places(const TableItems& table, const std::vector<std::string>& classes,
                             const char* option) {
  const std::string folder = table.store->folder().string();
  if (!std::ranges::is_sorted(classes) || are_renumbered(classes)) {
    fail_option(option,
                "the labels of {} are bare numbers, which may count the classes in their order or "
                "go by their names, such as '{}'; label it with the classes' names",
                folder, classes.back());
  }
  for (const ItemForm& form : table.extremes) {
    if (form.label < std::ssize(classes)) continue;
    fail_option(option, "{} has the label {}, but the {} classes count from 0",
                table.store->describe(form.item), form.label, classes.size());
  }
}

}  // namespace

void TableItems::use(ItemSet items) {
  used = std::move(items);
  extremes = store->extremes(used);
  for (const auto& [name, field] : options->fields)
    fields.emplace_back(*store, used, *options, name);
}

std::map<int64_t, std::string> TableItems::extreme_labels(const std::string& state_key) const {
  std::map<int64_t, int64_t> items;
  const auto add = [&](int64_t item, int64_t label) {
    items.try_emplace(run_label(label), item);
    if (items.size() > 4) items.erase(std::next(items.begin(), 2));
  };
  if (labelled && state_key == key + "_label") {
    if (std::ranges::is_sorted(label_map)) {
      for (const ItemForm& form : extremes) add(form.item, form.label);
    } else {
      store->for_each_record(
          used, [&](int64_t item, const ItemRecord& record) { add(item, record.label); });
    }
  }
  for (const FieldReader& field : fields) {
    if (state_key == key + "_" + field.name()) items = field.extreme_classes();
  }
  std::map<int64_t, std::string> named;
  for (const auto& [label, item] : items) named[label] = store->describe(item);
  return named;
}

void TableItems::add_to(MicroBatch& batch, std::span<const int64_t> items, bool pin) const {
  std::vector<SampleOrigin>& origins = batch.origins[key];
  const std::vector<ItemRecord> records = store->records(items);
  for (size_t i = 0; i < items.size(); ++i) {
    origins.push_back({std::move(store->texts(items[i], records[i]).front()), items[i]});
    batch.items.push_back(std::string(key).append(": ").append(origins.back().name));
  }
  if (labelled) {
    at::Tensor labels =
        at::empty({std::ssize(items)}, at::TensorOptions(at::kLong).pinned_memory(pin));
    std::ranges::transform(records, labels.mutable_data_ptr<int64_t>(),
                           [&](const ItemRecord& record) { return run_label(record.label); });
    batch.tensors.push_back({key + "_label", std::move(labels)});
  }
  for (const FieldReader& field : fields) field.add_to(batch, key + "_" + field.name(), items, pin);
}

void number_labels(TableItems& training) {
  const DataOptions& options = *training.options;
  const Store& store = *training.store;
  training.labelled = store.has_labels();
  if (options.class_names.empty() || (options.validates_all && !training.labelled)) return;
  if (store.settings().label_names.empty()) {
    if (options.validates_all)
      return check_labels_are_places(training, options.class_names, "store");
    fail_option("class_names", "needs labels with names, but {} has {}", store.folder().string(),
                store.has_labels() ? "bare numbers" : "no labels");
  }
  if (options.classes && std::ssize(options.class_names) > *options.classes) {
    fail_option("classes", "is {}, but the run has {} classes; see `class_names`", *options.classes,
                options.class_names.size());
  }
  training.label_map = match_labels(store, options.class_names, "store", "the run's class list");
}

void number_labels_like(TableItems& validation, const TableItems& training) {
  validation.labelled = training.labelled;
  if (!training.labelled) return;
  const Store& store = *validation.store;
  const std::string trained = training.store->folder().string();
  const std::vector<std::string>& classes = training.store->settings().label_names;
  const bool has_names = !store.settings().label_names.empty();
  if (!store.has_labels() || (has_names && classes.empty())) {
    fail_option("validation",
                "{} must be labelled as {} is; pack both with the same kind of --labels",
                store.folder().string(), trained);
  }
  const std::vector<std::string>& stated = training.options->class_names;
  if (has_names) {
    validation.label_map = match_labels(store, stated.empty() ? classes : stated, "validation",
                                        stated.empty() ? trained : "the run's class list");
  } else if (!classes.empty()) {
    check_labels_are_places(validation, classes, "validation");
    validation.label_map = training.label_map;
  }
}

}  // namespace lockstep
