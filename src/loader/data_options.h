#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "config/options.h"
#include "loader/augment/spec.h"
#include "loader/field_option.h"
#include "loader/table_record.h"
#include "store/item.h"

namespace lockstep {

/// What `validation` holds out: a share of the items, those that a text file names, or else the
/// whole of another store.
struct ValidationOption {
  double share = 0;
  fs::path path;  ///< A file of names or a store's folder.

  bool is_set() const { return share > 0 || !path.empty(); }
  static std::string type_name() { return "share or path"; }
  void read(Node& node, const Place& place);
};

/// What `resize` does: 286, [512, 384] or { short_side = [286, 512] }.
struct ResizeOption {
  std::vector<int64_t> short_side;  ///< The least and the most short side, or empty.
  std::vector<int64_t> size;        ///< The height and the width, or empty.

  static std::string type_name() { return "size"; }
  void read(Node& node, const Place& place);
};

/// A number that may be written as a fraction: 0.25 or "1/255".
struct Fraction {
  double value = 1;

  static std::string type_name() { return "number or fraction"; }
  void read(Node& node, const Place& place);
  std::optional<Node> show() const { return Node(value); }
};

/// A ratio of sizes in lowest terms.
struct SizeRatio {
  int64_t numerator = 1;
  int64_t denominator = 1;

  int64_t of(int64_t size) const { return size * numerator / denominator; }
};

/// One [data.KEY] table.
struct DataOptions {
  struct Normalize {
    std::vector<double> mean = {0};
    std::vector<double> std = {1};

    void declare(Options& options);
  };

  std::vector<fs::path> stores;
  std::string cache = "none";

  // These choose the items.
  ValidationOption validation;
  int64_t split_seed = 0;
  std::string split_by;
  bool join_copies = true;
  fs::path exclude;
  bool shuffle = true;
  std::vector<double> weights;
  std::string balance;
  bool bucket_by_length = false;
  std::string paired_with;
  std::vector<std::string> partner = {"{}"};
  Fraction ratio;
  bool share_crop = true;

  // These choose the part of an item that becomes a sample.
  std::vector<int64_t> crop;
  int64_t align = 1;
  std::optional<int64_t> axis;
  std::string short_items = "drop";
  std::optional<double> pad_value;
  std::optional<ResizeOption> resize;
  std::string filter = "bilinear";
  bool flip = false;
  bool fast_decode = true;
  std::vector<int64_t> reshape;
  std::vector<AugmentationSpec> augment;

  std::map<std::string, FieldOption> fields;

  // These transform a sample's values.
  std::optional<double> peak;
  Fraction scale;
  std::optional<Normalize> normalize;
  std::string dtype = "auto";
  std::vector<std::string>
      class_names;  ///< The names by label; empty for the store's own numbering.

  // These name Python code.
  std::string transform;
  std::optional<std::string> validation_transform;
  fs::path code_folder;

  // These are expectations, which are checked against the store.
  std::string kind;
  std::optional<int64_t> sample_rate;
  std::optional<std::vector<int64_t>> shape;
  std::optional<int64_t> classes;

  // No recipe sets these.
  /// Every item of `stores` is a validation item, whatever `validation` and `exclude` say. Such a
  /// table is for `eval` and `infer`.
  bool validates_all = false;
  /// What the run that is resumed knew of its stores, which may have grown since.
  std::optional<TableRecord> trained;
  bool replaces_damaged = false;  ///< Whether another item may stand in for one in a bad block.
  int64_t step_samples = 1;       ///< It is `run.batch`, by which length buckets are cut.

  void declare(Options& options);
  void validate() const;

  /// Whether samples are cropped, resized or flipped.
  bool has_transforms() const { return !crop.empty() || resize || flip; }
  bool has_python_transform() const {
    return !transform.empty() || validation_transform.value_or("none") != "none";
  }
  bool changes_values() const { return peak || scale.value != 1 || normalize; }
  bool joins_copies() const { return join_copies && (!trained || trained->joins_copies); }
  double padding(StoreKind store_kind) const {
    return pad_value.value_or(store_kind == StoreKind::kMask ? -100 : 0);
  }
  SizeRatio size_ratio() const;
  /// The stated kind, or the one that the other options leave no doubt of.
  std::optional<StoreKind> implied_kind() const;
  /// Throws an `OptionError` if an option does not apply to that kind.
  void check_applies_to(StoreKind store_kind) const;
};

using DataTables = std::map<std::string, DataOptions>;

/// Checks the rules that span tables: key names, and what `paired_with` and `ratio` demand.
void check_data_tables(const DataTables& tables);

/// Runs `action`, and puts the table's name before any `InputError` from it.
void in_data_table(const std::string& key, const std::function<void()>& action);

}  // namespace lockstep
