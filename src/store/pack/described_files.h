#pragma once

#include <span>

#include "store/pack/source.h"

/// Joins a source with its metadata, by the rules of docs/datasets.md. Neither call is collective.
namespace lockstep {

/// Fills in the source's files, in order of name, and their records, from `--metadata` or else from
/// the tables and transcripts in the listing. Returns false, having done nothing, if there are
/// none. `places` has each listed file's position in `--files` from 1, or 0 for one that it leaves
/// out.
bool describe_files(const PackOptions& options, const Listing& listing,
                    std::span<const int64_t> places, Source& source);

/// Gives the rows of arrays, which have been counted, their records from `--metadata`.
void describe_rows(const PackOptions& options, Source& source);

}  // namespace lockstep
