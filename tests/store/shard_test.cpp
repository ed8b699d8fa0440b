#include "store/shard.h"

#include <c10/util/Half.h>
#include <rapidcheck.h>
#include <sys/resource.h>

#include <cmath>

#include "store/made_stores.h"
#include "store/numbers.h"
#include "store/shard_writer.h"
#include "store/store.h"
#include "support/files.h"

namespace lockstep::testing {
namespace {

std::vector<PackedItem> some_clips(int64_t count, int64_t length = 3000) {
  std::vector<PackedItem> clips;
  for (int64_t i = 0; i < count; ++i) {
    clips.push_back(ramp_clip(fmt::format("é/{:03}.wav", i), length + i, i));
  }
  return clips;
}

std::string as_text(std::span<const uint8_t> bytes) {
  return {bytes.begin(), bytes.end()};
}

int64_t entries_in(const fs::path& folder) {
  return std::distance(fs::directory_iterator(folder), fs::directory_iterator());
}

TEST(Shard, AnyRangeOfAnyItemReadsBack) {
  const TemporaryFolder folder;
  std::vector<PackedItem> clips = some_clips(7);
  clips.push_back(ramp_clip("longer than the writer's buffer.wav", 1'200'000));
  write_store(folder.path(), StoreKind::kAudio, clips, 3);
  for (const bool mapped : {false, true}) {
    const Store store(folder.path(), mapped);
    store.load_into_memory();
    ASSERT_EQ(store.size(), 8);
    std::vector<uint8_t> buffer;
    EXPECT_TRUE(rc::check([&] {
      const auto item = *rc::gen::resize(100, rc::gen::inRange(0, 8));
      const std::string& bytes = clips[item].bytes;
      const auto offset = *rc::gen::inRange<size_t>(0, bytes.size());
      const auto size = *rc::gen::inRange<size_t>(0, bytes.size() - offset + 1);
      RC_ASSERT(store.name(item) == clips[item].name);
      RC_ASSERT(std::ranges::equal(store.shape(item), clips[item].shape));
      RC_ASSERT(as_text(store.read(item, store.record(item), offset, size, buffer)) ==
                bytes.substr(offset, size));
    }));
    EXPECT_EQ(as_text(store.read(7, buffer)), clips[7].bytes);
    EXPECT_EQ(store.peak(1), 3001.0F / 32768);
  }
}

TEST(Shard, KeepsShapesOfAnyRankAndLabels) {
  const TemporaryFolder folder;
  write_store(folder.path(), StoreKind::kArray,
              {numbers_item<double>("scalar", Encoding::kFloat64, {}, {-2.5}, 4),
               numbers_item<uint8_t>("cube", Encoding::kUint8, {2, 1, 2}, {1, 2, 3, 4})});
  const Store store(folder.path());
  EXPECT_TRUE(store.shape(0).empty());
  EXPECT_TRUE(std::ranges::equal(store.shape(1), std::vector{2, 1, 2}));
  EXPECT_EQ(store.label(0), 4);
  EXPECT_EQ(store.label(1), kNoLabel);
  EXPECT_EQ(store.encoding(0), Encoding::kFloat64);
  const Moments& moments = store.manifest().moments.at(0);
  EXPECT_EQ(moments.mean(), 1.5);
  EXPECT_EQ(moments.min, -2.5);
  EXPECT_DOUBLE_EQ(moments.deviation(), std::sqrt(5.0));
}

TEST(Shard, BytesFollowFromContentsAndIdentityIgnoresShardSize) {
  const TemporaryFolder folder;
  const Manifest first = write_store(folder / "a", StoreKind::kAudio, some_clips(9), 4);
  write_store(folder / "b", StoreKind::kAudio, some_clips(9), 4);
  for (const auto& entry : fs::directory_iterator(folder / "a")) {
    EXPECT_TRUE(read_file(entry) == read_file(folder / "b" / entry.path().filename()));
  }
  EXPECT_EQ(write_store(folder / "c", StoreKind::kAudio, some_clips(9), 2).identity,
            first.identity);

  std::vector<PackedItem> changed = some_clips(9);
  changed[5].bytes[17] ^= 1;
  EXPECT_NE(write_store(folder / "d", StoreKind::kAudio, changed).identity, first.identity);
  changed = some_clips(9);
  std::swap(changed[0], changed[8]);
  EXPECT_NE(write_store(folder / "e", StoreKind::kAudio, changed).identity, first.identity);
}

TEST(Shard, ManifestCanBeRebuiltFromShards) {
  const TemporaryFolder folder;
  ShardWriter empty(folder / shard_name(0));
  ShardWriter full(folder / shard_name(1));
  PackedItem clip = ramp_clip("a.wav", 100);
  measure(clip, StoreKind::kAudio);
  full.add(clip);
  write_manifest(folder.path(),
                 make_manifest({empty.commit({{}, "one", {{"bad\xff.wav", "empty"}}, {{"x", 1}}}),
                                full.commit({{StoreKind::kAudio, 8000}, "two", {}, {{"x", 2}}})}));
  const std::string fresh = read_file(folder / kManifestName);
  write_manifest(folder.path(), make_manifest({read_shard_summary(folder / shard_name(0)),
                                               read_shard_summary(folder / shard_name(1))}));
  EXPECT_EQ(read_file(folder / kManifestName), fresh);

  const Store store(folder.path());
  EXPECT_EQ(store.size(), 1);
  EXPECT_EQ(store.manifest().settings.sample_rate, 8000);
  EXPECT_EQ(store.manifest().tallies.at("x"), 3);
  EXPECT_EQ(store.manifest().rejected.at(0).name, "bad\\xff.wav");
  EXPECT_EQ(store.manifest().shards.at(1).fingerprint, "two");
}

TEST(Shard, WriterLeavesNothingWithoutACommit) {
  const TemporaryFolder folder;
  ShardWriter(folder / shard_name(0)).add(ramp_clip("a.wav", 600'000));
  EXPECT_EQ(entries_in(folder.path()), 0);
}

TEST(Shard, AFlippedByteAnywhereIsFound) {
  const TemporaryFolder folder;
  const auto shard = write_store(folder.path(), StoreKind::kAudio, some_clips(2)).shards.at(0);
  verify_shard(folder.path(), shard);
  for (uint64_t offset = 0; offset < shard.file_size; ++offset) {
    const bool in_seal = offset >= ShardLayout::kSealStart && offset < ShardLayout::kBytesStart;
    if (!in_seal && offset % 23 != 0 && offset + 1 != shard.file_size) continue;
    flip_byte(folder / shard.file, offset);
    EXPECT_INPUT_ERROR(verify_shard(folder.path(), shard), "shard-00000.h5") << offset;
    flip_byte(folder / shard.file, offset);
  }
}

TEST(Shard, ReadingADamagedBlockNamesTheShard) {
  const TemporaryFolder folder;
  write_store(folder.path(), StoreKind::kAudio, some_clips(4, 10'000), 2);
  flip_byte(folder / shard_name(1), ShardLayout::kBytesStart + 9000);
  for (const bool mapped : {false, true}) {
    const Store store(folder.path(), mapped);
    std::vector<uint8_t> buffer;
    EXPECT_EQ(store.read(2, store.record(2), 0, 8192, buffer).size(), 8192);
    EXPECT_INPUT_ERROR(store.read(2, buffer), "shard-00001.h5 is damaged: block 2");
  }
}

TEST(Shard, AShardReplacedUnderAnOpenStoreIsNotMixedIn) {
  const TemporaryFolder folder;
  std::vector<PackedItem> clips = some_clips(1);
  write_store(folder.path(), StoreKind::kAudio, clips);
  const Store store(folder.path());
  std::swap(clips[0].bytes[10], clips[0].bytes[12]);
  write_store(folder.path(), StoreKind::kAudio, clips);
  std::vector<uint8_t> buffer;
  EXPECT_INPUT_ERROR(store.read(0, buffer), "shard-00000.h5");
}

// Reads every item of two stores of 40 shards under these limits of open files, in a process of its
// own since a hard limit cannot be raised again. The exit code is the number of shards left open.
void read_under_limit(const fs::path& folder, rlimit limit) {
  ::setrlimit(RLIMIT_NOFILE, &limit);
  const Store first(folder);
  const Store second(folder);
  const int64_t before = entries_in("/proc/self/fd");
  std::vector<uint8_t> buffer;
  for (int64_t i = 0; i < 160; ++i) {
    if ((i % 2 == 0 ? first : second).read(i / 2 % 40, buffer)[0] != i / 2 % 40) std::abort();
  }
  std::_Exit(static_cast<int>(entries_in("/proc/self/fd") - before));
}

TEST(Shard, OpenFilesAreBoundedByTheHardLimitOnly) {
  const TemporaryFolder folder;
  write_store(folder.path(), StoreKind::kAudio, some_clips(40, 10), 1);
  EXPECT_EXIT(read_under_limit(folder.path(), {64, 64}), ::testing::ExitedWithCode(32), "");
  EXPECT_EXIT(read_under_limit(folder.path(), {64, 256}), ::testing::ExitedWithCode(80), "");
}

TEST(StoreFolder, SaysWhatIsWrongWithIt) {
  const TemporaryFolder folder;
  const fs::path store = folder / "store";
  EXPECT_INPUT_ERROR(Store{store}, "there is no store at");
  make_folder(store);
  EXPECT_INPUT_ERROR(Store{store}, "is not a store");
  write_store(store, StoreKind::kAudio, some_clips(2), 1);
  EXPECT_INPUT_ERROR(Store{store / shard_name(0)}, "is a file");

  const std::string manifest = read_file(store / kManifestName);
  const auto open_with = [&](std::string_view from, std::string_view to) {
    write_file(store / kManifestName,
               std::string(manifest).replace(manifest.find(from), from.size(), to), false);
    const Store opened(store);
  };
  EXPECT_INPUT_ERROR(open_with("\"version\": 2", "\"version\": 7"), "format version 7");
  EXPECT_INPUT_ERROR(open_with("\"items\": 2", "\"items\": 3"), "manifest.json is damaged");
  EXPECT_INPUT_ERROR(open_with("\"shards\"", "\"shard\""), "manifest.json is damaged");
  EXPECT_INPUT_ERROR(open_with("{", ""), "manifest.json is damaged");
  EXPECT_INPUT_ERROR(open_with("shard-00001", "shard-00009"), "shard-00009.h5 is missing");
  fs::resize_file(store / shard_name(1), 5000);
  EXPECT_INPUT_ERROR(open_with("{", "{"), "shard-00001.h5 is damaged: it has 5000 bytes");
  fs::remove(store / kManifestName);
  EXPECT_INPUT_ERROR(Store{store}, "is unfinished");
}

TEST(StoredNumbers, EveryHalfConvertsAsLibTorchDoes) {
  for (uint32_t bits = 0; bits < 0x10000; ++bits) {
    const auto half = static_cast<uint16_t>(bits);
    const float expected = c10::Half(half, c10::Half::from_bits());
    float value = 0;
    convert_numbers(Encoding::kFloat16, &half, 1, &value, 1, 0);
    ASSERT_TRUE(value == expected || (std::isnan(value) && std::isnan(expected))) << bits;
  }
}

}  // namespace
}  // namespace lockstep::testing
