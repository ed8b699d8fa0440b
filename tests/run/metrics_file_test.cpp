#include "run/metrics_file.h"

#include <rapidcheck.h>

#include <algorithm>
#include <fstream>

#include "run/event_records.h"
#include "run/history.h"
#include "run/lineage.h"
#include "run/tensorboard.h"
#include "support/files.h"

namespace lockstep {
namespace {

// Returns how many bytes this process has read so far, by the kernel's count.
std::optional<int64_t> bytes_read_so_far() {
  std::ifstream counters("/proc/self/io");
  std::string name;
  int64_t bytes = 0;
  if (counters >> name >> bytes && name == "rchar:") return bytes;
  return std::nullopt;
}

std::string training_lines(int64_t first, int64_t last) {
  std::string lines;
  for (int64_t step = first; step <= last; ++step) {
    lines +=
        fmt::format(R"({{"kind":"train","step":{},"time":1,"loss":1,"{:x<200}":2}})", step, "");
    lines += '\n';
  }
  return lines;
}

std::vector<int64_t> steps_in_event_files(const fs::path& run) {
  std::vector<int64_t> steps;
  for (const fs::path& file : std::set<fs::path>(fs::directory_iterator(run / "tensorboard"), {})) {
    const auto note = [&](int64_t step, std::string_view /*tag*/) { steps.push_back(step); };
    EXPECT_EQ(events::read_until(file, INT64_MAX, note), fs::file_size(file));
  }
  return steps;
}

// Does to a run that died 50 steps after its checkpoint all that a resume does to its logs.
int64_t bytes_read_by_a_resume_at(int64_t step) {
  const testing::TemporaryFolder run;
  const std::string start =
      R"({"kind":"event","step":0,"time":1,"event":"resume","from":"/a/checkpoints/b"})";
  const std::string kept = start + '\n' + training_lines(1, step);
  write_file(run / "metrics.jsonl", kept + training_lines(step + 1, step + 50) + "{\"ki", false);
  make_folder(checkpoint_folder(run.path(), step));
  const TensorBoard first_job(run.path(), step + 50);

  const int64_t before = *bytes_read_so_far();
  check_for_lost_checkpoints(run.path(), true);
  check_began_from(run.path(), "/a");
  MetricsFile(run.path()).rewind_to(step);
  const TensorBoard second_job(run.path(), step);
  const int64_t bytes = *bytes_read_so_far() - before;

  EXPECT_TRUE(read_file(run / "metrics.jsonl") == kept);
  EXPECT_EQ(read_file(run / "metrics.discarded.jsonl"), training_lines(step + 1, step + 50));
  const std::vector<int64_t> steps = steps_in_event_files(run.path());
  EXPECT_EQ(std::ssize(steps), step);
  EXPECT_EQ(steps.back(), step);
  return bytes;
}

TEST(Resuming, ReadsNoMoreOfALongLogThanOfAShortOne) {
  if (!bytes_read_so_far()) GTEST_SKIP() << "this kernel does not count a process's reads";
  const int64_t of_short_run = bytes_read_by_a_resume_at(2'000);
  EXPECT_GT(of_short_run, std::ssize(training_lines(1, 50)));
  EXPECT_LT(of_short_run, 400'000);
  EXPECT_LT(bytes_read_by_a_resume_at(40'000), of_short_run + 20'000);  // Each log has 10 MB.
}

TEST(Resuming, FindsItsPlaceInEventFilesAmongLargeRecordsAndTears) {
  const std::string picture = "\x89PNG" + std::string(50'000, '\0');
  EXPECT_TRUE(rc::check([&] {
    const testing::TemporaryFolder run;
    std::string records = events::opening_records({});
    for (int64_t step = 1; step <= 12; ++step) {
      records += events::scalars_record({0, step}, {{"loss", 1}});
      if (*rc::gen::arbitrary<bool>()) records += *events::media_record({0, step}, "a", picture);
    }
    records.resize(*rc::gen::resize(100, rc::gen::inRange<size_t>(0, records.size() + 1)));
    write_file(run / "events", records, false);
    const int64_t last = *rc::gen::resize(100, rc::gen::inRange<int64_t>(0, 14));
    const auto read_from = [&](uint64_t offset) {
      std::vector<int64_t> steps;
      const auto note = [&](int64_t step, std::string_view /*tag*/) { steps.push_back(step); };
      const uint64_t end = events::read_until(run / "events", last, note, offset);
      std::erase_if(steps, [newest = steps.empty() ? 0 : steps.back()](int64_t step) {
        return step < newest;
      });
      return std::pair(end, steps);
    };
    RC_ASSERT(read_from(events::find_last_steps(run / "events", last)) == read_from(0));
  }));
}

TEST(MetricsFile, ReadsTheSameLinesInEitherDirection) {
  EXPECT_TRUE(rc::check([](bool ends_with_newline) {
    const testing::TemporaryFolder run;
    const auto sizes = rc::gen::element<size_t>(0, 1, 100, 32'767, 32'768, 70'000);
    std::string text;
    for (const size_t size : *rc::gen::resize(8, rc::gen::container<std::vector<size_t>>(sizes)))
      text += std::string(size, 'x') + '\n';
    if (!ends_with_newline) text += "torn";
    write_file(run / "lines", text, false);
    std::vector<std::pair<uint64_t, std::string>> lines;
    const LineVisitor keep = [&](uint64_t offset, std::string_view line) {
      lines.emplace_back(offset, line);
      return true;
    };
    read_lines(run / "lines", 0, keep);
    const auto forward = std::exchange(lines, {});
    read_lines_backward(run / "lines", keep);
    std::ranges::reverse(lines);
    RC_ASSERT(lines == forward);
    std::string joined;
    for (const auto& [offset, line] : lines) joined += line;
    RC_ASSERT(joined == text);
  }));
}

TEST(MetricsFile, ATrainingLineReadsAsTheJsonLibraryReadsIt) {
  const testing::TemporaryFolder run;
  const auto name = rc::gen::element<std::string>("loss", "a\":1,\"b", "a,b}", "é", "\\", "", "x:");
  EXPECT_TRUE(rc::check([&](double real, int64_t whole, uint8_t torn) {
    fs::remove(run / "metrics.jsonl");
    const MetricFields fields = {
        {*name, real}, {*name, double{NAN}}, {*name, whole}, {"z", 1e-300}};
    MetricsFile(run.path()).append("train", whole, fields);
    const std::string text = read_file(run / "metrics.jsonl");
    append_to_file(run / "metrics.jsonl", text.substr(0, 1 + (torn % (text.size() - 1))) + text);
    std::vector<MetricLine> lines;
    read_metrics(run.path(), [&](const MetricLine& line) {
      lines.push_back(line);
      return true;
    });
    auto expected = nlohmann::ordered_json::parse(text);
    RC_ASSERT(lines.size() == size_t{1});
    RC_ASSERT(lines[0].step == whole && lines[0].time == expected["time"].get<double>());
    expected.erase("kind");
    expected.erase("time");
    RC_ASSERT(lines[0].fields.dump() == expected.dump());
  }));
}

TEST(MetricsFile, RewindingMendsATearAmongTheKeptLines) {
  const testing::TemporaryFolder run;
  std::string last = training_lines(3, 4);
  last.pop_back();
  write_file(run / "metrics.jsonl", training_lines(1, 1) + "{\"kind\":\"tr\n" + last, false);
  MetricsFile(run.path()).rewind_to(4);
  EXPECT_EQ(read_file(run / "metrics.jsonl"),
            training_lines(1, 1) + std::string(12, ' ') + training_lines(3, 4));
}

}  // namespace
}  // namespace lockstep
