#include "recipe/recipe.h"

#include "recipe/changes.h"
#include "recipe/flow.h"
#include "support/files.h"

namespace lockstep {
namespace {

constexpr const char* kBaseRecipe = R"([run]
steps = 200_000
batch = 4
micro_batch = 1
[data.x]
store = "store"
[networks.net]
type = "flowavenet"
width = 8
[[phases]]
name = "main"
trains = ["net"]
optimizer = { type = "adam", lr = 1, eps = 0.5 }
injectors = [{ type = "direct", in = "x", out = "y" }]
losses = [{ type = "direct", key = "y" }]
)";

class RecipeTest : public ::testing::Test {
 protected:
  void SetUp() override { write_file(folder_ / "base.toml", kBaseRecipe, false); }
  Recipe with(const std::vector<std::string>& overrides) {
    return load_recipe(folder_ / "base.toml", overrides);
  }
  Recipe extended(const std::string& text) {
    make_folder(folder_ / "sub");
    write_file(folder_ / "sub/child.toml", "extends = '../base.toml'\n" + text, false);
    return load_recipe(folder_ / "sub/child.toml");
  }
  std::vector<StepInfo> flow(const std::vector<std::string>& overrides) {
    return check_data_flow(with(overrides), {"x"}, true);
  }

  testing::TemporaryFolder folder_;
};

TEST_F(RecipeTest, PathsAreRelativeToWhereTheyWereWritten) {
  EXPECT_EQ(extended("").data.at("x").stores.at(0), folder_ / "store");
  EXPECT_EQ(extended("data.x.store = 'other'").data.at("x").stores.at(0), folder_ / "sub/other");
  EXPECT_EQ(with({"data.x.store=my store #2"}).data.at("x").stores.at(0),
            fs::current_path() / "my store #2");
}

TEST_F(RecipeTest, TablesMergeUnlessTheyHaveATypeAndPhasesMergeByName) {
  const auto optimizer = [](const Recipe& recipe) {
    return recipe.tree.find("phases")->as<Node::Array>()->at(0).find("optimizer")->text();
  };
  EXPECT_EQ(optimizer(extended("[[phases]]\nname = 'main'\noptimizer.lr = 2")),
            R"({ type = "adam", lr = 2.0, eps = 0.5 })");
  EXPECT_EQ(optimizer(extended("[[phases]]\nname = 'main'\noptimizer.type = 'adamw'")),
            R"({ type = "adamw" })");
  EXPECT_EQ(optimizer(with({"phases.main.optimizer.type=adamw"})),
            R"({ type = "adamw", lr = 1.0, eps = 0.5 })");
  EXPECT_EQ(extended("[[phases]]\nname = 'second'").phases.size(), 2U);
  EXPECT_EQ(with({"phases.main.losses.y.weight=-2"}).phases[0].losses[0].weight.at(0), -2);
}

TEST_F(RecipeTest, SharedTablesFillInWhatIsNotStated) {
  const Recipe recipe = extended(
      "shared.often.every = 7\nlog.use = 'often'\nvalidation = { use = 'often', every = 9 }");
  EXPECT_EQ(recipe.log.every, 7);
  EXPECT_EQ(recipe.validation.every, 9);
  EXPECT_INPUT_ERROR(extended("shared.often.every = 7"), "no table says use");
  EXPECT_INPUT_ERROR(extended("shared.often.every = 7\nlog.use = 'ofen'"), "did you mean 'often'?");
}

TEST_F(RecipeTest, AWindowsFileReadsTheSame) {
  std::string text = "\xef\xbb\xbf";
  for (const char c : std::string(kBaseRecipe)) text += c == '\n' ? "\r\n" : std::string(1, c);
  write_file(folder_ / "windows.toml", text, false);
  EXPECT_EQ(load_recipe(folder_ / "windows.toml").tree.text(), with({}).tree.text());
}

TEST_F(RecipeTest, ACycleOfExtendsIsNamed) {
  write_file(folder_ / "a.toml", "extends = 'b.toml'", false);
  write_file(folder_ / "b.toml", "\nextends = 'a.toml'", false);
  EXPECT_INPUT_ERROR(load_recipe(folder_ / "a.toml"),
                     "b.toml:2: extends: a cycle: a.toml extends b.toml extends a.toml");
}

TEST_F(RecipeTest, MistakesAreNamed) {
  const std::pair<const char*, const char*> cases[] = {
      {"phases.main.lr=0.1", "unknown key 'lr'"},
      {"phases.mian.clip_norm=1", "did you mean 'main'?"},
      {"run.batch", "must be written dotted.key=value"},
      {"run.micro_batch=3", "must be a multiple of run.micro_batch"},
      {"phases.main.trains=['nett']", "there is no network 'nett'"},
      {"networks.other.type=flowavenet", "no phase trains it, so it needs 'weights'"},
      {"phases.main.injectors.y.type=drect", "did you mean 'direct'?"},
      {"phases.main.losses=[{type='direct',key='y'},{type='direct',key='y'}]",
       "two are called 'y'"},
      {"phases=[{name='b',losses=[{type='direct',key='y'}]}]", "but no 'optimizer'"},
      {"phases.main={after=5,before=5}", "would never run"},
      {"phases.main.injectors=[{type='generator',generator='net',in='x',out='y',ema=true}]",
       "set networks.net.ema"}};
  for (const auto& [assignment, message] : cases) EXPECT_INPUT_ERROR(with({assignment}), message);
}

TEST(StepCondition, AfterIsInclusiveAndBeforeExclusive) {
  const auto condition = from_toml<StepCondition>("after = 2\nbefore = 6\nevery = 2");
  std::vector<int64_t> open;
  for (int64_t step = 0; step < 9; ++step) {
    if (condition.holds_at({step, true})) open.push_back(step);
  }
  EXPECT_THAT(open, ::testing::ElementsAre(2, 4));
  EXPECT_TRUE(condition.holds_at({3, false}));
  EXPECT_FALSE(from_toml<StepCondition>("train = true").holds_at({0, false}));
  EXPECT_FALSE(from_toml<StepCondition>("eval = true").holds_at({0, true}));
  EXPECT_TRUE(from_toml<StepCondition>("train = false").holds_at({0, false}));
}

TEST_F(RecipeTest, AMissingKeyIsFoundAtTheStepWhereItWouldStrike) {
  const std::string maker = "phases.main.injectors.y.";
  EXPECT_INPUT_ERROR(flow({maker + "before=100000"}),
                     "reads 'y', which nothing has made at step 100,000");
  EXPECT_INPUT_ERROR(flow({maker + "every=4", "phases.main.losses.y.every=6"}), "at step 6;");
  EXPECT_INPUT_ERROR(flow({maker + "train=true"}), "in validation");
  EXPECT_INPUT_ERROR(flow({maker + "out=x"}), "which is a data key");
  EXPECT_INPUT_ERROR(flow({"phases.main.losses.y={key='z',after=300000}"}), "at step 300,000");
  EXPECT_NO_THROW(flow({maker + "every=3", "phases.main.losses.y.every=6"}));
  EXPECT_NO_THROW(flow({maker + "before=200000"}));  // The run ends there.
}

TEST_F(RecipeTest, EachChangeHasItsOptionsClass) {
  const auto rule = [&](const std::string& assignment) {
    const auto changes = recipe_changes(with({}).tree, with({assignment}).tree);
    return changes.empty() ? OnResume::kInherit : changes[0].rule;
  };
  for (const char* free :
       {"run.steps=5", "log.every=3", "data.x.store=moved", "run.time_limit=4h"}) {
    EXPECT_EQ(rule(free), OnResume::kFree) << free;
  }
  for (const char* refused : {"run.seed=2", "run.batch=8", "networks.net.width=16"}) {
    EXPECT_EQ(rule(refused), OnResume::kRefuse) << refused;
  }
  for (const char* accepted :
       {"phases.main.optimizer.lr=3", "phases.main.losses.y.weight=2", "networks.net.ema=true"}) {
    EXPECT_EQ(rule(accepted), OnResume::kAccept) << accepted;
  }
  for (const char* same :
       {"run.seed=1", "phases.main.optimizer.lr=1.0", "phases.main.trains=net"}) {
    EXPECT_EQ(rule(same), OnResume::kInherit) << same;
  }
}

}  // namespace
}  // namespace lockstep
