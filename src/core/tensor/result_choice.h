#pragma once

#include <string>
#include <vector>

#include "core/tensor/value.h"

namespace lockstep {

/// Says which of a method's results the caller wants.
///
/// A dict or a named tuple gives one value for each of `names`, in that order. In a name, dots lead
/// into nested results ("losses.style", "maps.0"), and "*" is the whole returned value. Results
/// that have no names are all given, in their own order, and so are any results if `names` is
/// empty.
struct ResultChoice {
  std::vector<std::string> names;
  /// Looks up `names` in a plain tuple or list too, where they are positions.
  bool always_by_name = false;
};

/// A `Network` whose methods may return dicts or named tuples derives from this as well.
class NamedResults {
 public:
  virtual ~NamedResults() = default;
  /// Calls a method and returns the chosen results. A missing name throws `InputError`.
  virtual Values call_choosing(const std::string& method, const Values& arguments,
                               const ResultChoice& choice) = 0;
};

}  // namespace lockstep
