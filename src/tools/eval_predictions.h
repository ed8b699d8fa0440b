#pragma once

#include <string>
#include <vector>

#include "core/files.h"
#include "engine/metric_gatherer.h"

namespace lockstep {

/// Throws an `InputError` if the file's ending names no format, or another's file lies there.
void check_predictions_file(const fs::path& file);

/// Writes a row for each item, atomically, as CSV, TSV or JSON Lines by the file's ending.
void write_predictions(const fs::path& file, const std::vector<MeasuredSet>& sets);

/// Puts an apostrophe before a text that a spreadsheet would run as a formula, or turn into a
/// number, a date or a truth value. A text that starts with an apostrophe gets another.
std::string as_spreadsheet_text(const std::string& text);

}  // namespace lockstep
