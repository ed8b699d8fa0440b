#include <ATen/ATen.h>
#include <rapidcheck.h>

#include <nlohmann/json.hpp>

#include "core/tensor/safetensors.h"
#include "run/saver.h"
#include "support/files.h"

namespace lockstep {
namespace {

TEST(Retention, KeepsTheNewestTheBestAndEveryNth) {
  EXPECT_THAT(steps_to_remove({10, 20, 30, 40, 50, 60, 70}, {2, 30, 20}),
              ::testing::ElementsAre(10, 40, 50));
  EXPECT_THAT(steps_to_remove({10, 20, 30}, {1, 0, {}, {10}}), ::testing::ElementsAre(20));
  EXPECT_THAT(steps_to_remove({10}, {3, 0, {}}), ::testing::IsEmpty());
}

TEST(Manifest, RoundTripsAndNoticesAnyChangedByte) {
  Checkpoint checkpoint;
  checkpoint.progress = {.step = 12,
                         .unlogged = {{"loss", {0.1, 3}}, {"bad", {NAN, 1}}},
                         .best = {{"m", "min", 8, -2.5}},
                         .tables = {{"x", {"image", {"cat", "dog"}, 0, 256, "5e"}}},
                         .validates_average = {{"a", true}},
                         .kept_steps = {4}};
  checkpoint.files["network.a.safetensors"] = {100, 0xfedcba9876543210ULL};
  const std::string text = checkpoint.manifest();
  EXPECT_EQ(Checkpoint::from_manifest(text, {}).manifest(), text);
  EXPECT_TRUE(rc::check([&] {
    std::string damaged = text;
    damaged[*rc::gen::resize(100, rc::gen::inRange<size_t>(0, text.size() - 1))] ^= 1;
    RC_ASSERT_THROWS_AS(Checkpoint::from_manifest(damaged, {}), InputError);
  }));
}

TEST(MetricsFile, RewindingDropsLaterAndTornLines) {
  const testing::TemporaryFolder run;
  const MetricsFile metrics(run.path());
  metrics.append("train", 1, {{"loss", double{NAN}}});
  const std::string first = read_file(run / "metrics.jsonl");
  EXPECT_THAT(first, ::testing::HasSubstr(R"("loss":null)"));
  metrics.append("train", 2, {});
  append_to_file(run / "metrics.jsonl", R"({"kind":"train","step":1,"lo)");
  metrics.rewind_to(1);
  EXPECT_EQ(read_file(run / "metrics.jsonl"), first);
  EXPECT_THAT(read_file(run / "metrics.discarded.jsonl"), ::testing::HasSubstr(R"("step":2)"));
}

TEST(RunLock, RefusesALiveHolderAndReplacesADeadOne) {
  const testing::TemporaryFolder run;
  nlohmann::json holder;
  {
    const RunLock lock(run.path());
    EXPECT_INPUT_ERROR(RunLock{run.path()}, "is in use by process");
    EXPECT_TRUE(live_job(run.path()));
    holder = nlohmann::json::parse(read_file(run / "lock"));
  }
  EXPECT_FALSE(fs::exists(run / "lock"));
  holder["started"] = "1";  // Its process id has been reused.
  write_file(run / "lock", holder.dump());
  EXPECT_FALSE(live_job(run.path()));
  EXPECT_NO_THROW(RunLock{run.path()});
}

TEST(RunLock, AHolderOnAnotherHostIsJudgedByItsHeartbeat) {
  const testing::TemporaryFolder run;
  const std::string holder = R"({"host":"elsewhere","pid":1,"job":"7"})";
  write_file(run / "lock", holder);
  {
    const std::jthread heart([&](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
        fs::last_write_time(run / "lock", fs::file_time_type::clock::now());
        std::this_thread::sleep_for(std::chrono::milliseconds(20));
      }
    });
    EXPECT_INPUT_ERROR(RunLock{run.path()}, "elsewhere");
  }
  EXPECT_NO_THROW(RunLock(run.path(), 0.2));
}

TEST(Saver, SavesTheValuesAsTheyStoodAtTheStart) {
  const testing::TemporaryFolder run;
  const RunFolder folder(run.path());
  NamedTensors tensors;
  for (int i = 0; i < 40; ++i) tensors.push_back({std::to_string(i), at::ones({50'000})});
  Saver saver(folder, "");
  saver.start({{network_file_name("net"), tensors}}, {.step = 3}, {});
  saver.protect();
  for (const auto& [name, tensor] : tensors) tensor.zero_();
  EXPECT_EQ(saver.collect(true)->step, 3);
  const SafetensorsFile file(find_checkpoint(run.path()).weights_file("net", false));
  for (const auto& [name, tensor] : tensors)
    EXPECT_TRUE(file.read(name).eq(1).all().item<bool>()) << name;
}

}  // namespace
}  // namespace lockstep
