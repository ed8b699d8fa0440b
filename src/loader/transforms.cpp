#include "loader/transforms.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "config/code.h"
#include "core/text.h"

namespace lockstep {
namespace {

Values describe_transforms(const DataTables& tables) {
  Values described;
  for (const auto& [key, options] : tables) {
    if (!options.has_python_transform()) continue;
    const auto code = [&folder = options.code_folder](const std::string& reference) {
      return reference.empty() || reference == "none" ? Value()
                                                      : Value(Code{reference, folder}.text());
    };
    described.emplace_back(Values{key, code(options.transform),
                                  code(options.validation_transform.value_or(options.transform)),
                                  options.validation_transform.has_value(),
                                  options.pad_value.value_or(0), options.align});
  }
  return described;
}

// `infer` reads files, which have no fields, but a transform may well use them.
Value stand_in_for_field(const FieldOption& field, int64_t samples) {
  if (field.type() == FieldOption::Type::kText) return Values(samples, Value(""));
  if (field.type() == FieldOption::Type::kClasses)
    return at::zeros({samples, std::ssize(field.names)}, at::kFloat);
  return at::zeros({samples}, field.type() == FieldOption::Type::kClass ? at::kLong : at::kFloat);
}

// Returns what samples.py calls a `Batch`: one table's part of a micro-batch.
Value::Dict table_part(const MicroBatch& batch, const std::string& key,
                       const DataOptions& options) {
  Value::Dict tensors;
  Value::Dict texts;
  const auto add = [&](const std::string& name) {
    const auto tensor = std::ranges::find(batch.tensors, name, &NamedTensor::name);
    const auto text = batch.texts.find(name);
    if (tensor != batch.tensors.end()) tensors.emplace_back(name, tensor->tensor);
    if (text != batch.texts.end())
      texts.emplace_back(name, Values(text->second.begin(), text->second.end()));
    return tensor != batch.tensors.end() || text != batch.texts.end();
  };
  if (!add(key)) return {};
  for (const char* name : {"length", "label"}) {
    if (!options.fields.contains(name)) add(key + '_' + name);
  }
  for (const auto& [name, field] : options.fields) {
    if (add(key + '_' + name)) continue;
    const Value stand_in = stand_in_for_field(field, batch.samples);
    (stand_in.is_tensor() ? tensors : texts).emplace_back(key + '_' + name, stand_in);
  }
  Values lengths;
  if (const auto found = batch.true_lengths.find(key); found != batch.true_lengths.end()) {
    for (const auto& [dim, sizes] : found->second)
      lengths.emplace_back(Values{dim, Values(sizes.begin(), sizes.end())});
  }
  Values items;
  for (const std::string& item : batch.items) {
    if (item.starts_with(key + ": ")) items.emplace_back(printable(item.substr(key.size() + 2)));
  }
  const auto time = batch.time_dims.find(key);
  return {{"tensors", tensors},
          {"texts", texts},
          {"lengths", lengths},
          {"items", items},
          {"time_dim", time == batch.time_dims.end() ? int64_t{-1} : time->second}};
}

void take_transformed(MicroBatch& batch, const std::string& key, const Values& result, bool pin) {
  for (const auto& [name, tensor] : named_tensors(result[0])) {
    const auto found = std::ranges::find(batch.tensors, name, &NamedTensor::name);
    if (found == batch.tensors.end()) continue;
    found->tensor =
        pin ? at::empty(tensor.sizes(), tensor.options().pinned_memory(true)).copy_(tensor)
            : tensor;
  }
  for (const auto& [name, texts] : result[2].dict()) {
    const auto found = batch.texts.find(name);
    if (found != batch.texts.end())
      std::ranges::transform(texts.list(), found->second.begin(), &Value::string);
  }
  batch.true_lengths.erase(key);
  for (const Value& padded : result[1].list()) {
    for (const Value& size : padded.list()[1].list())
      batch.true_lengths[key][padded.list()[0].integer()].push_back(size.integer());
  }
}

}  // namespace

Transforms::Transforms(const DataTables& tables, int64_t workers, double timeout)
    : tables_(tables),
      workers_("Transforms",
               {describe_transforms(tables), std::max<int64_t>(workers, 1), timeout}) {}

void Transforms::apply(MicroBatch& batch, SampleUse use, Key key, int64_t first_position,
                       bool pin) const {
  constexpr const char* kUses[] = {"training", "validation", "inference"};
  for (const auto& [name, options] : tables_) {
    const Value::Dict part =
        options.has_python_transform() ? table_part(batch, name, options) : Value::Dict();
    if (part.empty()) continue;
    const bool follows = !options.paired_with.empty() && options.share_crop;
    const Key of_table = key.fold("transform").fold(follows ? options.paired_with : name);
    Values seeds;
    for (int64_t i = 0; i < batch.samples; ++i)
      seeds.emplace_back(static_cast<int64_t>(of_table.fold(first_position + i).bits()));
    const Value result =
        workers_.call("apply", {name, kUses[static_cast<size_t>(use)], part, seeds});
    if (!result.is_none()) take_transformed(batch, name, result.list(), pin);
  }
}

bool has_python_transforms(const DataTables& tables) {
  return std::ranges::any_of(tables,
                             [](const auto& table) { return table.second.has_python_transform(); });
}

}  // namespace lockstep
