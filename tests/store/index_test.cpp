#include <gmock/gmock.h>
#include <rapidcheck.h>

#include <fstream>
#include <set>

#include "store/made_stores.h"
#include "store/store.h"
#include "support/files.h"

namespace lockstep::testing {
namespace {

using ::testing::ElementsAre;

std::vector<PackedItem> named_clips(int64_t first, int64_t count) {
  std::vector<PackedItem> clips;
  for (int64_t i = first; i < first + count; ++i) {
    clips.push_back(ramp_clip(fmt::format("{}.wav", i), 1 + (i * 37 % 11), i));
    clips.back().label = i % 3;
    clips.back().fields = {std::string(i % 7 * 900, 't'), fmt::to_string(i)};
  }
  return clips;
}

int64_t bytes_read_so_far() {
  std::string word;
  int64_t bytes = 0;
  std::ifstream("/proc/self/io") >> word >> bytes;
  return bytes;
}

TEST(ItemSet, AgreesWithASortedList) {
  EXPECT_TRUE(rc::check([] {
    const auto total = *rc::gen::inRange<int64_t>(1, 5000);
    const auto some = rc::gen::container<std::vector<int64_t>>(rc::gen::inRange<int64_t>(0, total));
    const std::vector<int64_t> chosen = *some;
    const std::vector<int64_t> removed = *some;
    const bool from_all = *rc::gen::arbitrary<bool>();
    std::set<int64_t> expected(chosen.begin(), chosen.end());
    for (int64_t item = 0; from_all && item < total; ++item) expected.insert(item);
    for (const int64_t item : removed) expected.erase(item);
    const ItemSet set = (from_all ? ItemSet::all(total) : ItemSet::of(total, chosen))
                            .without(ItemSet::of(total, removed));
    std::vector<int64_t> listed;
    set.for_each([&](int64_t item) { listed.push_back(item); });
    RC_ASSERT(std::ranges::equal(listed, expected) && set.size() == std::ssize(listed));
    RC_ASSERT(set.count_below(total) == set.size());
    for (int64_t place = 0; place < set.size(); place += 1 + (place / 50)) {
      RC_ASSERT(set[place] == listed[place] && set.count_below(listed[place]) == place);
      RC_ASSERT(set.contains(listed[place]));
    }
    for (const int64_t item : removed) RC_ASSERT(!set.contains(item));
  }));
}

TEST(StoreIndex, GivesBackNamesAndFieldsAcrossBlocks) {
  const TemporaryFolder folder;
  const std::vector<PackedItem> clips = named_clips(0, 300);
  write_store(folder.path(), StoreKind::kAudio, clips, 130, {}, {"text", "score"});
  for (const bool mapped : {false, true}) {
    const Store store(folder.path(), mapped);
    for (int64_t item = 299; item >= 0; --item) {
      EXPECT_EQ(store.name(item), clips[item].name);
      EXPECT_EQ(store.fields(item), clips[item].fields);
      EXPECT_EQ(store.shape(item), clips[item].shape);
    }
    EXPECT_FALSE(store.has_only_numbers(0, 0));
    EXPECT_TRUE(store.has_only_numbers(0, 1));
  }
}

TEST(StoreIndex, RunsOfRecordsAcrossBlocksAndShardsAreThoseOfTheirItems) {
  const TemporaryFolder folder;
  const std::vector<PackedItem> clips = named_clips(0, 300);
  write_store(folder.path(), StoreKind::kAudio, clips, 130, {}, {"text", "score"});
  const Store store(folder.path());
  EXPECT_TRUE(rc::check([&] {
    std::vector<int64_t> items;
    for (int runs = *rc::gen::inRange(0, 6); runs > 0; --runs) {
      const int64_t first = *rc::gen::resize(100, rc::gen::inRange<int64_t>(0, 300));
      const int64_t end = *rc::gen::inRange<int64_t>(first + 1, 301);
      for (int64_t item = first; item < end; ++item) items.push_back(item);
    }
    const std::vector<ItemRecord> records = store.records(items);
    RC_ASSERT(records.size() == items.size());
    for (size_t i = 0; i < items.size(); ++i) {
      const PackedItem& clip = clips[items[i]];
      RC_ASSERT(records[i].label == clip.label &&
                std::ranges::equal(records[i].shape(), clip.shape));
      RC_ASSERT(store.texts(items[i], records[i]).front() == clip.name);
    }
  }));
}

TEST(StoreIndex, OpeningReadsNoRecord) {
  const TemporaryFolder folder;
  std::vector<PackedItem> rows(20'000, ramp_clip("a name of some length.wav", 1));
  write_store(folder.path(), StoreKind::kAudio, rows, rows.size());
  const int64_t before = bytes_read_so_far();
  if (before == 0) GTEST_SKIP() << "this kernel does not count a process's reads";
  const Store store(folder.path());
  EXPECT_EQ(store.extremes(ItemSet::all(store.size())).size(), 1);
  EXPECT_EQ(store.name(12'345), rows[0].name);
  EXPECT_LT(bytes_read_so_far() - before, 20'000);
}

TEST(StoreIndex, ADamagedRecordNamesItsShard) {
  const TemporaryFolder folder;
  const auto shard =
      write_store(folder.path(), StoreKind::kAudio, {ramp_clip("a", 5000)}).shards[0];
  flip_byte(folder / shard.file, ShardLayout::kBytesStart + shard.index->item_bytes + 16);
  EXPECT_INPUT_ERROR(Store(folder.path()).label(0), "shard-00000.h5 is damaged: block 2");
}

TEST(StoreIndex, ExtremesAreThoseOfTheChosenItems) {
  const TemporaryFolder folder;
  const std::vector<PackedItem> clips = named_clips(0, 40);
  write_store(folder.path(), StoreKind::kAudio, clips, 9, {}, {"text", "score"});
  const Store store(folder.path());
  EXPECT_TRUE(rc::check([&] {
    const auto removed =
        *rc::gen::container<std::vector<int64_t>>(rc::gen::inRange<int64_t>(0, 39));
    const ItemSet items = ItemSet::all(40).without(ItemSet::of(40, removed));
    std::set<int64_t> lengths;
    items.for_each([&](int64_t item) { lengths.insert(clips[item].shape[1]); });
    std::set<int64_t> found;
    for (const ItemForm& form : store.extremes(items)) {
      RC_ASSERT(items.contains(form.item) && form.shape == clips[form.item].shape);
      found.insert(form.shape[1]);
    }
    RC_ASSERT(*found.begin() == *lengths.begin() && *found.rbegin() == *lengths.rbegin());
  }));
}

TEST(StoreEditions, OpenAsTheyWereBeforeAnAppend) {
  const TemporaryFolder folder;
  const std::vector<std::string> fields = {"text", "score"};
  const Manifest first =
      write_store(folder.path(), StoreKind::kAudio, named_clips(0, 5), 2, {"b", "c", "d"}, fields);
  const Manifest second = append_to_store(folder.path(), named_clips(5, 3), {"b", "c", "d", "a"});
  const Manifest third = append_to_store(folder.path(), named_clips(8, 1));
  for (const Manifest& edition : {first, second, third}) {
    const Store store({folder.path()}, {.editions = std::vector{edition.identity}});
    EXPECT_EQ(store.identity(), edition.identity);
    EXPECT_EQ(store.size(), edition.items);
    EXPECT_EQ(store.settings().label_names, edition.settings.label_names);
    EXPECT_EQ(store.parts()[0].appended, 9 - edition.items);
  }
  EXPECT_EQ(Store({folder.path()}, {.editions = std::vector<std::string>()}).size(), 5);
  std::vector<ShardSummary> shards;
  for (const auto& shard : third.shards) shards.push_back(read_shard_summary(folder / shard.file));
  EXPECT_EQ(remake_manifest(shards, third.editions).identity, third.identity);
  EXPECT_INPUT_ERROR(append_to_store(folder.path(), named_clips(9, 1), {"a", "b", "c", "d"}),
                     "differ");
}

TEST(StoreParts, JoinTheirLabelsByName) {
  const TemporaryFolder folder;
  write_store(folder / "a", StoreKind::kAudio, named_clips(0, 2), 9, {"cafe\xcc\x81", "dog"},
              {"x", "y"});
  write_store(folder / "b", StoreKind::kAudio, named_clips(0, 2), 9, {"ant", "caf\xc3\xa9"},
              {"x", "y"});
  write_store(folder / "bare", StoreKind::kAudio, named_clips(0, 2), 9, {}, {"x", "y"});
  const Store store({folder / "a", folder / "b"}, {});
  EXPECT_THAT(store.settings().label_names, ElementsAre("ant", "caf\xc3\xa9", "dog"));
  EXPECT_THAT((std::vector{store.label(0), store.label(1), store.label(2), store.label(3)}),
              ElementsAre(1, 2, 0, 1));
  EXPECT_EQ(store.folder_of(2), folder / "b");
  EXPECT_INPUT_ERROR(Store({folder / "a", folder / "bare"}, {}), "bare numbers");
}

}  // namespace
}  // namespace lockstep::testing
