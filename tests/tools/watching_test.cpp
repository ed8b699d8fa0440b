#include <rapidcheck.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>
#include <sstream>

#include "core/text.h"
#include "media/audio.h"
#include "run/checkpoints.h"
#include "run/event_records.h"
#include "run/tensorboard.h"
#include "support/files.h"
#include "tools/curve.h"

namespace lockstep {
namespace {

using StepsAndTags = std::vector<std::pair<int64_t, std::string>>;

std::set<fs::path> event_files_of(const fs::path& run) {
  return {fs::directory_iterator(run / "tensorboard"), {}};
}

void log_one_step(const fs::path& run, TensorBoard& board, int64_t step) {
  for (const auto& [kind, name] : {std::pair("train", "loss"), {"validation", "validation/loss"}}) {
    MetricsFile(run).append(kind, step, {{name, 0.5}});
    board.add_metrics(step, {{name, 0.5}});
  }
  const std::string name = "a/" + step_name(step) + "-0.wav";
  const std::string wav = encode_wav({8000, {0.5F, -0.5F}});
  make_folder(run / "samples/a");
  write_file(run / "samples" / name, wav, false);
  board.add_sample(name, wav);
}

TEST(TensorBoard, AnySeriesOfKillsAndTearsLeavesEachRecordOnce) {
  const auto below = [](int64_t end) {
    return *rc::gen::resize(100, rc::gen::inRange<int64_t>(0, end));
  };
  EXPECT_TRUE(rc::check([&] {
    const testing::TemporaryFolder run;
    int64_t step = 0;
    for (int64_t tries = 1 + below(4); tries > 0; --tries) {
      TensorBoard board(run.path(), step);
      for (int64_t more = below(4); more > 0; --more) log_one_step(run.path(), board, ++step);
      const fs::path newest = *event_files_of(run.path()).rbegin();
      if (below(2) == 0)
        fs::resize_file(newest, below(static_cast<int64_t>(fs::file_size(newest))));
      step = below(step + 1);
      MetricsFile(run.path()).rewind_to(step);
    }
    const TensorBoard resumed(run.path(), step);

    StepsAndTags expected;
    for (int64_t done = 1; done <= step; ++done) {
      for (const char* tag : {"loss", "validation/loss", "samples/a/0"})
        expected.emplace_back(done, tag);
    }
    StepsAndTags found;
    for (const fs::path& file : event_files_of(run.path())) {
      const uint64_t sound = events::read_until(
          file, INT64_MAX, [&](int64_t at, std::string_view tag) { found.emplace_back(at, tag); });
      RC_ASSERT(sound == fs::file_size(file));
    }
    RC_ASSERT(found == expected);
  }));
}

TEST(TensorBoard, AFolderThatCannotBeMadeIsNoError) {
  const testing::TemporaryFolder run;
  write_file(run / "tensorboard", "a file");
  TensorBoard board(run.path(), 0);
  board.add_metrics(1, {{"loss", 1.0}});
  EXPECT_EQ(read_file(run / "tensorboard"), "a file");
}

TEST(LossCurve, FallsFromTheTopLeftToTheBottomRight) {
  const std::string text = draw_losses({{0, 12}, {50, NAN}, {100, 0}}, {{50, 12}}, {60, false});
  EXPECT_THAT(text, ::testing::HasSubstr("12 |**                     o\n"));
  EXPECT_THAT(text,
              ::testing::ContainsRegex(" 0 \\| {44}\\*\\*\n +\\+-{23}x-{22}\n +step  0 +100\n"));
}

TEST(LossCurve, ASpikeDoesNotFlattenTheRest) {
  std::vector<CurvePoint> points = {{0, 1e6}};
  for (int64_t step = 1; step < 50; ++step) points.push_back({step, -static_cast<double>(step)});
  EXPECT_THAT(draw_losses(points, {}, {}), ::testing::HasSubstr("-2 |^"));
}

TEST(LossCurve, FitsItsWidthWhateverTheValues) {
  constexpr double kHuge = std::numeric_limits<double>::max();
  const auto values = rc::gen::oneOf(
      rc::gen::arbitrary<double>(), rc::gen::element<double>(NAN, INFINITY, kHuge, -kHuge, 1e-300));
  EXPECT_TRUE(rc::check([&](bool unicode) {
    std::vector<CurvePoint> points;
    for (const double value : *rc::gen::container<std::vector<double>>(values))
      points.push_back({std::ssize(points) * 1000, value});
    const int64_t columns = *rc::gen::inRange<int64_t>(60, 200);
    std::istringstream lines(draw_losses(points, points, {columns, unicode}));
    for (std::string line; std::getline(lines, line);) {
      const auto characters = std::ranges::count_if(
          line, [](char byte) { return (static_cast<unsigned char>(byte) & 0xc0U) != 0x80; });
      RC_ASSERT(characters <= columns);
      RC_ASSERT(printable(line) == line);
      RC_ASSERT(unicode || characters == std::ssize(line));
    }
  }));
}

}  // namespace
}  // namespace lockstep
