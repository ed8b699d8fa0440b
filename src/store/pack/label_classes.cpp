#include "store/pack/label_classes.h"

#include <algorithm>
#include <initializer_list>
#include <set>

#include "core/error.h"
#include "core/utf8.h"
#include "store/pack/tag_lists.h"
#include "store/table/spelling.h"

namespace lockstep {
namespace {

constexpr std::string_view kVerbatimAdvice = "give --verbatim-labels";

std::set<std::string> spelling_keys(std::initializer_list<std::string_view> words) {
  std::set<std::string> keys;
  for (const std::string_view word : words) keys.insert(spelling_key(word));
  return keys;
}

// Only spreadsheets, pandas and databases write these, for a gap or a failed formula.
bool surely_marks_a_gap(std::string_view text) {
  static const std::set<std::string> kMarks =
      spelling_keys({"N/A", "#N/A", "#N/A N/A", "#NA", "#NV", "<NA>", "<null>", "\\N", "#REF!",
                     "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!", "#ERROR!"});
  return text == "NaN" || kMarks.contains(spelling_key(text));
}

// "NA" is R's gap and also North America; "none" may be a grade.
bool may_mark_a_gap(std::string_view text) {
  static const std::set<std::string> kMarks =
      spelling_keys({"NA", "N.A.", "nan", "NaT", "None", "null", "(null)", "nil", "missing",
                     "undefined", "(blank)", "-", "--", "–", "—", "?", "."});
  return kMarks.contains(spelling_key(text));
}

void drop_declared_gaps(LabelPlaces& labels, const PackOptions& options) {
  for (const std::string& text : options.missing_labels) labels.erase(to_nfc(text));
}

LabelClasses number_by_name(const LabelPlaces& labels) {
  LabelClasses classes;
  for (const auto& [name, place] : labels) {
    classes.numbers[name] = std::ssize(classes.names);
    classes.names.push_back(name);
  }
  return classes;
}

LabelClasses keep_numbers(const LabelPlaces& labels) {
  LabelClasses classes;
  for (const auto& [text, place] : labels) {
    if (const auto number = as_whole_number(text)) {
      classes.numbers[text] = *number;
    } else if (const auto readings = readings_as_number(text); readings.size() > 1) {
      fail_input(
          "{}: the label '{}' may be {} or {}; write it without a separator of thousands or "
          "decimals",
          place, text, readings[0], readings[1]);
    } else {
      fail_input(
          "{0}: the label '{1}' is not a whole number from 0. If it marks a missing label, give "
          "--missing-label='{1}'; if the labels are names, {2}",
          place, text, kVerbatimAdvice);
    }
  }
  return classes;
}

}  // namespace

void refuse_twins(const LabelPlaces& labels) {
  std::map<std::string, const LabelPlaces::value_type*> by_spelling;
  for (const auto& label : labels) {
    const auto [twin, is_new] = by_spelling.emplace(spelling_key(label.first), &label);
    if (is_new) continue;
    fail_input(
        "{}: the label '{}' differs from '{}' ({}) only in letter case, spacing or punctuation. If "
        "they are one class, spell them alike; if they are two, {}",
        label.second, label.first, twin->second->first, twin->second->second, kVerbatimAdvice);
  }
}

LabelClasses classes_of_table(LabelPlaces labels, const PackOptions& options) {
  drop_declared_gaps(labels, options);
  if (options.verbatim_labels) {
    const bool are_plain_numbers = std::ranges::all_of(labels, [](const auto& label) {
      const auto number = as_whole_number(label.first);
      return number && std::to_string(*number) == label.first;
    });
    return are_plain_numbers ? keep_numbers(labels) : number_by_name(labels);
  }
  const auto is_number = [](const auto& label) { return !readings_as_number(label.first).empty(); };
  const auto may_be_gap = [&](const auto& label) {
    return label.first != options.empty_label && may_mark_a_gap(label.first);
  };
  std::erase_if(labels, [&](const auto& label) {
    return label.first != options.empty_label && surely_marks_a_gap(label.first);
  });
  refuse_tag_lists(labels);
  const auto word = std::ranges::find_if(
      labels, [&](const auto& label) { return !is_number(label) && !may_be_gap(label); });
  if (word == labels.end()) {
    std::erase_if(labels, may_be_gap);
    return keep_numbers(labels);
  }
  if (const auto number = std::ranges::find_if(labels, is_number); number != labels.end()) {
    fail_input(
        "{0}: the label '{1}' is a word, but '{2}' ({3}) is a number. If one marks a missing "
        "label, say so, as in --missing-label='{1}'; if all are names of classes, {4}",
        word->second, word->first, number->first, number->second, kVerbatimAdvice);
  }
  if (const auto gap = std::ranges::find_if(labels, may_be_gap); gap != labels.end()) {
    fail_input(
        "{0}: '{1}' may mark a missing label or name a class. For the first, give "
        "--missing-label='{1}'; for the second, {2}",
        gap->second, gap->first, kVerbatimAdvice);
  }
  refuse_twins(labels);
  return number_by_name(labels);
}

LabelClasses classes_of_folders(LabelPlaces folders, const PackOptions& options) {
  drop_declared_gaps(folders, options);
  if (!options.verbatim_labels) refuse_twins(folders);
  return number_by_name(folders);
}

}  // namespace lockstep
