#include <rapidcheck/gtest.h>

#include "pipeline/injector_rig.h"

namespace lockstep::testing {
namespace {

using ::testing::ElementsAre;

State spelt(const std::string& options, const Values& texts, const Context& context = {}) {
  State state = state_holding({{"my_speech_text", texts}});
  state.set_host_copy("my_speech_text", {}, "my_speech_text");
  return inject("type = 'characters', in = 'my_speech_text', out = 'ids', " + options, state,
                context);
}

std::vector<std::string> strings_of(const Value& value) {
  std::vector<std::string> texts;
  for (const Value& text : value.list()) texts.push_back(text.string());
  return texts;
}

std::vector<std::string> decoded(const std::string& options, const State& state) {
  const std::string table = "type = 'ctc_decode', in = 'x', out = 'y', " + options;
  return strings_of(inject(table, state, {.training = false}).at("y"));
}

TEST(Characters, NumbersFromOneAndPadsWithTheBlank) {
  const State state = spelt("alphabet = 'ab 語😀'", {"ba", "", "😀 語a"});
  EXPECT_THAT(elements(state.tensor("ids")), ElementsAre(2, 1, 0, 0, 0, 0, 0, 0, 5, 3, 4, 1));
  EXPECT_THAT(elements(state.tensor("ids_length")), ElementsAre(2, 0, 4));
  EXPECT_EQ(state.padding("ids").count(state.tensor("ids")).known, 6);
  EXPECT_EQ(spelt("alphabet = 'a'", {"", ""}).tensor("ids").sizes(), at::IntArrayRef({2, 1}));
}

TEST(Characters, AnAccentMatchesHoweverItWasSaved) {
  for (const std::string alphabet : {"e\u00e9", "ee\u0301"}) {
    const State state = spelt("alphabet = '" + alphabet + "'", {"\u00e9e", "e\u0301e"});
    EXPECT_THAT(elements(state.tensor("ids")), ElementsAre(2, 1, 2, 1));
  }
}

TEST(Characters, LowersAndLeavesOut) {
  const State state =
      spelt("alphabet = 'aé', lowercase = true, ignore = ',!', out_text = 'text'", {"A,É!", "a"});
  EXPECT_THAT(strings_of(state.at("text")), ElementsAre("aé", "a"));
  EXPECT_THAT(elements(state.tensor("ids_length")), ElementsAre(2, 1));
}

TEST(Characters, NamesAnUnknownCharacterAndItsItem) {
  const std::vector<std::string> items = {"my: 0.png", "my: 1.png", "my_speech: 0.wav",
                                          "my_speech: 1.wav"};
  EXPECT_INPUT_ERROR(
      spelt("alphabet = 'ab'", {"a", "a\u00a0b"}, {.items = items}),
      "(U+00A0), which is not in the alphabet, in \"a\u00a0b\" (for my_speech: 1.wav)");
  EXPECT_INPUT_ERROR(spelt("alphabet = 'ab'", {"B"}), "set lowercase = true");
  EXPECT_INPUT_ERROR(spelt("alphabet = 'ab'", {std::string("a\0b", 3)}), "U+0000");
  EXPECT_INPUT_ERROR(spelt("alphabet = 'ab'", {"a\xff"}), "is not UTF-8");
  EXPECT_INPUT_ERROR(spelt("alphabet = 'aba'", {"a"}), "holds 'a' (U+0061) twice");
  EXPECT_INPUT_ERROR(spelt("alphabet = 'ab', ignore = 'b'", {"a"}), "which is in the alphabet");
}

TEST(CtcDecode, MergesRepeatsDropsBlanksAndStopsAtEachLength) {
  const at::Tensor best = at::tensor({1, 1, 0, 1, 2, 2, 0, 2, 2, 1, 1, 1}, at::kLong).view({2, 6});
  const at::Tensor scores = at::one_hot(best, 3).to(at::kFloat);
  State state = state_holding({{"x", scores}});
  EXPECT_THAT(decoded("alphabet = 'aé'", state), ElementsAre("aaé", "éa"));
  state.set_padding("x", {1, at::tensor({6, 3}), 6});
  EXPECT_THAT(decoded("alphabet = 'aé'", state), ElementsAre("aaé", "é"));
  EXPECT_INPUT_ERROR(decoded("alphabet = 'abcde', class_dim = 1", state), "set class_dim = 2");
  EXPECT_INPUT_ERROR(decoded("alphabet = 'a'", state), "scores 3 classes");
  EXPECT_INPUT_ERROR(inject("type = 'ctc_decode', in = 'x', out = 'y', alphabet = 'ab'", state),
                     "set eval = true");
  state = state_holding({{"x", scores.mT()}, {"x_length", at::tensor({2, 0}, at::kLong)}});
  EXPECT_THAT(decoded("alphabet = 'aé', class_dim = 1", state), ElementsAre("a", ""));
}

RC_GTEST_PROP(CtcDecode, UndoesCharacters, ()) {
  const auto letter = rc::gen::element<std::string>("a", " ", "é", "語", "😀");
  std::string text;
  for (const auto& one : *rc::gen::container<std::vector<std::string>>(letter)) text += one;
  const std::string alphabet = "alphabet = 'a é語😀'";
  const at::Tensor ids = spelt(alphabet, {text}).tensor("ids");
  const at::Tensor path = at::stack({ids, ids, ids * 0}, 2).flatten(1);
  RC_ASSERT(decoded(alphabet, state_holding({{"x", at::one_hot(path, 6) * 1.0}})).front() == text);
}

}  // namespace
}  // namespace lockstep::testing
