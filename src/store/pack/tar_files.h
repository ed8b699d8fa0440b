#pragma once

#include "store/pack/source.h"

namespace lockstep {

/// Cuts the source's tars into their samples and fills in its records, if it is a source of tars.
/// Tars that lie among loose items stay strays. It is not collective.
void open_tars(const PackOptions& options, Source& source);

}  // namespace lockstep
