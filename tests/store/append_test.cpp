#include "media/array.h"
#include "store/packed_stores.h"
#include "store/shard.h"

namespace lockstep {
namespace {

class Append : public testing::PackTest {
 protected:
  static constexpr ShardSize kOneEach{.entries = 1};

  void SetUp() override {
    PackTest::SetUp();
    put_clips({"source/cat/a.wav", "source/dog/b.wav", "more/ant/c.wav", "more/dog/d.wav"});
    first_ = pack_first();
  }
  Manifest pack_first(bool overwrite = false) const {
    return pack({.labels = "folders", .shard_size = kOneEach, .overwrite = overwrite});
  }
  Manifest append(PackArguments given = {}, const PackGroup& group = {}) const {
    if (given.options.source.empty()) given.options.source = "more";
    given.options.append = true;
    given.options.shard_size = kOneEach;
    return pack(given, group);
  }
  Texts files() const {
    Texts bytes;
    for (const auto& entry : fs::directory_iterator(path("store"))) {
      bytes[entry.path().filename()] = entry.is_directory() ? "" : read_file(entry);
    }
    return bytes;
  }

  Manifest first_;
};

TEST_F(Append, AddsOnceAndTouchesNoOldShard) {
  const auto written = fs::last_write_time(path("store/shard-00001.h5"));
  const Manifest made = append();
  EXPECT_EQ(
      labels(),
      (Texts{
          {"ant/c.wav", "ant"}, {"cat/a.wav", "cat"}, {"dog/b.wav", "dog"}, {"dog/d.wav", "dog"}}));
  EXPECT_THAT(made.settings.label_names, ::testing::ElementsAre("cat", "dog", "ant"));
  EXPECT_EQ(made.editions.at(0).identity, first_.identity);
  EXPECT_EQ(fs::last_write_time(path("store/shard-00001.h5")), written);
  const Texts before = files();
  append();
  append({{.source = "source"}});
  EXPECT_EQ(files(), before);
}

TEST_F(Append, TakesOnlyWhatIsNewInAFolderThatGrew) {
  put_clips({"source/cat/a2.wav"});
  put("source/cat/bad.wav", "RIFF");
  for (int i = 0; i < 2; ++i) {
    const Manifest made = append({{.source = "source"}});
    EXPECT_EQ(std::tuple(made.items, made.rejected.size(), made.editions.size()),
              std::tuple(3, 1U, 1U));
  }
  put_clips({"source/cat/bad.wav"});
  const Manifest mended = append({{.source = "source"}});
  EXPECT_EQ(std::pair(mended.items, mended.rejected.size()), (std::pair<int64_t, size_t>(4, 0)));
}

TEST_F(Append, WhatDoesNotFitIsRefusedAndChangesNothing) {
  EXPECT_INPUT_ERROR(append({.sample_rate = 16000}), "--sample-rate is 16000");
  EXPECT_INPUT_ERROR(append({.channels = 2}), "--channels is 2");
  EXPECT_INPUT_ERROR(append({{.kind = StoreKind::kImage}}), "cannot be added");
  EXPECT_INPUT_ERROR(append({{.overwrite = true}}), "leave out --overwrite");
  EXPECT_INPUT_ERROR(append({{.store = "nowhere"}}), "there is no store");
  EXPECT_INPUT_ERROR(append({{.metadata = put("t.csv", "file,text\nc,x\n")}}), "has no fields");
  EXPECT_INPUT_ERROR(append({{.labels = put("t.csv", "c,1\nd,2\n")}}), "are names");
  EXPECT_INPUT_ERROR(append({{.labels = put("t.csv", "c,Cat\nd,dog\n")}}), "letter case");
  EXPECT_INPUT_ERROR(append({{.source = "source", .labels = put("t.csv", "a,dog\nb,dog\n")}}),
                     "cat/a.wav already, and its label differs");
  put_clips({"other/cat/a.wav", "other/cat/new.wav"});
  EXPECT_INPUT_ERROR(append({{.source = "other"}}), "cat/a.wav already, and its content differs");
  put("more/ant/c.wav", testing::ramp_wav(0, 80, 16000));
  EXPECT_INPUT_ERROR(append(), "give --sample-rate 8000");
  EXPECT_EQ(read_manifest(path("store")).identity, first_.identity);
  EXPECT_EQ(append({.sample_rate = 8000}).items, 4);
}

TEST_F(Append, AnInterruptedOneLeavesTheStoreWholeAndIsResumed) {
  int batches = 0;
  const PackGroup stopping{.check_interrupt = [&] {
    if (++batches == 2) fail("stop");
  }};
  EXPECT_THROW(append({}, stopping), Error);
  EXPECT_EQ(labels().size(), 2U);
  batches = 2;
  EXPECT_EQ(append({}, stopping).items, 4);
  EXPECT_EQ(batches, 3);

  // A kill just before the manifest's rename leaves the new shards and their note in place.
  const Texts whole = files();
  write_manifest(path("store"), first_);
  append();
  EXPECT_EQ(files(), whole);
  write_manifest(path("store"), first_);
  put_clips({"other/cat/e.wav"});
  EXPECT_EQ(append({{.source = "other"}}).items, 3);
  EXPECT_TRUE(labels().contains("cat/e.wav"));
}

TEST_F(Append, TheTasksOfAnArrayMakeTheSameStore) {
  fs::copy(path("store"), path("alone"));
  append({{.store = "alone"}});
  const auto task = [&](int64_t rank) {
    return append({}, {.rank = rank, .size = 3, .independent = true});
  };
  EXPECT_EQ(task(1).items, 2);
  EXPECT_EQ(task(0).items, 4);
  EXPECT_EQ(task(2).items, 4);
  EXPECT_EQ(read_file(path("store/manifest.json")), read_file(path("alone/manifest.json")));
}

TEST_F(Append, AnArrayThatMeetsUnfinishedWorkIsToldToRemoveIt) {
  const auto task = [&](int64_t rank) {
    return append({}, {.rank = rank, .size = 2, .independent = true});
  };
  task(0);
  put_clips({"more/ant/e.wav"});
  EXPECT_INPUT_ERROR(task(0), "remove that folder");
  fs::remove_all(path("store/.append"));
  task(0);
  EXPECT_EQ(task(1).items, 5);
}

TEST_F(Append, NoPlainPackOrRepairDropsWhatWasAdded) {
  append();
  const Texts whole = files();
  pack_first(/*overwrite=*/true);
  EXPECT_EQ(files(), whole);
  for (const char* lost : {"store/shard-00000.h5", "store/manifest.json"}) {
    fs::remove(path(lost));
    pack_first();
    EXPECT_EQ(files(), whole) << lost;
  }
  put("store/shard-00003.h5", "damaged");
  EXPECT_INPUT_ERROR(pack_first(), "`pack --append` that added it");
  EXPECT_INPUT_ERROR(append({{.source = "source"}}), "shard-00003.h5 is missing or damaged");
  append();
  EXPECT_EQ(files(), whole);
  put_clips({"source/cat/e.wav"});
  EXPECT_INPUT_ERROR(pack_first(/*overwrite=*/true), "would drop the items");
  EXPECT_EQ(files(), whole);
}

TEST_F(Append, RowsOfAnotherArrayAreNamedAfterTheAppend) {
  const auto add = [&](const std::string& name, const std::string& rows, const std::string& table) {
    put(name, encode_npy({ElementType::kUInt8, {std::ssize(rows), 1}, rows}));
    pack({.kind = StoreKind::kArray,
          .source = name,
          .metadata = put("t.csv", table),
          .append = fs::exists(path("store"))});
  };
  fs::remove_all(path("store"));
  add("x.npy", "a", "u,v\n1,2\n");
  add("x.npy", "ab", "u,v\n1,2\n3,4\n");
  for (int i = 0; i < 2; ++i) add("y.npy", "c", "v,u\n6,5\n");
  EXPECT_EQ(column("v"), (Texts{{"0", "2"}, {"1", "4"}, {"added-2/0", "6"}}));
  EXPECT_INPUT_ERROR(add("y.npy", "c", "v,u\n7,5\n"), "its field v differs");
  add("grown.npy", "cd", "u,v\n5,6\n7,8\n");
  const Texts whole = {{"0", "2"}, {"1", "4"}, {"added-2/0", "6"}, {"added-2/1", "8"}};
  EXPECT_EQ(column("v"), whole);
  EXPECT_INPUT_ERROR(add("all.npy", "abcde", "u,v\n1,2\n3,4\n5,6\n7,8\n9,9\n"),
                     "begin with added-2/0");
  EXPECT_EQ(column("v"), whole);
}

TEST_F(Append, AStoreOfTheFirstFormatGrows) {
  fs::remove_all(path("store"));
  fs::copy(testing::source_folder() / "tests/fixtures/version-1/audio", path("store"));
  const Manifest old = read_manifest(path("store"));
  const std::string shard = read_file(path("store/shard-00000.h5"));
  put("new/n.wav", testing::ramp_wav(9, 40, old.settings.sample_rate));
  PackArguments given{{.source = "new"}};
  if (Store(path("store")).has_labels()) {
    const std::vector<std::string>& names = old.settings.label_names;
    given.options.labels = put("t.csv", "n.wav," + (names.empty() ? "0" : names[0]));
  }
  const Manifest made = append(given);
  EXPECT_EQ(made.items, old.items + 1);
  EXPECT_EQ(samples("n.wav").at(0), 9);
  EXPECT_EQ(read_file(path("store/shard-00000.h5")), shard);
  for (const Manifest::Shard& each : made.shards) verify_shard(path("store"), each);
}

}  // namespace
}  // namespace lockstep
