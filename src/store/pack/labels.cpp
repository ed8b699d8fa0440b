#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <map>

#include "core/error.h"
#include "core/log.h"
#include "core/text.h"
#include "media/table.h"
#include "store/pack/source.h"

namespace lockstep {
namespace {

constexpr double kLargestLabel = 0x1p53;

bool is_class_number(double value) {
  return value >= 0 && value <= kLargestLabel && value == std::floor(value);
}

// A spreadsheet may write 3 as "3.0", "3,0", "+3" or "3.00E+00".
std::optional<double> label_as_number(std::string text) {
  std::ranges::replace(text, ',', '.');
  const char* end = text.data() + text.size();
  double value = 0;
  const auto result = std::from_chars(text.data() + (text.starts_with('+') ? 1 : 0), end, value);
  if (result.ec != std::errc() || result.ptr != end || !std::isfinite(value)) return std::nullopt;
  return value;
}

// Among words, only Excel's mark is sure: "NA" may be a class.
bool marks_missing_label(std::string_view text, bool among_numbers) {
  constexpr std::array kMarks = {"NA",   "N/A",  "n/a",  "NaN", "nan",
                                 "NULL", "null", "None", "-",   "?"};
  return text == "#N/A" || (among_numbers && std::ranges::find(kMarks, text) != kMarks.end());
}

using ClassNumbers = std::map<std::string, int64_t>;

void warn_of_twins(const std::string& origin, const ClassNumbers& classes) {
  std::map<std::string, std::string_view> spellings;
  for (const auto& [name, number] : classes) {
    std::string lower = name;
    for (char& c : lower) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
    if (const auto [twin, is_new] = spellings.emplace(lower, name); !is_new) {
      return log::warning("{}: '{}' and '{}' differ only in case, and are two classes", origin,
                          twin->second, name);
    }
  }
}

// Names are numbered in order, as torchvision's ImageFolder does.
void number_by_name(ClassNumbers& classes, Source& source) {
  for (auto& [name, number] : classes) {
    number = std::ssize(source.label_names);
    source.label_names.push_back(name);
  }
}

void number_table_classes(const std::string& table, ClassNumbers& classes, Source& source) {
  const bool all_numbers = std::ranges::all_of(classes, [](const auto& entry) {
    return label_as_number(entry.first) || marks_missing_label(entry.first, true);
  });
  std::erase_if(classes,
                [&](const auto& entry) { return marks_missing_label(entry.first, all_numbers); });
  if (!all_numbers) {
    const auto is_number = [](const auto& entry) {
      return label_as_number(entry.first).has_value();
    };
    if (const auto number = std::ranges::find_if(classes, is_number); number != classes.end()) {
      log::warning("{} mixes numbers ('{}') with words ('{}'), so all are taken as names", table,
                   number->first, std::ranges::find_if_not(classes, is_number)->first);
    }
    warn_of_twins(table, classes);
    return number_by_name(classes, source);
  }
  for (auto& [text, number] : classes) {
    const double value = *label_as_number(text);
    // "1,000" and "1.000" are each a thousand in some countries and one in others.
    const bool is_ambiguous = value != 0 && (text.ends_with(",000") || text.ends_with(".000"));
    if (!is_class_number(value) || is_ambiguous) {
      fail_input("{}: the label '{}' is not a name, nor plainly a whole number from 0", table,
                 text);
    }
    number = static_cast<int64_t>(value);
  }
}

void assign_labels(const std::vector<std::string>& texts, const ClassNumbers& classes,
                   Source& source) {
  for (const std::string& text : texts) {
    const auto found = classes.find(text);
    source.labels.push_back(found == classes.end() ? kNoLabel : found->second);
  }
}

void label_from_table(const PackOptions& options, Source& source) {
  std::vector<std::string> names;
  for (const SourceFile& file : source.files) {
    for (int64_t row = 0; row < file.entries(); ++row) names.push_back(source.name_of(file, row));
  }
  const NameIndex index({names.begin(), names.end()}, media_kind_of(options.kind));
  const std::vector<std::string> texts = read_label_table(options.labels, index, options.label_key);
  ClassNumbers classes;
  for (const std::string& text : texts) {
    if (!text.empty()) classes[text];
  }
  number_table_classes(options.labels, classes, source);
  assign_labels(texts, classes, source);
}

// A folder of nothing but strays is no class.
void label_from_folders(const PackOptions& options, Source& source) {
  std::vector<std::string> texts;
  ClassNumbers classes;
  for (const SourceFile& file : source.files) {
    const size_t slash = file.name.find('/');
    const std::string folder = slash == std::string::npos ? "" : file.name.substr(0, slash);
    if (!folder.empty() && !classes.contains(folder) &&
        is_meant_as_item(source.folder / file.name, options.kind)) {
      classes[folder];
    }
    texts.insert(texts.end(), file.entries(), folder);
  }
  if (classes.empty()) {
    fail_input("--labels folders needs a folder for each class, but {} has none with items",
               options.source.string());
  }
  number_by_name(classes, source);
  assign_labels(texts, classes, source);
}

std::vector<double> read_label_array(const PackOptions& options) {
  try {
    const auto array = open_source_array(options.labels, options.label_key);
    const std::vector<int64_t>& shape = array->shape();
    if (shape.empty() || shape.size() > 2 || (shape.size() == 2 && shape[1] != 1)) {
      fail_input("labels must be one number an item, but their shape is [{}]",
                 fmt::join(shape, ", "));
    }
    return array->read(options.limits).values();
  } catch (const InputError& error) {
    fail_input("{}: {}", options.labels, error.what());
  }
}

// By position. A damaged file keeps its place; a stray has none.
void label_from_array(const PackOptions& options, Source& source) {
  const std::vector<double> values = read_label_array(options);
  const auto wrong = std::ranges::find_if_not(values, is_class_number);
  if (wrong != values.end()) {
    fail_input("{}: label {} is {}, but labels are whole numbers from 0", options.labels,
               wrong - values.begin(), *wrong);
  }
  int64_t items = 0;
  for (const SourceFile& file : source.files) {
    const bool counts = file.rows > 0 || is_meant_as_item(source.folder / file.name, options.kind);
    for (int64_t row = 0; row < file.entries(); ++row, items += counts ? 1 : 0) {
      const bool has_label = counts && items < std::ssize(values);
      source.labels.push_back(has_label ? static_cast<int64_t>(values[items]) : kNoLabel);
    }
  }
  if (items == std::ssize(values)) return;
  fail_input("{} has {} labels, but {} has {} items; each needs one", options.labels,
             format_count(std::ssize(values)), options.source.string(), format_count(items));
}

}  // namespace

void attach_labels(const PackOptions& options, Source& source) {
  if (options.labels == kLabelsFromFolders) return label_from_folders(options, source);
  if (std::error_code error; !fs::exists(options.labels, error)) {
    fail_input("--labels takes '{}' or a file, and there is no file {}", kLabelsFromFolders,
               options.labels);
  }
  const bool is_array = kind_of(sniff_format(InputFile(options.labels))) == MediaKind::kArray;
  (is_array ? label_from_array : label_from_table)(options, source);
}

}  // namespace lockstep
