// The main function of the *_ranks_test programs.

#include <gtest/gtest.h>

#include <algorithm>

#include "comm/launch.h"
#include "support/device.h"
#include "support/ranks.h"

namespace lockstep::testing {
namespace {

Communicator* the_world = nullptr;

// Rank 0 prints the usual report, and the others only their failures.
class RankListener : public ::testing::EmptyTestEventListener {
  void OnTestStart(const ::testing::TestInfo& test) override {
    name_ = fmt::format("{}.{}", test.test_suite_name(), test.name());
    world().set_activity(name_);
  }

  void OnTestPartResult(const ::testing::TestPartResult& result) override {
    if (!result.failed() || world().rank() == 0) return;
    fmt::print(stderr, "{}:{}: {} failed on rank {}\n{}\n",
               result.file_name() != nullptr ? result.file_name() : "", result.line_number(), name_,
               world().rank(), result.message());
  }

  std::string name_;
};

ExitCode run_tests(Communicator& comm) {
  the_world = &comm;
  comm.set_timeout(120);
  if (test_device_name() != "cpu") comm.use_device("cuda");
  auto& listeners = ::testing::UnitTest::GetInstance()->listeners();
  if (comm.rank() > 0) delete listeners.Release(listeners.default_result_printer());
  listeners.Append(new RankListener);
  // A rank that went on to the next test would be out of step with the others.
  GTEST_FLAG_SET(catch_exceptions, false);
  const auto results = comm.all_gather(RUN_ALL_TESTS() == 0 ? "passed" : "failed");
  return std::ranges::count(results, "failed") == 0 ? ExitCode::kFinished : ExitCode::kFailed;
}

}  // namespace

Communicator& world() {
  return *the_world;
}

}  // namespace lockstep::testing

int main(int argc, char** argv) {
  ::testing::InitGoogleTest(&argc, argv);
  return static_cast<int>(lockstep::run_on_ranks(lockstep::testing::run_tests));
}
