#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "run/history.h"

namespace lockstep {

/// What the output can show.
struct TextStyle {
  int64_t columns = 80;
  bool unicode = false;
};

/// Draws a run's losses against its steps, as lines of at most `style.columns` characters (taken as
/// 60 to 120) with no control sequences. It returns "" if no value is finite.
std::string draw_losses(const std::vector<CurvePoint>& training,
                        const std::vector<CurvePoint>& validation, const TextStyle& style);

}  // namespace lockstep
