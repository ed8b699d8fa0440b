#pragma once

#include "comm/communicator.h"

namespace lockstep::testing {

/// The ranks that a *_ranks_test program was started on. Every rank runs every test, so a test must
/// make the same collective calls on all of them: use EXPECT rather than ASSERT between those.
Communicator& world();

}  // namespace lockstep::testing
