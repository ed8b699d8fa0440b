#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "tools/comparison.h"

/// The pictures and sounds of a report, as HTML. A file that is gone or damaged gives a note in its
/// place, and is no error.
namespace lockstep {

/// The room that one run has for pictures and sounds.
struct MediaRoom {
  int64_t bytes = 0;     ///< What is left, counted as it is written in the page.
  int64_t left_out = 0;  ///< The files that did not fit.

  /// Returns the element that shows a PNG, JPEG or WAV file, or a note if it does not fit.
  std::string embed(const std::string& file, const std::string& description);
  /// Counts a file that does not fit, and returns the note for it.
  std::string leave_out();
};

/// Returns the samples of the run's last and best validations, by the name of their table.
std::map<std::string, std::string> samples_html(const ComparedRun& run, MediaRoom& room);

/// Returns the items that did worst in the run's best validation, or else in its last, by metric.
std::map<std::string, std::string> worst_items_html(const ComparedRun& run, MediaRoom& room);

}  // namespace lockstep
