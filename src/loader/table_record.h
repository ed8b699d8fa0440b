#pragma once

#include <cstdint>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

namespace lockstep {

/// What a data table's stores added to its options when a run trained on them. Each checkpoint
/// keeps it, so that the run needs no store to name its classes or to prepare an input.
struct TableRecord {
  std::string kind;                  ///< The name of the stores' kind.
  std::vector<std::string> classes;  ///< The names by label; empty for bare numbers.
  int64_t sample_rate = 0;           ///< The rate of audio; otherwise 0.
  int64_t short_side = 0;            ///< What `pack` shrank the validated pictures to, or 0.
  std::string validation;            ///< A hash of the held-out items; empty if there are none.
  std::map<std::string, std::vector<std::string>> field_classes;  ///< By field, as `classes`.
  int64_t channels = 0;  ///< The channels of audio; 0 if it was not recorded, and for other kinds.
  /// The identity of each store when the run began, which names the items that it had.
  std::vector<std::string> editions;
  /// Whether the split keeps copies of an item together. Runs of format 1 split by names alone.
  bool joins_copies = false;
};

using TableRecords = std::map<std::string, TableRecord>;

/// The names by number for each key of a state that holds named classes: KEY_label and KEY_FIELD.
using ClassLists = std::map<std::string, std::vector<std::string>>;
ClassLists class_lists(const TableRecords& records);

/// Whether classes are named by numbers other than their own. Folders named 1, 2 and 10 are the
/// classes 0, 2 and 1, but a table's numbers are taken as written.
bool are_renumbered(const std::vector<std::string>& names);

// These are for a checkpoint's manifest.
void to_json(nlohmann::json& json, const TableRecord& record);
void from_json(const nlohmann::json& json, TableRecord& record);

}  // namespace lockstep
