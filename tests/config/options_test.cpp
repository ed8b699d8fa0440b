#include "config/options.h"

#include <rapidcheck.h>

#include "support/files.h"

namespace lockstep {
namespace {

struct Sample {
  struct Inner {
    double rate = 0.5;
    void declare(Options& o) { o.add("rate", rate, "A share.").above(0).below(1); }
  };
  int64_t count = 1;
  double lr = 0.1;
  std::string mode = "min";
  std::optional<Duration> limit;
  std::vector<std::string> keys;
  Inner inner;

  void declare(Options& o) {
    o.add("count", count, "How many.").required().at_least(1);
    o.add("lr", lr, "The rate.");
    o.add("mode", mode, "Which.").one_of({"min", "max"});
    o.add("limit", limit, "How long.");
    o.add("keys", keys, "Names.");
    o.add("inner", inner, "More.");
  }
  void validate() const {
    if (count == 13) fail_option("count", "is unlucky");
  }
};

TEST(Options, ReadsValuesAndKeepsDefaults) {
  const auto sample = from_toml<Sample>("count = 1e3\nlr = 1\nlimit = '1h30m'\nkeys = 'a'");
  EXPECT_EQ(sample.count, 1000);
  EXPECT_EQ(sample.lr, 1.0);
  EXPECT_EQ(sample.limit->seconds, 5400);
  EXPECT_THAT(sample.keys, ::testing::ElementsAre("a"));
  EXPECT_EQ(sample.inner.rate, 0.5);
}

TEST(Options, NamesTheLineTheRuleAndTheValue) {
  const std::pair<const char*, const char*> cases[] = {
      {"count = 1\nlr = '1e-3'",
       "<text>:2: lr: must be a number, but is the string \"1e-3\"; write"},
      {"count = -2", "<text>:1: count: must be at least 1, but is -2"},
      {"count = 1.5", "must be a whole number, but is 1.5"},
      {"count = 1\nlr = nan", "<text>:2: lr: must be a finite number, but is nan"},
      {"count = 1\nmode = 'mix'", R"(must be one of "min", "max", but is "mix")"},
      {"count = 1\n[inner]\nrate = 1", "<text>:3: inner.rate: must be above 0 and below 1"},
      {"lr = 1", "'count' is missing"},
      {"\ncount = 13", "<text>:2: count: is unlucky"},
      {"count = 1\nlimit = '4 hours'", "is not a length of time"},
      {"count = ", "<text>:1: not valid TOML"}};
  for (const auto& [text, message] : cases) EXPECT_INPUT_ERROR(from_toml<Sample>(text), message);
}

TEST(Options, ReportsAllUnknownKeysAtOnceWithTheNearestNames) {
  const char* text = "cuont = 1\n[inner]\nrat = 0.1";
  EXPECT_INPUT_ERROR(from_toml<Sample>(text), "2 problems");
  EXPECT_INPUT_ERROR(from_toml<Sample>(text), ":1: unknown key 'cuont'; did you mean 'count'?");
  EXPECT_INPUT_ERROR(from_toml<Sample>(text), ":3: inner: unknown key 'rat'; did you mean 'rate'?");
}

TEST(Node, WhatIsWrittenReadsBack) {
  EXPECT_TRUE(rc::check([](int64_t integer, double number) {
    const auto text = *rc::gen::container<std::string>(rc::gen::inRange<char>(0, 127));
    Node inner;
    inner.set(text, Node(text));
    Node root;
    root.set("integer", Node(integer));
    root.set("number", Node(number));
    root.set("table", Node(Node::Table{{"inner", inner}}));
    root.set("list",
             Node(Node::Array{inner, Node(Node::Table{{"more", Node(Node::Array{inner})}})}));
    RC_ASSERT(parse_toml(to_toml(root)).text() == root.text());
  }));
}

}  // namespace
}  // namespace lockstep
