#pragma once

#include "engine/audit.h"
#include "run/folder.h"
#include "train/reporter.h"

namespace lockstep {

/// Collective. Names the ranks that an audit has found against, takes the run back to its newest
/// checkpoint that an earlier audit vouches for, and throws. No save may be under way, and `folder`
/// is null except on rank 0.
[[noreturn]] void end_after_failed_audit(const AuditVerdict& verdict, const Progress& progress,
                                         const RunFolder* folder, Communicator& comm,
                                         Reporter& reporter);

}  // namespace lockstep
