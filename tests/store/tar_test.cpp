#include "store/made_tars.h"
#include "store/packed_stores.h"

namespace lockstep {
namespace {

using testing::ramp_wav;
using testing::tar_bytes;
using Tars = testing::PackTest;

TEST_F(Tars, SamplesGiveItemsLabelsAndFields) {
  put("source/a.tar", tar_bytes({{"./0.cls", "3\n"},
                                 {"./0.wav", ramp_wav(1)},
                                 {"./._0.wav", "x"},
                                 {"./0.txt", " one \n"},
                                 {"./0.json", R"({"n": 1.50, "txt": "j"})"},
                                 {"README.txt", "x"}}));
  // This is two tars end to end. In the first, a sample's members lie apart.
  put("source/b.tar",
      tar_bytes(
          {{"0.wav", ramp_wav(2)}, {"/../1.wav", "0.wav", '1'}, {"0.cls", "4"}, {"1.cls", "5"}}) +
          tar_bytes({{"0.wav", ramp_wav(3)}, {"0.cls", "6"}}));
  const Manifest made = pack({.shard_size = {.entries = 2}});
  EXPECT_EQ(labels(), (Texts{{"a.tar/0.wav", "3"},
                             {"b.tar/0.wav", "4"},
                             {"b.tar/1.wav", "5"},
                             {"b.tar/0.2.wav", "6"}}));
  EXPECT_THAT(made.settings.fields, ::testing::ElementsAre("txt", "n", "json_txt"));
  EXPECT_EQ(column("txt").at("a.tar/0.wav"), " one ");
  EXPECT_EQ(column("n").at("a.tar/0.wav"), "1.50");
  EXPECT_EQ(samples("b.tar/1.wav").at(0), 2);
  EXPECT_EQ(samples("b.tar/0.2.wav").at(0), 3);
  EXPECT_EQ(made.tallies.at("stray files"), 2);
}

TEST_F(Tars, BadSamplesAreRejectedByName) {
  put("source/a.tar", tar_bytes({{"0.wav", ramp_wav(1)},
                                 {"1.wav", "RIFF"},
                                 {"2.wav", "0.wav", '2'},
                                 {"3.wav", ramp_wav(1)},
                                 {"3.json", "{"},
                                 {"4.txt", ""},
                                 {"4.json", "{}"}}));
  std::vector<std::string> names;
  for (const Reject& reject : pack().rejected) names.push_back(reject.name);
  EXPECT_THAT(names,
              ::testing::ElementsAre("a.tar/1.wav", "a.tar/2.wav", "a.tar/3.wav", "a.tar/4"));
}

TEST_F(Tars, ATarThatIsCutAnywhereIsAnError) {
  const std::string whole = tar_bytes({{"0.wav", ramp_wav(1, 2000)}, {"1.wav", ramp_wav(2)}});
  for (size_t size = 0; size < whole.size() - 512; size += 256) {
    put("source/a.tar", whole.substr(0, size));
    EXPECT_INPUT_ERROR(pack(), "a.tar is truncated") << size;
  }
  put("source/a.tar", "\x1f\x8b\x08");
  EXPECT_INPUT_ERROR(pack(), "a.tar is compressed");
}

TEST_F(Tars, OneOfSeveralMembersIsChosenAndPairsWithTheOthers) {
  put("source/a.tar", tar_bytes({{"0.noisy.wav", ramp_wav(1)}, {"0.clean.wav", ramp_wav(2)}}));
  EXPECT_INPUT_ERROR(pack(), "--member noisy.wav");
  pack({.member = ".clean.wav"});
  EXPECT_EQ(samples("a.tar/0.wav").at(0), 2);
}

TEST_F(Tars, AnArchiveBesideLooseFilesStaysAStray) {
  put_clips({"source/0.wav"});
  put("source/download.tar.gz", "\x1f\x8b\x08");
  EXPECT_EQ(pack().items, 1);
  put("source/more.tar", tar_bytes({{"1.wav", ramp_wav(1)}}));
  EXPECT_INPUT_ERROR(pack(), "both tars");
}

}  // namespace
}  // namespace lockstep
