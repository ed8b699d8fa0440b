#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "store/pack/pack.h"

namespace lockstep {

/// Where each label was first written, such as "labels.csv:7", by its text in NFC.
using LabelPlaces = std::map<std::string, std::string>;

struct LabelClasses {
  std::map<std::string, int64_t> numbers;  ///< The label of each text but the marks of a gap.
  std::vector<std::string> names;          ///< The names by label; empty for bare numbers.
};

// The next three throw an `InputError` that names the two readings of a doubtful label.

/// Refuses two labels that differ only in letter case, spacing or punctuation.
void refuse_twins(const LabelPlaces& labels);

/// Numbers a table's labels: whole numbers are kept, and words are numbered in order.
LabelClasses classes_of_table(LabelPlaces labels, const PackOptions& options);
/// Numbers the folders' names in order, as torchvision's ImageFolder does.
LabelClasses classes_of_folders(LabelPlaces folders, const PackOptions& options);

}  // namespace lockstep
