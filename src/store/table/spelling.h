#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

/// The ways in which people and spreadsheets spell one word or number. Text is UTF-8.
namespace lockstep {

bool is_all_digits(std::string_view text);

/// The key is equal for words that differ only in letter case or width, in the spaces, hyphens and
/// underscores between their parts, or in quotes and full stops around them.
std::string spelling_key(std::string_view text);

/// What the text may mean as a finite number, with a decimal point or comma and with separators of
/// thousands: nothing for a word, and two values for "1,000" or "1.000", the smaller first.
std::vector<double> readings_as_number(std::string_view text);

/// The whole number from 0 that the text surely is: "7", "+7", "7.0", "7,00E+00" or "1 000".
std::optional<int64_t> as_whole_number(std::string_view text);

/// Compares runs of digits as numbers, so that "2.png" comes before "10.png".
bool is_less_by_numbers(std::string_view a, std::string_view b);

}  // namespace lockstep
