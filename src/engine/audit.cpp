#include "engine/audit.h"

#include "comm/partition.h"

namespace lockstep {
namespace {

// Each rank's micro-batches take turns.
int64_t audited_micro_batch(const RunOptions& run, int64_t steps_done, int rank, int ranks) {
  const Range range = partition(run.micro_batches(), rank, ranks);
  return range.begin + (steps_done / run.audit_period() % range.size());
}

}  // namespace

AuditVerdict judge_testimonies(std::span<const Testimony> all, double tolerance) {
  using enum AuditVerdict::Kind;
  const auto ranks = static_cast<int>(all.size());
  std::set<int> faulty;
  std::set<int> doubted;
  bool some_agree = false;
  for (int owner = 0; owner < ranks; ++owner) {
    const auto rank_of = [&](int witness) { return (owner + witness) % ranks; };
    const auto concur = [&](int a, int b) {
      return agree(all[rank_of(a)].at(a), all[rank_of(b)].at(b), tolerance);
    };
    int pairs = 0;
    int dissenter = 0;
    for (int witness = 0; witness < 3; ++witness) {
      if (!concur((witness + 1) % 3, (witness + 2) % 3)) continue;
      ++pairs;
      dissenter = witness;
    }
    some_agree = some_agree || pairs > 0;
    if (pairs > 1) continue;
    // Of two ranks the owner is the third witness too, and it may only have repeated its mistake.
    if (pairs == 1 && !(ranks == 2 && dissenter == 1)) {
      faulty.insert(rank_of(dissenter));
    } else {
      doubted.insert({rank_of(0), rank_of(1), rank_of(2)});
    }
  }
  if (!some_agree) return {kUnrepeatable};
  if (!faulty.empty()) return {kFaulty, faulty};
  return {doubted.empty() ? kClean : kUndecided, doubted};
}

StepAudit::StepAudit(const RunOptions& run, int64_t steps_done, const Dataset& data,
                     const Runner& runner, const Communicator& comm)
    : own_index(audited_micro_batch(run, steps_done, comm.rank(), comm.size()) -
                partition(run.micro_batches(), comm.rank(), comm.size()).begin),
      own(run.exact),
      // A GPU adds in no fixed order, and may round its products to ten bits.
      tolerance(comm.device().is_cpu() && !run.half_type() ? 1e-3 : 2e-2) {
  for (const int back : {1, 2}) {
    const int rank = (comm.rank() + (2 * comm.size()) - back) % comm.size();
    const int64_t number = audited_micro_batch(run, steps_done, rank, comm.size());
    MicroBatch batch =
        data.training(run.seed, (steps_done * run.batch) + (number * run.micro_batch),
                      run.micro_batch, !comm.device().is_cpu());
    State state = runner.state_of(batch);
    shadows.push_back({number, std::move(batch), std::move(state), DigestSums(run.exact)});
  }
}

AuditVerdict StepAudit::judge(Communicator& comm) const {
  const Testimony mine = {own.finish(), shadows[0].sums.finish(), shadows[1].sums.finish()};
  return judge_testimonies(comm.all_gather(mine), tolerance);
}

}  // namespace lockstep
