#include "infer/task_inputs.h"

#include <algorithm>

#include "core/error.h"
#include "loader/dataset.h"
#include "recipe/preparation.h"
#include "recipe/record.h"

namespace lockstep {
namespace {

InputPreparation preparation_by_table(const Recipe& recipe, const TableRecords& records,
                                      const std::string& table, StoreKind kind, bool whole) {
  InputPreparation preparation{kind, recipe.data.at(table)};
  preparation.table = table;
  const auto found = records.find(table);
  const TableRecord record = found != records.end() ? found->second : TableRecord();
  preparation.sample_rate = preparation.options.sample_rate;
  if (!preparation.sample_rate && record.sample_rate > 0)
    preparation.sample_rate = record.sample_rate;
  preparation.channels = std::max<int64_t>(record.channels, 1);
  if (whole || kind == StoreKind::kAudio) return preparation;
  PictureCrop crop(recipe.data, table, record.short_side);
  const bool changes_size =
      kind == StoreKind::kArray
          ? crop.leader.crop.size() == 2
          : !crop.leader.crop.empty() || crop.leader.resize || crop.short_side > 0;
  if (changes_size) preparation.crop = std::move(crop);
  return preparation;
}

// An input without a table is taken as it is, which would be wrong if it is meant for this one.
void refuse_unnamed_table(const Recipe& recipe, const TableRecords& records, const TaskSpec& task,
                          const std::string& key, bool whole) {
  const StoreKind kind = store_kind_named(task.inputs.at(key).kind).value();
  for (const auto& [name, options] : recipe.data) {
    const auto record = records.find(name);
    const auto held =
        record != records.end() ? store_kind_named(record->second.kind) : options.implied_kind();
    const auto is_served = [&table = name](const auto& input) {
      return input.second.like.empty() ? input.first == table : input.second.like == table;
    };
    // Arrays hold anything, so a table of them that another input stands for is not this one's.
    if (held != kind || (kind == StoreKind::kArray && std::ranges::any_of(task.inputs, is_served)))
      continue;
    if (!options.changes_values() && options.reshape.empty() && !options.has_python_transform() &&
        !preparation_by_table(recipe, records, name, kind, whole).crop)
      continue;
    fail_input(
        "{0}.inputs.{1}: no data table has this name. Say like = \"{2}\" to prepare its files as "
        "validation prepares data.{2}, or like = \"{3}\" to take them as they are",
        task.where, key, name, InputSpec::kNoTable);
  }
}

}  // namespace

TableRecords adopt_trained_tables(Recipe& recipe) {
  inherit_preparation(recipe);
  DataTables tables;
  TableRecords records;
  for (const auto& [name, spec] : recipe.networks) {
    if (!spec.loads_weights()) continue;
    TrainedTables trained = trained_tables(*spec.weights);
    tables.merge(trained.options);
    records.merge(trained.records);
  }
  if (recipe.data.empty()) recipe.data = std::move(tables);
  for (const auto& [key, options] : recipe.data) {
    try {
      if (!records.contains(key)) records[key] = read_table_record(options);
    } catch (const InputError&) {
      continue;  // Inference needs no store.
    }
  }
  return records;
}

std::map<std::string, InputPreparation> prepare_inputs(const Recipe& recipe, const TaskSpec& task,
                                                       const TableRecords& records) {
  const bool writes_picture = std::ranges::any_of(task.outputs, [](const auto& output) {
    return output.second.kind == "image" || output.second.kind == "mask";
  });
  std::map<std::string, InputPreparation> preparations;
  for (const auto& [key, input] : task.inputs) {
    const StoreKind kind = store_kind_named(input.kind).value();
    const bool whole = input.whole.value_or(writes_picture ||
                                            (task.has_windows() && key == task.windowed_input()));
    const std::string& table = input.like.empty() ? key : input.like;
    InputPreparation& preparation = preparations[key] = {kind};
    if (recipe.data.contains(table)) {
      preparation = preparation_by_table(recipe, records, table, kind, whole);
    } else if (input.like.empty()) {
      refuse_unnamed_table(recipe, records, task, key, whole);
    }
    if (input.channels) preparation.channels = *input.channels;
    if (input.sample_rate) preparation.sample_rate = input.sample_rate;
    if (!preparation.sample_rate) preparation.sample_rate = recipe.sample_rate();
    if (kind == StoreKind::kAudio && !preparation.sample_rate && !recipe.data.empty() &&
        input.like != InputSpec::kNoTable) {
      fail_input(
          "{}.inputs.{}: the rate that the networks were trained at is not known. State it as "
          "sample_rate, or say like = \"{}\" to take each file at its own rate",
          task.where, key, InputSpec::kNoTable);
    }
  }
  return preparations;
}

}  // namespace lockstep
