#pragma once

#include <memory>
#include <span>
#include <vector>

#include "core/ordered_prefetcher.h"
#include "store/pack/convert.h"
#include "store/pack/plan.h"

namespace lockstep {

/// Decodes entries in full and makes items of them. Each thread needs its own, which may be a copy
/// of one that has not been used.
class Converter {
 public:
  Converter(const PackOptions& options, const Source& source)
      : options_(options), source_(source) {}

  /// Returns a result for each entry that is not left out.
  /// Throws only for what no reject could describe: a file that has changed since it was listed,
  /// damage amid an array's rows, a failing disk.
  std::vector<Converted> convert(EntryRange range);

 private:
  Converted convert_file(const SourceFile& file) const;
  Converted convert_spooled(int64_t entry) const;
  void convert_parts(const SourceFile& file, EntryRange parts, std::vector<Converted>& out) const;
  void convert_rows(const SourceFile& file, EntryRange rows, std::vector<Converted>& out);
  void finish(const SourceFile& file, int64_t row, Converted& entry) const;

  const PackOptions& options_;
  const Source& source_;
  // The last array stays open, since a compressed file can only be read onwards.
  const SourceFile* open_file_ = nullptr;
  std::shared_ptr<ArrayReader> open_array_;
};

using ConvertedBatches = OrderedPrefetcher<std::vector<Converted>>;

/// Converts `batches` ahead of time on `options.threads` threads. The arguments must outlive it.
ConvertedBatches prefetch_batches(const PackOptions& options, const Source& source,
                                  std::span<const EntryRange> batches);

}  // namespace lockstep
