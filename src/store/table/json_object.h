#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace lockstep {

/// An object's keys and values, in order. A string is its text and null is empty. Anything else is
/// its JSON as it is written, so that no number is rounded or spelt anew.
using JsonMembers = std::vector<std::pair<std::string, std::string>>;

/// Takes an object, and the white space around it, from the front of `text`. Python's NaN and
/// Infinity count as numbers. Anything else is an `InputError` whose message is the reason alone.
JsonMembers take_json_object(std::string_view& text);

}  // namespace lockstep
