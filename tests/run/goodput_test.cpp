#include "run/goodput.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <thread>

#include "core/error.h"
#include "run/lock.h"
#include "supervisor/attempt.h"
#include "support/files.h"

namespace lockstep {
namespace {

// Records a start that takes 2 s to start up and then 1 s a step, with a line every ten steps.
void record_start(const fs::path& run, const Attempt& attempt, int first, int last,
                  bool ended = false) {
  for (int step = first; step <= last; step += 10) {
    const nlohmann::json line = {{"supervisor", attempt.supervisor},
                                 {"restart", attempt.restart},
                                 {"job_began", attempt.job_began},
                                 {"launched", attempt.launched},
                                 {"start_up", 2},
                                 {"step", step},
                                 {"training", step - first},
                                 {"saving", step > first ? 1 : 0},
                                 {"validation", 0},
                                 {"ended", ended && step == last}};
    append_to_file(run / "goodput.jsonl", line.dump() + '\n');
  }
}

TEST(Goodput, ASupervisedJobAccountsForEverySecond) {
  const testing::TemporaryFolder run;
  // The survivors save step 23. The next start dies early, and the third loses steps 38 to 43.
  record_start(run.path(), {"s", 0, 0, 0}, 0, 20);
  append_to_file(run / "goodput.jsonl", "{\"supervisor\":\"s\",\"rest\n");
  record_start(run.path(), {"s", 2, 0, 30}, 23, 43);
  record_start(run.path(), {"s", 3, 0, 54}, 37, 57, true);
  const Goodput goodput = read_goodput(run.path(), 57).value();
  EXPECT_EQ(goodput.restarts, 3);
  EXPECT_DOUBLE_EQ(goodput.wall(), 77);
  EXPECT_DOUBLE_EQ(goodput.kept, 57);
  EXPECT_DOUBLE_EQ(goodput.repeated_steps, 6);
  EXPECT_DOUBLE_EQ(goodput.failures, 5);
  EXPECT_THAT(describe_goodput(goodput_fields(goodput)),
              ::testing::StartsWith("74.0% of 1m17s, with 3 restarts; lost: start-up 6"));
}

TEST(Goodput, TheWaitBetweenJobsIsNotCountedAndAnOrderlyStopIsNoRestart) {
  const testing::TemporaryFolder run;
  record_start(run.path(), {"", 0, 0, 0}, 0, 20, true);
  record_start(run.path(), {"", 0, 1000, 1000}, 20, 40);
  record_start(run.path(), {"", 0, 2000, 2000}, 10, 30);  // The later checkpoints were damaged.
  const Goodput live = read_goodput(run.path(), std::nullopt).value();
  EXPECT_EQ(live.restarts, 1);
  EXPECT_DOUBLE_EQ(live.wall(), 69);
  EXPECT_DOUBLE_EQ(live.kept, 30);
  EXPECT_DOUBLE_EQ(read_goodput(run.path(), 25)->kept, 25);
}

TEST(Goodput, ARunWithNoRecordHasNoFigure) {
  const testing::TemporaryFolder run;
  EXPECT_TRUE(goodput_fields(read_goodput(run.path(), 5))["goodput"].is_null());
  write_file(run / "goodput.jsonl", "[1]\n{\"step\":\"x\"}\n");
  EXPECT_FALSE(read_goodput(run.path(), 5));
}

TEST(GoodputLog, BooksStartUpSavingAndTraining) {
  using namespace std::chrono_literals;
  const testing::TemporaryFolder run;
  write_file(run / "goodput.jsonl", "{\"torn");
  GoodputLog log(run.path(), 4, unix_time() - 3);
  std::this_thread::sleep_for(20ms);
  {
    const auto timer = log.time(GoodputLog::Work::kSaving);
    std::this_thread::sleep_for(30ms);
  }
  log.end(6);
  const Goodput goodput = read_goodput(run.path(), 6).value();
  EXPECT_EQ(goodput.since_step, 4);
  EXPECT_GE(goodput.start_up, 3);
  EXPECT_GE(goodput.kept, 0.019);
  EXPECT_GE(goodput.saving, 0.029);
  EXPECT_EQ(goodput.validation + goodput.repeated_steps + goodput.failures, 0);
}

TEST(RunLock, OnlyAnEarlierAttemptOfTheSameSupervisorYieldsWhileItLives) {
  const testing::TemporaryFolder run;
  const auto become = [](const Attempt& attempt) {
    ::setenv(Attempt::kVariable, attempt.text().c_str(), 1);
  };
  become({"s", 1});
  const RunLock held(run.path());
  for (const Attempt& other : {Attempt{"s", 0}, Attempt{"s", 1}, Attempt{"t", 2}}) {
    become(other);
    EXPECT_THROW(RunLock{run.path()}, InputError);
  }
  become({"s", 2});
  EXPECT_NO_THROW(RunLock{run.path()});
  ::unsetenv(Attempt::kVariable);
}

}  // namespace
}  // namespace lockstep
