#include "loader/data_options.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <set>

#include "config/code.h"
#include "core/text.h"
#include "loader/augment/augmentation.h"

namespace lockstep {
namespace {

constexpr double kLargestSide = 65'535;
constexpr double kLongestCrop = 0x1p31;

struct ResizeTable {
  std::vector<int64_t> short_side;

  void declare(Options& options) {
    options.add("short_side", short_side, "One length, or the least and the most.")
        .required()
        .at_least(1)
        .at_most(kLargestSide);
  }
  void validate() const {
    if (short_side.empty() || short_side.size() > 2 || short_side.front() > short_side.back()) {
      fail_option("short_side", "must be one length or [least, most], but is [{}]",
                  fmt::join(short_side, ", "));
    }
  }
};

/// The simplest fraction within rounding of `value`, so that 0.3333 is a third.
std::optional<SizeRatio> simplest_ratio(double value) {
  const bool inverted = value < 1;
  const double large = inverted ? 1 / value : value;
  for (int64_t small = 1; small <= 1024 && large > 0 && large < kLongestCrop; ++small) {
    const double exact = large * static_cast<double>(small);
    const int64_t whole = std::llround(exact);
    if (std::abs(exact - static_cast<double>(whole)) > 1e-3) continue;
    return inverted ? SizeRatio{small, whole} : SizeRatio{whole, small};
  }
  return std::nullopt;
}

void declare_selection(DataOptions& data, Options& o) {
  o.add("store", data.stores, "The folder that `lockstep pack` made, or several to mix.")
      .required()
      .on_resume(OnResume::kFree);
  o.add("cache", data.cache, "With \"memory\", each node keeps one copy of the store in memory.")
      .one_of({"none", "memory"})
      .on_resume(OnResume::kFree);
  o.add("validation", data.validation,
        "What is held out: a share of the items, a text file of their names, or another store.")
      .on_resume(OnResume::kRefuse);
  o.add("split_seed", data.split_seed, "Chooses which items a share holds out.")
      .on_resume(OnResume::kRefuse);
  o.add("split_by", data.split_by,
        "A column, such as the speaker, whose items a share holds out together.")
      .on_resume(OnResume::kRefuse);
  o.add("join_copies", data.join_copies,
        "If false, an item may train although a copy of it is held out.")
      .on_resume(OnResume::kRefuse);
  o.add("exclude", data.exclude, "A text file of the names of items to leave out.")
      .on_resume(OnResume::kFree);
  o.add("shuffle", data.shuffle, "If false, training takes the items in the store's order.");
  o.add("weights", data.weights, "Each store's share of the samples; by default, their sizes.")
      .above(0);
  o.add("balance", data.balance,
        "Draws each class equally often: \"label\", a field of one class, or a column.");
  o.add("bucket_by_length", data.bucket_by_length,
        "Gives each step sequences of like length, which saves padding.");
  o.add("paired_with", data.paired_with,
        "Another table, whose item of the same name, less extension, this one gives.")
      .on_resume(OnResume::kRefuse);
  o.add("partner", data.partner,
        "This table's name for the other's {}, such as \"{}_mask\"; or the other's pattern and "
        "then this one's.")
      .on_resume(OnResume::kRefuse);
  o.add("ratio", data.ratio,
        "This table's sizes over those of the one it is paired with, such as \"1/4\".");
  o.add("share_crop", data.share_crop,
        "If false, a paired table has its own crop, resize and flip, or none.");
}

void declare_geometry(DataOptions& data, Options& o) {
  o.add("crop", data.crop,
        "A length along time, a square's side, or [height, width]; placed at random in training.")
      .at_least(1)
      .at_most(kLongestCrop);
  o.add("align", data.align,
        "Crops start and end at multiples of this; uncropped sequences are padded to one.")
      .at_least(1)
      .at_most(kLongestCrop);
  o.add("axis", data.axis,
        "The axis along which arrays are cropped and padded; by default the one whose length "
        "varies, else the last.");
  o.add("short_items", data.short_items, "What becomes of an item that is smaller than the crop.")
      .one_of({"drop", "pad", "repeat", "error"});
  o.add("pad_value", data.pad_value,
        "What padding holds, after `scale` and `normalize`: by default 0, and in masks -100, which "
        "the cross-entropies ignore.");
  o.add("resize", data.resize,
        "Before the crop: a short side, [height, width], or { short_side = [least, most] } for a "
        "random one.");
  o.add("filter", data.filter, "The antialiased filter that resizes.")
      .one_of({"bilinear", "bicubic"});
  o.add("flip", data.flip, "Mirrors half of the training samples, left to right.");
  o.add("augment", data.augment,
        "Random changes to each training sample; see `lockstep list augmentations`.");
  o.add("fast_decode", data.fast_decode,
        "Lets the JPEG decoder do the first part of a reduction to a quarter or less.");
  o.add("reshape", data.reshape, "Gives each array this shape first; one length may be -1.")
      .at_least(-1)
      .at_most(kLongestCrop);
}

void declare_values(DataOptions& data, Options& o) {
  o.add("peak", data.peak, "Scales each item so that its largest magnitude, uncropped, is this.")
      .above(0);
  o.add("scale", data.scale, "Multiplies the values, after `peak`.");
  o.add("normalize", data.normalize, "Subtracts `mean` and divides by `std`, after `scale`.");
  o.add("dtype", data.dtype,
        "The tensors' type; \"auto\" is float32, but int64 for unscaled arrays of 32-bit or 64-bit "
        "integers.")
      .one_of({"auto", "float32", "float64", "int64"});
  o.add("fields", data.fields,
        "Columns of the store, each given as KEY_NAME: \"text\", \"class\", \"classes\" or "
        "\"number\".");
  o.add("class_names", data.class_names,
        "The labels' names, in the order of their numbers. By default those that the first "
        "weights were trained on, or else the store's.")
      .on_resume(OnResume::kFree);  // A resume compares the lists that were in effect.
}

void declare_expectations(DataOptions& data, Options& o) {
  o.add("kind", data.kind, "The kind of store that the recipe expects.")
      .one_of({"audio", "image", "mask", "array"})
      .on_resume(OnResume::kFree);
  o.add("sample_rate", data.sample_rate, "The rate, in hertz, that the store must have.")
      .at_least(1)
      .on_resume(OnResume::kFree);
  o.add("shape", data.shape, "The shape that every item must have, uncropped; -1 is any length.")
      .at_least(-1)
      .at_most(kLongestCrop)
      .on_resume(OnResume::kFree);
  o.add("classes", data.classes, "Every item must have a label below this.")
      .at_least(1)
      .on_resume(OnResume::kFree);
}

void validate_crop(const DataOptions& data) {
  if (data.crop.size() > 2) {
    fail_option("crop", "must be one length or [height, width], but has {}", data.crop.size());
  }
  for (const int64_t length : data.crop) {
    if (length % data.align == 0) continue;
    const int64_t below = length / data.align * data.align;
    fail_option("crop", "must be a multiple of `align`, the hop of {}, but is {}; use {}{}",
                data.align, length, below > 0 ? fmt::format("{} or ", below) : "",
                below + data.align);
  }
  if (data.crop.size() == 2 && data.axis) {
    fail_option("axis", "has no use with a crop of two lengths, which acts on the last two axes");
  }
  if (!data.resize || data.crop.empty() || data.short_items == "pad" ||
      data.short_items == "repeat") {
    return;
  }
  const ResizeOption& resize = *data.resize;
  const bool fits = resize.size.empty() ? std::ranges::min(data.crop) <= resize.short_side.front()
                                        : data.crop.front() <= resize.size.front() &&
                                              data.crop.back() <= resize.size.back();
  if (!fits) {
    fail_option("crop",
                "must fit in the resized image, but is {} where `resize` gives as little as {}",
                fmt::join(data.crop, "x"),
                resize.size.empty() ? fmt::to_string(resize.short_side.front())
                                    : fmt::to_string(fmt::join(resize.size, "x")));
  }
}

void validate_sampling(const DataOptions& data) {
  if (data.stores.empty()) fail_option("store", "must name a store");
  if (std::set(data.stores.begin(), data.stores.end()).size() < data.stores.size())
    fail_option("store", "names one store twice; to draw on it more often, set `weights`");
  if (!data.weights.empty() && data.weights.size() != data.stores.size()) {
    fail_option("weights", "must have one number for each of the {} stores, but has {}",
                data.stores.size(), data.weights.size());
  }
  if (!data.split_by.empty() && data.validation.share == 0 && data.paired_with.empty())
    fail_option("split_by", "needs `validation` to be a share");
  if (!data.shuffle && (data.bucket_by_length || !data.balance.empty()))
    fail_option("shuffle", "cannot be false with `balance` or `bucket_by_length`, which reorder");
  const auto field = data.fields.find(data.balance);
  if (field != data.fields.end() && field->second.type() != FieldOption::Type::kClass) {
    fail_option("balance", "needs one class an item, but the field '{}' is \"{}\"", data.balance,
                field->second.type_text);
  }
}

void validate_pairing(const DataOptions& data) {
  if (!simplest_ratio(data.ratio.value)) {
    fail_option("ratio", "must be a simple positive fraction, such as \"1/256\", but is {}",
                data.ratio.value);
  }
  const auto refuse = [](bool given, const char* key, std::string_view reason) {
    if (given) fail_option(key, "{}", reason);
  };
  if (data.paired_with.empty() || !data.share_crop) {
    refuse(data.ratio.value != 1, "ratio", "applies only to a table that shares another's crop");
  }
  const auto has_one_hole = [](const std::string& pattern) {
    return pattern.find("{}") != std::string::npos && pattern.find("{}") == pattern.rfind("{}");
  };
  refuse(data.partner.empty() || data.partner.size() > 2 ||
             !std::ranges::all_of(data.partner, has_one_hole),
         "partner", R"(must be a pattern with one {}, such as "{}_mask", or two such patterns)");
  if (data.paired_with.empty()) {
    refuse(data.partner != DataOptions().partner, "partner", "needs `paired_with`");
    return refuse(!data.share_crop, "share_crop", "needs `paired_with`");
  }

  const std::string follows = fmt::format("follows from data.{}; set it there", data.paired_with);
  refuse(data.validation.share > 0, "validation", follows);
  refuse(data.split_seed != 0, "split_seed", follows);
  refuse(!data.exclude.empty(), "exclude", follows);
  refuse(!data.shuffle, "shuffle", follows);
  refuse(!data.split_by.empty(), "split_by", follows);
  refuse(!data.join_copies, "join_copies", follows);
  refuse(!data.weights.empty(), "weights", follows);
  refuse(!data.balance.empty(), "balance", follows);
  refuse(data.bucket_by_length, "bucket_by_length", follows);
  if (!data.share_crop) return;
  const std::string shared = follows + ", or say share_crop = false";
  refuse(!data.crop.empty(), "crop", shared);
  refuse(data.resize.has_value(), "resize", shared);
  refuse(data.flip, "flip", shared);
  refuse(data.align != 1, "align", shared);
  refuse(data.short_items != "drop", "short_items", shared);
}

void check_partner(const DataOptions& data, const DataTables& tables, const std::string& key) {
  const auto found = tables.find(data.paired_with);
  if (found == tables.end() || found->first == key) {
    std::vector<std::string> others;
    for (const auto& entry : tables) {
      if (entry.first != key) others.push_back(entry.first);
    }
    fail_option("paired_with", "there is no other data table '{}'{}", data.paired_with,
                others.empty() ? "" : "; " + suggest(data.paired_with, others));
  }
  const DataOptions& leader = found->second;
  if (!leader.paired_with.empty()) {
    fail_option("paired_with", "data.{} is itself paired; pair all with one table that is not",
                found->first);
  }
  if (!data.share_crop) return;
  const int64_t unit = data.size_ratio().denominator;
  const auto require_whole = [&](const std::vector<int64_t>& lengths, const char* what) {
    for (const int64_t length : lengths) {
      if (length % unit == 0) continue;
      fail_option("ratio", "needs data.{}.{} to be a multiple of {}, but it is {}", found->first,
                  what, unit, length);
    }
  };
  require_whole(leader.crop, "crop");
  if (leader.resize) require_whole(leader.resize->size, "resize");
}

}  // namespace

void ValidationOption::read(Node& node, const Place& place) {
  if (node.as<std::string>() != nullptr) {
    OptionType<fs::path>::read(node, place, path);
    node.on_resume = OnResume::kFree;  // It may move; the table's identity covers what it names.
    return;
  }
  if (node.as<double>() == nullptr && node.as<int64_t>() == nullptr) {
    fail_type(node, "a share such as 0.05, a file of names or a store");
  }
  OptionType<double>::read(node, place, share);
  if (share < 0 || share >= 1) fail_type(node, "a share, at least 0 and below 1");
}

void ResizeOption::read(Node& node, const Place& place) {
  if (node.as<Node::Table>() != nullptr) {
    ResizeTable table;
    read_table(node, place, table);
    if (!table.short_side.empty()) short_side = {table.short_side.front(), table.short_side.back()};
    return;
  }
  std::vector<int64_t> lengths;
  OptionType<std::vector<int64_t>>::read(node, place, lengths);
  if (lengths.empty() || lengths.size() > 2) {
    fail_type(node, "a short side, [height, width] or { short_side = [least, most] }");
  }
  Option().at_least(1).at_most(kLargestSide).check(node);
  (lengths.size() == 1 ? short_side : size) = std::vector{lengths.front(), lengths.back()};
}

void Fraction::read(Node& node, const Place& place) {
  const auto* text = node.as<std::string>();
  if (text == nullptr) return OptionType<double>::read(node, place, value);
  char* end = nullptr;
  value = std::strtod(text->c_str(), &end);
  while (*end == ' ') ++end;
  const bool has_bar = *end == '/';
  if (has_bar) value /= std::strtod(end + 1, &end);
  if (!has_bar || *end != '\0' || !std::isfinite(value) || value == 0) {
    fail_type(node, "a number or a fraction such as \"1/255\"");
  }
}

void DataOptions::Normalize::declare(Options& options) {
  options.add("mean", mean, "One number, or one for each channel.");
  options.add("std", std, "One number, or one for each channel.").above(0);
}

void DataOptions::declare(Options& options) {
  declare_selection(*this, options);
  declare_geometry(*this, options);
  declare_values(*this, options);
  options.add(
      "transform", transform,
      "A Python function, as MODULE:NAME or FILE.py:NAME, that takes and returns a sample.");
  options.add("validation_transform", validation_transform,
              "The one for validation and `infer`, or \"none\". By default `transform`.");
  declare_code_folder(options, code_folder);
  declare_expectations(*this, options);
}

void DataOptions::validate() const {
  validate_crop(*this);
  validate_pairing(*this);
  check_augmentations(*this);
  validate_sampling(*this);
  if (!transform.empty()) Code{transform}.validate("transform");
  if (validation_transform.value_or("none") != "none")
    Code{*validation_transform}.validate("validation_transform");
  if (scale.value == 0) fail_option("scale", "must not be 0");
  if (std::ranges::count(reshape, -1) > 1 || std::ranges::count(reshape, 0) > 0) {
    fail_option("reshape", "may hold one -1 and no 0, but is [{}]", fmt::join(reshape, ", "));
  }
  if (normalize) {
    const size_t means = normalize->mean.size();
    const size_t deviations = normalize->std.size();
    if (means == 0 || deviations == 0 || (means != deviations && means > 1 && deviations > 1)) {
      fail_option("normalize",
                  "needs one number, or one for each channel, but has {} in `mean` and {} in `std`",
                  means, deviations);
    }
  }
  std::set<std::string> named;
  for (const std::string& name : class_names) {
    if (!named.insert(name).second) fail_option("class_names", "has '{}' twice", name);
  }
  if (dtype == "int64" && changes_values()) {
    fail_option("dtype", "cannot be \"int64\" with `peak`, `scale` or `normalize`");
  }
  if (const auto stated = store_kind_named(kind)) check_applies_to(*stated);
}

SizeRatio DataOptions::size_ratio() const {
  return simplest_ratio(ratio.value).value();
}

std::optional<StoreKind> DataOptions::implied_kind() const {
  if (!kind.empty()) return store_kind_named(kind);
  if (sample_rate) return StoreKind::kAudio;
  if (resize) return StoreKind::kImage;  // A table of masks must state its kind.
  if (axis || !reshape.empty()) return StoreKind::kArray;
  return std::nullopt;
}

void DataOptions::check_applies_to(StoreKind store_kind) const {
  const auto refuse = [&](bool given, const char* key) {
    if (given) fail_option(key, "does not apply to a store of kind \"{}\"", name_of(store_kind));
  };
  const bool audio = store_kind == StoreKind::kAudio;
  const bool image = store_kind == StoreKind::kImage;
  refuse(!audio && sample_rate, "sample_rate");
  const bool picture = image || store_kind == StoreKind::kMask;
  refuse(!picture && resize, "resize");
  refuse(picture && peak, "peak");
  refuse(audio && flip, "flip");
  refuse((audio || picture) && axis, "axis");
  refuse((audio || picture) && !reshape.empty(), "reshape");
  refuse((audio || image) && dtype != "auto" && dtype != "float32", "dtype");
  if (audio && crop.size() > 1) fail_option("crop", "of audio must be one length, in samples");
}

void in_data_table(const std::string& key, const std::function<void()>& action) {
  try {
    action();
  } catch (const OptionError& error) {
    fail_input("data.{}.{}: {}", key, error.key, error.what());
  } catch (const InputError& error) {
    fail_input("data.{}: {}", key, error.what());
  }
}

void check_data_tables(const DataTables& tables) {
  std::set<std::string> taken;
  for (const auto& entry : tables) {
    const std::string& key = entry.first;
    in_data_table(key, [&] {
      std::vector<std::string> suffixes = {"length", "label"};
      for (const auto& [name, field] : entry.second.fields) suffixes.push_back(name);
      for (const std::string& suffix : suffixes) {
        const std::string name = fmt::format("{}_{}", key, suffix);
        if (tables.contains(name))
          fail_input("keeps the name '{}' for itself; rename the other table", name);
        if (taken.insert(name).second) continue;
        fail_option(
            "fields." + suffix,
            "would be '{}', which is taken; give the field another name, and column = \"{}\"", name,
            suffix);
      }
      if (!entry.second.paired_with.empty()) check_partner(entry.second, tables, key);
    });
  }
}

}  // namespace lockstep
