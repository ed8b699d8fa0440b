#pragma once

#include <cstdint>
#include <unordered_map>

#include "core/files.h"

namespace lockstep {

/// What a result was made from.
struct ResultOrigin {
  uint64_t job = 0;   ///< A hash of the weights, the task and its settings.
  uint64_t item = 0;  ///< A hash of the inputs' names and contents.
  bool operator==(const ResultOrigin&) const = default;
};

/// The record of the results below a folder, by which `infer` resumes. Each process appends to a
/// file of its own, and nothing here is collective. A result is named by its path below the folder.
///
/// An entry counts only while the file has the checksum that it states. So it may be written before
/// the file, and neither a kill, a power cut nor a later job can make it vouch for other bytes.
class Journal {
 public:
  /// Reads what earlier jobs recorded, and writes nothing.
  explicit Journal(fs::path out);

  /// The hidden folder that holds the record, and that may hold scratch files.
  fs::path folder() const { return out_ / ".lockstep"; }

  /// These look only at the entries.
  bool lists(const fs::path& result) const;
  bool lists(const fs::path& result, uint64_t job) const;
  bool has_other_jobs(uint64_t job) const;
  /// These read the file, and say whether it is what any job wrote, or `job`, or what `origin`
  /// gave.
  bool vouches_for(const fs::path& result) const;
  bool vouches_for_job(const fs::path& result, uint64_t job) const;
  bool vouches_for(const fs::path& result, ResultOrigin origin) const;

  /// Appends an entry, which later objects will read.
  void record(const fs::path& result, ResultOrigin origin, uint64_t content) const;

 private:
  struct Entry {
    ResultOrigin origin;
    uint64_t content;
  };
  template <class Test>
  bool has_entry(const fs::path& result, const Test& test) const;
  template <class Test>
  bool has_entry_of_its_bytes(const fs::path& result, const Test& test) const;

  fs::path out_;
  fs::path own_file_;
  std::unordered_multimap<uint64_t, Entry> entries_;  // The key is a hash of the result's name.
};

}  // namespace lockstep
