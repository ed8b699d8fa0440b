#include "tools/report.h"

#include <rapidcheck.h>

#include <algorithm>
#include <cmath>

#include "support/files.h"
#include "tools/comparison.h"
#include "tools/html.h"
#include "tools/report_curves.h"

namespace lockstep {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

constexpr std::string_view kComparedRecipe = R"(# The resolved recipe of a lockstep run.

run = { steps = 10, batch = 2, micro_batch = 2 }
networks.net = { type = "python", factory = "never.py:imported", code_folder = "/", args = { ARGUMENTS } }
[[phases]]
name = "p"
trains = ["net"]
optimizer = { OPTIMIZER }
injectors = [{ type = "generator", generator = "net", in = "x", out = "y" }]
losses = [{ type = "direct", key = "y" }]
)";

// Makes the folder of a run that died before its first step.
fs::path stillborn_run(const fs::path& run, const std::string& optimizer,
                       const std::string& arguments = "a = 1") {
  std::string recipe(kComparedRecipe);
  recipe.replace(recipe.find("ARGUMENTS"), 9, arguments);
  recipe.replace(recipe.find("OPTIMIZER"), 9, optimizer);
  make_folder(run);
  write_file(run / "recipe.toml", recipe, false);
  return run;
}

std::map<std::string, std::vector<std::string>> differences_of(const std::vector<fs::path>& runs) {
  std::map<std::string, std::vector<std::string>> cells;
  for (const auto& row : settings_section("", compare_runs(runs, false).differences).rows)
    cells[row.label] = row.cells;
  return cells;
}

TEST(Html, TextStaysText) {
  EXPECT_EQ(escape_html("<a b='c\">&é\x1b\xff"), "&#60;a b=&#39;c&#34;&#62;&#38;é\\x1b\\xff");
}

TEST(Html, DataUrisMatchTheVectorsOfRfc4648) {
  for (const auto& [bytes, digits] : {std::pair("", ""),
                                      {"f", "Zg=="},
                                      {"fo", "Zm8="},
                                      {"foobar", "Zm9vYmFy"},
                                      {"\xfb\xff\xfe", "+//+"}})
    EXPECT_EQ(data_uri("a/b", bytes), std::string("data:a/b;base64,") + digits);
}

TEST(ThinnedCurve, KeepsEverySpikeAndNanOfAMillionValues) {
  ThinnedCurve curve;
  for (int64_t step = 1; step <= 1'000'000; ++step) {
    const double usual = step == 123'457 ? 50 : (step == 700'001 ? -3 : 1);
    curve.add({step, step == 555'555 ? NAN : usual});
  }
  ASSERT_LE(curve.spans().size(), ThinnedCurve::kMostSpans);
  std::vector<std::pair<int64_t, double>> odd;
  for (const ThinnedCurve::Span& span : curve.spans()) {
    for (const CurvePoint& point : {span.lowest, span.highest}) {
      if (point.value != 1) odd.emplace_back(point.step, point.value);
    }
    EXPECT_EQ(span.non_finite, span.first_step <= 555'555 && 555'555 <= span.last_step ? 1 : 0);
  }
  EXPECT_EQ(odd, (decltype(odd){{123'457, 50}, {700'001, -3}}));
}

TEST(ThinnedCurve, EachSpanDescribesExactlyItsOwnValues) {
  EXPECT_TRUE(rc::check([](uint16_t seed) {
    const auto value_at = [&](int64_t step) {
      return (step + seed) % 97 == 0 ? NAN : std::sin(static_cast<double>(step * seed));
    };
    const int64_t count = *rc::gen::resize(100, rc::gen::inRange<int64_t>(0, 4500));
    ThinnedCurve curve;
    for (int64_t step = 0; step < count; ++step) curve.add({step, value_at(step)});
    int64_t step = 0;
    bool is_right = true;
    for (const ThinnedCurve::Span& span : curve.spans()) {
      is_right = is_right && span.first_step == step;
      double sum = 0;
      double highest = -INFINITY;
      for (; step <= span.last_step; ++step) {
        sum += std::isnan(value_at(step)) ? 0 : value_at(step);
        highest = std::fmax(highest, value_at(step));
      }
      is_right = is_right && span.highest.value == highest &&
                 std::abs((span.mean * static_cast<double>(span.finite)) - sum) < 1e-9;
    }
    RC_ASSERT(is_right && step == count);
  }));
}

TEST(Comparison, ADefaultEqualsItsValueWrittenOut) {
  const testing::TemporaryFolder runs;
  const auto a = stillborn_run(runs / "a", R"(type = "sgd", lr = 1.0)");
  const auto b = stillborn_run(runs / "b", R"(type = "sgd", lr = 1, momentum = 0.0)");
  const auto c = stillborn_run(runs / "c", R"(type = "sgd", lr = 1, momentum = 0.5)", "b = [1, 2]");
  EXPECT_TRUE(differences_of({a, b}).empty());
  EXPECT_EQ(differences_of({a, b, c}),
            (std::map<std::string, std::vector<std::string>>{
                {"networks.net.args.a", {"1", "1", ""}},
                {"networks.net.args.b", {"", "", "[1, 2]"}},
                {"phases.p.optimizer.momentum", {"0.0", "0.0", "0.5"}}}));
}

TEST(Comparison, TakesComponentsThatThisProgramLacks) {
  const testing::TemporaryFolder runs;
  const auto a = stillborn_run(runs / "a", R"(type = "sgd", lr = 1.0)");
  const auto b = stillborn_run(runs / "b", R"(type = "mine", lr = 1.0)");
  EXPECT_EQ(differences_of({a, b}), (std::map<std::string, std::vector<std::string>>{
                                        {"phases.p.optimizer.type", {R"("sgd")", R"("mine")"}}}));
}

TEST(Comparison, NamesRunsByWhatTellsThemApart) {
  const testing::TemporaryFolder runs;
  const auto a = stillborn_run(runs / "x/a/1/", R"(type = "sgd", lr = 1.0)");
  const auto b = stillborn_run(runs / "x/b/1", R"(type = "sgd", lr = 1.0)");
  const Comparison comparison = compare_runs({a, b}, false);
  EXPECT_EQ(comparison.runs[0].name, "a/1");
  EXPECT_EQ(comparison.runs[1].name, "b/1");
  EXPECT_INPUT_ERROR(compare_runs({a, runs / "x/b/../a/1"}, false), "are the same run");
  EXPECT_INPUT_ERROR(compare_runs({a, runs / "x"}, false), "is not the folder of a run");
  EXPECT_INPUT_ERROR(compare_runs({a, runs / "y"}, false), "does not exist");
}

TEST(Report, HasNoCredentialsAndReplacesOnlyAReport) {
  const testing::TemporaryFolder runs;
  const auto run = stillborn_run(runs / "a", R"(type = "sgd", lr = 1.0)",
                                 R"(from = ["s3://me:hun@ter@host/b@2?key=hunter", "x"])");
  const fs::path out = runs / "new/report.html";
  write_report({{run}, out});
  write_report({{run}, out});
  EXPECT_THAT(read_file(out), HasSubstr("s3://***@host/b@2?***"));
  EXPECT_THAT(read_file(out), Not(HasSubstr("hunter")));
  write_file(out, "<!DOCTYPE html>\n<p>mine");
  EXPECT_INPUT_ERROR(write_report({{run}, out}), "is not a report");
  EXPECT_EQ(read_file(out), "<!DOCTYPE html>\n<p>mine");
  EXPECT_INPUT_ERROR(write_report({{run}, run}), "is not a report");
  EXPECT_INPUT_ERROR(write_report({{run}, runs / "b.html", -1}), "--media-mb");
}

}  // namespace
}  // namespace lockstep
