#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "store/pack/pack.h"

namespace lockstep {

/// Where each label was first written, such as "labels.csv:7", by its text.
using LabelPlaces = std::map<std::string, std::string>;

struct LabelClasses {
  std::map<std::string, int64_t> numbers;  ///< By text; a mark of a missing value has none.
  std::vector<std::string> names;          ///< By number; empty where the labels are numbers.
};

// Both throw an `InputError` that names the two readings of a doubtful label.

/// Whole numbers are kept, and words are numbered in order.
LabelClasses classes_of_table(LabelPlaces labels, const PackOptions& options);
/// All are names, and are numbered in order, as torchvision's ImageFolder does.
LabelClasses classes_of_folders(LabelPlaces folders, const PackOptions& options);

}  // namespace lockstep
