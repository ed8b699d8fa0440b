#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "core/file_system.h"
#include "core/text.h"
#include "core/utf8.h"
#include "store/pack/label_classes.h"
#include "store/pack/source.h"
#include "store/table/spelling.h"

namespace lockstep {
namespace {

bool is_class_number(double value) {
  return value >= 0 && value <= 0x1p53 && value == std::floor(value);
}

// Gives the next entry its label.
void add_label(const std::string& text, const LabelClasses& classes, Source& source) {
  const auto found = classes.numbers.find(text);
  if (found == classes.numbers.end() && !text.empty()) {
    source.missing_marks[std::ssize(source.labels)] = text;
  }
  source.labels.push_back(found == classes.numbers.end() ? kNoLabel : found->second);
}

void label_from_table(const PackOptions& options, Source& source) {
  std::vector<std::string> names;
  for (const SourceFile& file : source.files) {
    for (int64_t row = 0; row < file.entries(); ++row) names.push_back(source.name_of(file, row));
  }
  const NameIndex index({names.begin(), names.end()}, media_kind_of(options.kind));
  TableOptions how = table_options(options);
  if (name_key_is_for_metadata(options)) how.name_key.clear();
  std::vector<TableLabel> labels = read_label_table(options.labels, index, how);
  LabelPlaces places;
  for (auto& [text, line] : labels) {
    text = to_nfc(text.empty() && line > 0 ? options.empty_label : text);
    if (!text.empty() && !places.contains(text)) {
      places[text] = fmt::format("{}:{}", options.labels, line);
    }
  }
  const LabelClasses classes = classes_of_table(std::move(places), options);
  for (const TableLabel& label : labels) add_label(label.text, classes, source);
  source.label_names = classes.names;
}

void label_from_column(const PackOptions& options, size_t column, Source& source) {
  std::vector<std::string> texts;
  for (int64_t entry = 0; entry < source.entries; ++entry) {
    texts.emplace_back(source.records.cell(entry, column));
  }
  attach_label_texts(options, std::move(texts), source);
}

// The metadata has been read already, and may be JSON or have several rows for one file.
void label_from_metadata(const PackOptions& options, Source& source) {
  const std::vector<std::string>& titles = source.records.columns();
  const std::string& key = options.label_key;
  std::vector<size_t> fitting;
  for (size_t column = 0; column < titles.size(); ++column) {
    const auto is_titled = [&](std::string_view title) {
      return spelling_key(title) == spelling_key(titles[column]);
    };
    if (key.empty() ? is_titled("label") || is_titled("class")
                    : is_titled(key) || key == std::to_string(column + 1)) {
      fitting.push_back(column);
    }
  }
  if (fitting.size() == 1) return label_from_column(options, fitting[0], source);
  fail_input("{}: choose the column of labels with --label-key, from {}", options.labels,
             fmt::join(titles, ", "));
}

bool is_item_or_holds_items(const SourceFile& file, const PackOptions& options,
                            const Source& source) {
  return file.rows > 0 || file.is_tar || file.is_chosen ||
         is_meant_as_item(source.path_of(file), options.kind);
}

std::string class_folder_of(const SourceFile& file) {
  const size_t slash = file.name.find('/');
  return slash == std::string::npos ? "" : to_nfc(file.name.substr(0, slash));
}

// A folder of nothing but strays is no class.
void label_from_folders(const PackOptions& options, Source& source) {
  LabelPlaces places;
  for (const SourceFile& file : source.files) {
    const std::string folder = class_folder_of(file);
    if (!folder.empty() && !places.contains(folder) && file.problem != kMissingFile &&
        is_item_or_holds_items(file, options, source)) {
      places[folder] = (source.folder / folder).string();
    }
  }
  if (places.empty()) {
    fail_input("--labels folders needs a folder for each class, but {} has none with items",
               options.source.string());
  }
  const LabelClasses classes = classes_of_folders(std::move(places), options);
  for (const SourceFile& file : source.files) {
    const std::string folder = class_folder_of(file);
    for (int64_t row = 0; row < file.entries(); ++row) add_label(folder, classes, source);
  }
  source.label_names = classes.names;
}

std::vector<double> read_label_array(const PackOptions& options) {
  try {
    const auto array = open_source_array(options.labels, options.label_key);
    const std::vector<int64_t>& shape = array->shape();
    if (shape.empty() || shape.size() > 2 || (shape.size() == 2 && shape[1] != 1)) {
      fail_input("labels must be one number an item, but their shape is [{}]",
                 fmt::join(shape, ", "));
    }
    std::vector<double> values = array->read(options.limits).values();
    const auto wrong = std::ranges::find_if_not(values, is_class_number);
    if (wrong == values.end()) return values;
    fail_input("label {} is {}, but labels are whole numbers from 0", wrong - values.begin(),
               *wrong);
  } catch (const InputError& error) {
    fail_input("{}: {}", options.labels, error.what());
  }
}

using FileOrder = std::vector<const SourceFile*>;

// `files` are in order of name.
FileOrder in_label_order(FileOrder files, std::string_view order) {
  if (order == "numbers") {
    std::ranges::stable_sort(files, is_less_by_numbers, &SourceFile::name);
  } else if (order == "list") {
    std::ranges::sort(files, {}, &SourceFile::place_in_list);
  }
  return files;
}

std::vector<int64_t> labels_by_entry(const std::vector<double>& values, const FileOrder& files,
                                     int64_t entries) {
  std::vector<int64_t> labels(entries, kNoLabel);
  auto next = values.begin();
  for (const SourceFile* file : files) {
    for (int64_t row = 0; row < file->entries(); ++row) {
      labels[file->first_entry + row] = static_cast<int64_t>(*next++);
    }
  }
  return labels;
}

bool has_list(const PackOptions& options) {
  return !options.files.empty() || options.has_metadata_file();
}

// An array labels the items by position. A damaged file keeps its place; a stray has none.
void label_from_array(const PackOptions& options, Source& source) {
  const std::vector<double> values = read_label_array(options);
  FileOrder files;
  int64_t items = 0;
  for (const SourceFile& file : source.files) {
    if (!is_item_or_holds_items(file, options, source)) continue;
    if (file.has_segments()) {
      fail_input("{} holds labels by position, which segments do not have; put the labels in {}",
                 options.labels, options.metadata);
    }
    files.push_back(&file);
    items += file.entries();
  }
  if (items != std::ssize(values)) {
    fail_input("{} has {} labels, but {} has {} items; each needs one", options.labels,
               format_count(std::ssize(values)), options.source.string(), format_count(items));
  }
  source.labels =
      labels_by_entry(values, in_label_order(files, options.label_order), source.entries);
  for (const std::string_view order : {"numbers", "list"}) {
    if (!options.label_order.empty() || (order == "list" && !has_list(options))) continue;
    const FileOrder other = in_label_order(files, order);
    if (labels_by_entry(values, other, source.entries) == source.labels) continue;
    const auto [by_name, by_other] = std::ranges::mismatch(files, other);
    fail_input(
        "{0} holds labels by position, but the files have two orders: {1} comes before {2} by "
        "their names as text, and after it by {3}. Give --label-order names or --label-order {4}, "
        "or a table of names and labels",
        options.labels, (*by_name)->name, (*by_other)->name,
        order == "list" ? (options.files.empty() ? "--metadata" : "--files") : "their numbers",
        order);
  }
}

void refuse_if_given(bool is_given, std::string_view option, std::string_view needs) {
  if (is_given) fail_input("{} needs {}", option, needs);
}

}  // namespace

TableOptions table_options(const PackOptions& options) {
  return {.encoding = {options.encoding.empty() ? "UTF-8" : options.encoding, "--encoding"},
          .name_key = options.name_key,
          .label_key = options.label_key,
          .from_command_line = true};
}

void attach_label_texts(const PackOptions& options, std::vector<std::string> texts,
                        Source& source) {
  LabelPlaces places;
  for (size_t entry = 0; entry < texts.size(); ++entry) {
    std::string& text = texts[entry];
    text = to_nfc(text.empty() ? options.empty_label : text);
    if (!text.empty() && !places.contains(text)) places[text] = source.describe_item(entry);
  }
  const LabelClasses classes = classes_of_table(std::move(places), options);
  for (const std::string& text : texts) add_label(text, classes, source);
  source.label_names = classes.names;
}

void attach_labels(const PackOptions& options, Source& source) {
  const bool is_folders = options.labels == kLabelsFromFolders;
  const bool is_file = !options.labels.empty() && !is_folders;
  if (is_file && !path_exists(options.labels)) {
    fail_input("--labels takes '{}' or a file, and there is no file {}", kLabelsFromFolders,
               options.labels);
  }
  const Format format = is_file ? sniff_format(InputFile(options.labels)) : Format::kUnknown;
  const bool is_array = kind_of(format) == MediaKind::kArray;
  const bool is_table = is_file && !is_array;
  if (is_array && !options.label_key.empty()) {
    refuse_if_given(format != Format::kNpz && format != Format::kHdf5, "--label-key",
                    "a table, or an NPZ or HDF5 file, as --labels");
  }

  const bool has_tars = std::ranges::any_of(source.files, &SourceFile::is_tar);
  const auto own_labels = has_tars && options.labels.empty()
                              ? source.records.find_column(kTarLabelColumn)
                              : std::nullopt;
  const bool reads_text = is_table || !options.files.empty() || source.records.rows() > 0;
  const bool has_words = is_table || is_folders || own_labels;
  refuse_if_given(!reads_text && !options.encoding.empty(), "--encoding", "a table or --files");
  refuse_if_given(!reads_text && !options.name_key.empty(), "--name-key", "a table or --files");
  refuse_if_given(!is_file && !options.label_key.empty(), "--label-key", "--labels FILE");
  refuse_if_given(!has_words && options.verbatim_labels, "--verbatim-labels",
                  "a table or folders as --labels");
  refuse_if_given(!has_words && !options.missing_labels.empty(), "--missing-label",
                  "a table or folders as --labels");
  refuse_if_given(!is_table && !own_labels && !options.empty_label.empty(), "--empty-label",
                  "a table as --labels");
  refuse_if_given(!is_array && !options.label_order.empty(), "--label-order",
                  "an array as --labels");
  refuse_if_given(!has_list(options) && options.label_order == "list", "--label-order list",
                  "--files");

  if (is_folders) label_from_folders(options, source);
  if (is_array) label_from_array(options, source);
  if (is_table && is_same_file(options.labels, options.metadata)) {
    label_from_metadata(options, source);
  } else if (is_table) {
    label_from_table(options, source);
  } else if (own_labels) {
    label_from_column(options, *own_labels, source);
    std::erase(source.fields, kTarLabelColumn);
  }
}

}  // namespace lockstep
