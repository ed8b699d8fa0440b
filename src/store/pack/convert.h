#pragma once

#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "store/pack/plan.h"

namespace lockstep {

/// A file that is not meant as an item.
struct Stray {};

/// What became of one entry.
struct Converted {
  std::variant<Stray, Reject, PackedItem> result;
  int64_t sample_rate = 0;           ///< Of an audio item.
  std::vector<std::string> tallies;  ///< What `inspect` counts it among.
};

/// Decodes entries in full and makes items of them. One belongs to each thread.
class Converter {
 public:
  Converter(const PackOptions& options, const Source& source)
      : options_(options), source_(source) {}

  /// Throws only for what no reject could describe: a file that has changed since it was listed,
  /// damage amid an array's rows, a failing disk.
  std::vector<Converted> convert(EntryRange range);

 private:
  Converted convert_file(const SourceFile& file) const;
  void convert_rows(const SourceFile& file, EntryRange rows, std::vector<Converted>& out);
  void finish(const SourceFile& file, int64_t row, Converted& entry) const;

  const PackOptions& options_;
  const Source& source_;
  // Kept open, since a compressed file can only be read onwards.
  const SourceFile* open_file_ = nullptr;
  std::unique_ptr<ArrayReader> open_array_;
};

}  // namespace lockstep
