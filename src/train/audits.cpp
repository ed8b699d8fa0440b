#include "train/audits.h"

#include <fmt/ranges.h>

#include "core/file_system.h"
#include "core/status_lines.h"
#include "run/rescue_folder.h"

namespace lockstep {
namespace {

// Returns the step that the run will go on from, or -1 if it starts over.
int64_t set_doubted_aside(const RunFolder& folder, int64_t trusted) {
  RescueFolder::remove_all(folder.path());
  std::vector<int64_t> steps = checkpoint_steps(folder.path());
  const auto doubted = std::ranges::upper_bound(steps, trusted);
  const int64_t kept = doubted == steps.begin() ? -1 : *std::prev(doubted);
  // The log goes first, since one that tells of a checkpoint that is gone is taken for a loss.
  folder.metrics().rewind_to(kept);
  for (; !steps.empty() && steps.back() > trusted; steps.pop_back())
    folder.set_aside(steps.back(), "doubted");
  return kept;
}

}  // namespace

void end_after_failed_audit(const AuditVerdict& verdict, const Progress& progress,
                            const RunFolder* folder, Communicator& comm, Reporter& reporter) {
  if (verdict.kind == AuditVerdict::Kind::kUnrepeatable) {
    fail_input(
        "the audit of step {} computed each micro-batch three times, and no two results agree. The "
        "recipe's code depends on something other than its inputs and the run's generators; mend "
        "that, or set run.audit_every = 0",
        progress.step);
  }
  const bool is_decided = verdict.kind == AuditVerdict::Kind::kFaulty;
  const std::vector<std::string> all_hosts = comm.all_gather(std::string_view(comm.host()));
  std::vector<std::string> named;
  for (const int rank : verdict.ranks)
    named.push_back(fmt::format("rank {} on {}", rank, all_hosts[rank]));
  int64_t kept = -1;
  if (folder != nullptr) {
    kept = set_doubted_aside(*folder, progress.audited.value_or(0));
    for (const int rank : verdict.ranks) {
      tell_supervisor(is_decided ? "blame" : "suspect", all_hosts[rank]);
      reporter.event(std::max<int64_t>(kept, 0), "audit_failed",
                     {{"of_step", progress.step},
                      {"rank", int64_t{rank}},
                      {"host", all_hosts[rank]},
                      {"verdict", std::string(is_decided ? "faulty" : "undecided")}});
    }
  }
  kept = comm.broadcast(kept);
  fail("the audit of step {} failed: {} {}. The run goes back to {}", progress.step,
       fmt::join(named, " and "),
       is_decided ? "computed a micro-batch wrongly; suspect its GPU or memory, or another "
                    "processor or build"
                  : "disagree on a micro-batch, and no other rank can say which is right",
       kept < 0 ? "its start" : fmt::format("step {}", kept));
}

}  // namespace lockstep
