#pragma once

#include <array>
#include <set>
#include <span>
#include <vector>

#include "comm/communicator.h"
#include "engine/gradient_digest.h"
#include "engine/runner.h"

// Note [audits]. In an audited step each rank keeps a digest of one of its own micro-batches, as
// that really entered the step. Before each phase's update it also computes those of the two ranks
// before it. So every rank is checked, each such micro-batch has three witnesses, and the verdict
// needs nothing more: the host does not wait for the device until the step is over.
namespace lockstep {

/// What one rank saw: its own micro-batch, and those of the ranks one and two before it.
using Testimony = std::array<GradientDigest, 3>;

struct AuditVerdict {
  enum class Kind : uint8_t {
    kClean,
    kFaulty,        ///< `ranks` differ from what two others agree on, or from their own result.
    kUndecided,     ///< `ranks` differ from each other, and no third decides.
    kUnrepeatable,  ///< No two computations agree, so the recipe's code is to blame.
  };

  Kind kind = Kind::kClean;
  std::set<int> ranks;
};

/// Judges all ranks' testimonies, in the order of the ranks.
AuditVerdict judge_testimonies(std::span<const Testimony> all, double tolerance);

/// One rank's part in the audit of one step.
struct StepAudit {
  /// Another rank's micro-batch.
  struct Shadow {
    int64_t number;
    MicroBatch batch;
    State state;
    DigestSums sums;
  };

  /// Loads the shadows of the step that follows `steps_done`. It is not collective.
  StepAudit(const RunOptions& run, int64_t steps_done, const Dataset& data, const Runner& runner,
            const Communicator& comm);

  /// Collective. It waits for the device.
  AuditVerdict judge(Communicator& comm) const;

  size_t own_index;  ///< The audited one among this rank's micro-batches.
  DigestSums own;
  std::vector<Shadow> shadows;
  double tolerance;
};

}  // namespace lockstep
