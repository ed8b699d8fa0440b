#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>

#include <algorithm>

#include "core/tensor/noise.h"
#include "loader/dataset.h"
#include "loader/sample_reader.h"

namespace lockstep {
namespace {

// These stand in for lengths that the recipe leaves open. Each suits the usual strides and hops.
constexpr int64_t kExampleSamples = 8192;
constexpr int64_t kExampleFrames = 32;

struct ExampleShape {
  std::vector<int64_t> shape;
  CropAxes axes = CropAxes::kNone;
  int64_t first_axis = 0;
};

ExampleShape stated_shape(const DataOptions& options, const DataOptions* leader) {
  const auto kind = options.implied_kind();
  if (!kind && !options.shape) {
    fail_input("without its store, the kind of data is unknown; state `kind`");
  }
  if (kind == StoreKind::kAudio) {
    return {options.shape.value_or(std::vector<int64_t>{1, -1}), CropAxes::kSequence, 1};
  }
  if (kind == StoreKind::kImage) {
    return {options.shape.value_or(std::vector<int64_t>{3, -1, -1}), CropAxes::kPlane, 1};
  }
  if (kind == StoreKind::kMask)
    return {options.shape.value_or(std::vector<int64_t>{-1, -1}), CropAxes::kPlane, 0};
  if (!options.shape && options.reshape.empty()) {
    fail_input("without its store, the arrays' shape is unknown; state `shape`");
  }
  ExampleShape example{options.shape.value_or(options.reshape)};
  const auto rank = std::ssize(example.shape);
  const int64_t open = std::ranges::find(example.shape, -1) - example.shape.begin();
  example.axes =
      leader != nullptr ? stated_shape(*leader, nullptr).axes : array_axes_of(options, open < rank);
  if (example.axes == CropAxes::kPlane) example.first_axis = rank - 2;
  if (example.axes == CropAxes::kSequence) {
    example.first_axis = options.axis.value_or(open < rank ? open : -1);
    if (example.first_axis < 0) example.first_axis += rank;
  }
  return example;
}

/// The lengths along the axes that are cropped; -1 where the recipe does not say.
std::vector<int64_t> crop_lengths(const DataOptions& options, const ExampleShape& example) {
  const auto count = static_cast<int64_t>(example.axes);
  if (example.first_axis < 0 || example.first_axis + count > std::ssize(example.shape)) {
    fail_option("shape", "{} lacks the axes that are cropped", format_shape(example.shape));
  }
  std::vector<int64_t> lengths = options.crop;
  if (lengths.empty() && options.resize) {
    lengths = options.resize->size.empty() ? std::vector{options.resize->short_side.front()}
                                           : options.resize->size;
  }
  if (lengths.empty()) {
    const auto first = example.shape.begin() + example.first_axis;
    return {first, first + count};
  }
  lengths.resize(count, lengths.front());
  return lengths;
}

void add_example_field(MicroBatch& batch, const std::string& table, const std::string& name,
                       const FieldOption& field) {
  const std::string key = table + "_" + name;
  if (field.type() == FieldOption::Type::kText) {
    batch.texts[key].resize(batch.samples);
    return;
  }
  std::vector<int64_t> shape = {batch.samples};
  if (field.type() == FieldOption::Type::kClasses) {
    if (field.names.empty())
      fail_option("fields." + name, "without its store, the classes are unknown; state `names`");
    shape.push_back(std::ssize(field.names));
  }
  batch.tensors.push_back(
      {key,
       at::full(shape, 0, field.type() == FieldOption::Type::kClass ? at::kLong : at::kFloat)});
}

void add_example(MicroBatch& batch, const std::string& key, const DataTables& tables) {
  const DataOptions& options = tables.at(key);
  const DataOptions* leader =
      options.paired_with.empty() ? nullptr : &tables.at(options.paired_with);
  const bool shares = leader != nullptr && options.share_crop && leader->has_transforms();
  const bool is_audio = options.implied_kind() == StoreKind::kAudio;
  ExampleShape example = stated_shape(options, shares ? leader : nullptr);
  std::vector<int64_t> lengths = crop_lengths(options, example);
  if (shares) {
    const std::vector<int64_t> lead = crop_lengths(*leader, stated_shape(*leader, nullptr));
    if (lead.size() != lengths.size()) {
      fail_input("cannot share the crop of data.{}; say share_crop = false", options.paired_with);
    }
    const SizeRatio ratio = options.size_ratio();
    std::ranges::transform(lead, lengths.begin(),
                           [&](int64_t n) { return n < 0 ? n : ratio.of(n); });
  }
  if (example.axes == CropAxes::kSequence && lengths.front() < 0) {
    const int64_t length = is_audio ? kExampleSamples : kExampleFrames;
    lengths.front() = (length + options.align - 1) / options.align * options.align;
  }
  std::vector<int64_t>& shape = example.shape;
  std::ranges::copy(lengths, shape.begin() + example.first_axis);
  if (std::ranges::count(shape, -1) > 0) {
    fail_input("without its store, the samples' size is unknown; state `shape` or `crop`");
  }
  shape.insert(shape.begin(), batch.samples);

  const Encoding encoding =
      options.implied_kind() == StoreKind::kMask ? Encoding::kInt64 : Encoding::kFloat32;
  const at::ScalarType dtype = ValueRule(options, StoreKind::kArray).dtype(encoding);
  const at::Tensor noise = uniform_noise(Key(0).fold(key), shape, at::kFloat);
  batch.tensors.push_back({key, (is_audio ? noise - 0.5 : noise).to(dtype)});
  if (example.axes == CropAxes::kSequence) {
    batch.tensors.push_back(
        {key + "_length", at::full({batch.samples}, lengths.front(), at::kLong)});
  }
  if (options.classes) {
    batch.tensors.push_back(
        {key + "_label", at::arange(batch.samples).remainder(*options.classes)});
  }
  for (const auto& [name, field] : options.fields) add_example_field(batch, key, name, field);
  if (options.sample_rate) batch.sample_rates[key] = *options.sample_rate;
  batch.items.push_back(key + ": noise");
}

}  // namespace

MicroBatch example_micro_batch(const DataTables& tables, int64_t samples) {
  check_data_tables(tables);
  MicroBatch batch{.samples = samples};
  for (const auto& entry : tables) {
    in_data_table(entry.first, [&] { add_example(batch, entry.first, tables); });
  }
  return batch;
}

std::vector<std::string> possible_keys(const DataTables& tables) {
  std::vector<std::string> keys;
  for (const auto& [key, options] : tables) {
    keys.push_back(key);
    const auto kind = options.implied_kind();
    if (kind != StoreKind::kImage && kind != StoreKind::kMask) keys.push_back(key + "_length");
    keys.push_back(key + "_label");
    for (const auto& [name, field] : options.fields)
      keys.push_back(fmt::format("{}_{}", key, name));
  }
  return keys;
}

}  // namespace lockstep
