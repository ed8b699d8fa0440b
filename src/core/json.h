#pragma once

#include <cstdint>
#include <string_view>

#include "core/error.h"

/// Every reader of JSON files makes these checks, whichever of the library's types it parses into.
namespace lockstep {

/// Our formats need three levels. The library copies, compares and prints a value by recursion.
inline constexpr int kMaxJsonDepth = 5;

/// Whether arrays and objects nest deeper than `kMaxJsonDepth`. Ask before parsing: the library's
/// own hook for this takes quadratic time in the number of objects.
bool json_nests_too_deeply(std::string_view text);

/// Returns a whole number from 0, or throws an `InputError`. The library would cast 1.5 or -1.
template <class Json>
int64_t json_count(const Json& value) {
  if (!value.is_number_unsigned() || value.template get<uint64_t>() > INT64_MAX) {
    fail_input("has {:.40} where a size or count must stand", value.dump());
  }
  return value.template get<int64_t>();
}

}  // namespace lockstep
