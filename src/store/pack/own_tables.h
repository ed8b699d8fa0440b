#pragma once

#include <vector>

#include "media/listing.h"
#include "store/pack/pack.h"

namespace lockstep {

/// Returns the Hugging Face tables and LibriSpeech transcripts that lie in the source.
std::vector<fs::path> find_own_tables(const PackOptions& options, const Listing& listing);

}  // namespace lockstep
