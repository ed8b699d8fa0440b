#include "infer/journal.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <random>

#include "core/checksum.h"
#include "core/file_system.h"

namespace lockstep {
namespace {

// A line has four hashes: of the result's name, the job, the item and the result's bytes.
using JournalLine = std::array<uint64_t, 4>;
constexpr size_t kHashDigits = 16;
constexpr size_t kJournalLineBytes = 4 * (kHashDigits + 1);
constexpr std::string_view kJournalEnding = ".journal";

bool parse_journal_line(const char* text, JournalLine& line) {
  for (uint64_t& hash : line) {
    if (std::from_chars(text, text + kHashDigits, hash, 16).ptr != text + kHashDigits) return false;
    text += kHashDigits + 1;
  }
  return true;
}

uint64_t hash_of_result_name(const fs::path& result) {
  return checksum(result.c_str(), result.native().size());
}

}  // namespace

Journal::Journal(fs::path out)
    : out_(std::move(out)),
      own_file_(folder() / fmt::format("{:08x}{:08x}{}", std::random_device()(),
                                       std::random_device()(), kJournalEnding)) {
  if (type_of_path(folder()) != fs::file_type::directory) return;
  for (const std::string& name : names_in_folder(folder())) {
    if (!name.ends_with(kJournalEnding)) continue;
    const std::string text = read_file(folder() / name);
    JournalLine line{};
    for (size_t at = 0; at + kJournalLineBytes <= text.size(); at += kJournalLineBytes) {
      if (parse_journal_line(&text[at], line))
        entries_.emplace(line[0], Entry{{line[1], line[2]}, line[3]});
    }
  }
}

template <class Test>
bool Journal::has_entry(const fs::path& result, const Test& test) const {
  const auto [first, end] = entries_.equal_range(hash_of_result_name(result));
  return std::any_of(first, end, [&](const auto& entry) { return test(entry.second); });
}

bool Journal::lists(const fs::path& result) const {
  return entries_.contains(hash_of_result_name(result));
}

bool Journal::lists(const fs::path& result, uint64_t job) const {
  return has_entry(result, [&](const Entry& entry) { return entry.origin.job == job; });
}

bool Journal::has_other_jobs(uint64_t job) const {
  return std::ranges::any_of(entries_,
                             [&](const auto& entry) { return entry.second.origin.job != job; });
}

template <class Test>
bool Journal::has_entry_of_its_bytes(const fs::path& result, const Test& test) const {
  if (!has_entry(result, test) || type_of_path(out_ / result) != fs::file_type::regular)
    return false;
  const uint64_t content = checksum_of_file(out_ / result);
  return has_entry(result,
                   [&](const Entry& entry) { return test(entry) && entry.content == content; });
}

bool Journal::vouches_for(const fs::path& result) const {
  return has_entry_of_its_bytes(result, [](const Entry& /*entry*/) { return true; });
}

bool Journal::vouches_for_job(const fs::path& result, uint64_t job) const {
  return has_entry_of_its_bytes(result,
                                [&](const Entry& entry) { return entry.origin.job == job; });
}

bool Journal::vouches_for(const fs::path& result, ResultOrigin origin) const {
  return has_entry_of_its_bytes(result, [&](const Entry& entry) { return entry.origin == origin; });
}

void Journal::record(const fs::path& result, ResultOrigin origin, uint64_t content) const {
  make_folder(folder());
  append_to_file(own_file_, fmt::format("{} {} {} {}\n", to_hex(hash_of_result_name(result)),
                                        to_hex(origin.job), to_hex(origin.item), to_hex(content)));
}

}  // namespace lockstep
