// The limits of docs/robustness.md, and what the user is told of the inputs that once got past
// them.
#include <cmath>

#include "core/json.h"
#include "core/safetensors_header.h"
#include "core/text.h"
#include "fuzz/manifests.h"
#include "fuzz/target.h"
#include "media/array.h"
#include "recipe/overrides.h"
#include "run/checkpoints.h"
#include "store/shard_writer.h"
#include "store/store.h"
#include "store/table/csv.h"
#include "store/table/table.h"
#include "support/files.h"

namespace lockstep::fuzz {
namespace {

std::string nested_lists(size_t depth) {
  return repeated("[", depth) + "1" + repeated("]", depth);
}

std::string edited(std::string text, std::string_view from, std::string_view to) {
  return text.replace(text.find(from), from.size(), to);  // Throws if it is not there.
}

// It takes no room on the disk.
fs::path hollow_file(const std::string& name, uint64_t size) {
  fs::path file = scratch_file(name, "");
  fs::resize_file(file, size);
  return file;
}

TEST(JsonLimits, DepthCountsBracketsOutsideStrings) {
  EXPECT_FALSE(json_nests_too_deeply(nested_lists(5)));
  EXPECT_TRUE(json_nests_too_deeply(nested_lists(6)));
  EXPECT_FALSE(json_nests_too_deeply(R"(["\"[[[[[[", {}, {}, {}, {}, {}, {}])"));
  EXPECT_TRUE(json_nests_too_deeply(R"(["\\", )" + nested_lists(5) + "]"));
}

TEST(JsonLimits, EveryReaderRefusesDepth) {
  const std::string deep = R"({"kind":)" + nested_lists(100'000) + R"(,"a":1})";
  EXPECT_INPUT_ERROR(SafetensorsHeader::parse(deep, 0), "nests too deeply");
  EXPECT_INPUT_ERROR(Checkpoint::from_manifest(deep, {}), "manifest.json nests too deeply");
  scratch_file("manifest.json", deep);
  EXPECT_INPUT_ERROR(read_manifest(scratch_folder()), "is damaged (it nests too deeply)");
  EXPECT_THROW(parse_shard_summary(deep), Error);
}

TEST(SizeLimits, HugeFilesAreRefusedUnread) {
  hollow_file("manifest.json", 1'000'000'001);
  EXPECT_INPUT_ERROR(read_manifest(scratch_folder()), "more than 1.0 GB");
  EXPECT_INPUT_ERROR(read_text_file(hollow_file("labels", 2'000'000'001)), "more than 2.0 GB");
}

TEST(SizeLimits, HugeTextsAreRefusedUnparsed) {
  // NOLINTBEGIN(bugprone-string-constructor)
  EXPECT_INPUT_ERROR(parse_toml(std::string(10'000'001, ' ')), "more than 10 MB");
  EXPECT_INPUT_ERROR(Checkpoint::from_manifest(std::string(100'000'001, ' '), {}),
                     "more than 100.0 MB");
  // NOLINTEND(bugprone-string-constructor)
}

TEST(SizeLimits, AnNpyHeaderHasAMegabyte) {
  const fs::path file =
      scratch_file("array", "\x93NUMPY" + little(1, {2, 0}) + little(4, {(1U << 20U) + 1}));
  EXPECT_INPUT_ERROR(read_array(file), "its header has 1048577 bytes");
}

TEST(ShapeLimits, HoldForSafetensorsAndNpy) {
  const auto header = [](const std::vector<int64_t>& shape) {
    return SafetensorsHeader{{{"w", {"U8", shape, 0, 0}}}, {}}.to_json();
  };
  const auto npy = [](const std::vector<int64_t>& shape) {
    return scratch_file("array", encode_npy({ElementType::kUInt8, shape, ""}));
  };
  const std::vector<int64_t> most(32);
  const std::vector<int64_t> too_many(33);
  const std::vector<int64_t> empty_but_vast = {0, int64_t{1} << 32, int64_t{1} << 32};
  EXPECT_EQ(SafetensorsHeader::parse(header(most), 0).tensors.at("w").shape, most);
  EXPECT_INPUT_ERROR(SafetensorsHeader::parse(header(too_many), 0), "more than 32 axes");
  EXPECT_INPUT_ERROR(SafetensorsHeader::parse(header(empty_but_vast), 0), "impossibly large");
  EXPECT_EQ(read_array(npy(most)).shape, most);
  EXPECT_INPUT_ERROR(read_array(npy(too_many)), "the shape in its header");
  EXPECT_INPUT_ERROR(read_array(npy(empty_but_vast)), "no array has the shape");
}

TEST(CheckpointManifest, TellsADamagedVersionFromANewerOne) {
  const std::string sound = Checkpoint().manifest();
  for (const std::string key : {"\"version\": ", "\"random_version\": "}) {
    const std::string damaged = edited(sound, key, key + "9");
    EXPECT_INPUT_ERROR(Checkpoint::from_manifest(damaged, {}), "does not match its checksum");
    EXPECT_THROW(Checkpoint::from_manifest(with_fresh_checksum(damaged), {}), NewerCheckpoint);
    // A later format may keep its checksum in another way.
    EXPECT_THROW(Checkpoint::from_manifest(edited(damaged, "xxh3", "sha"), {}), NewerCheckpoint);
  }
}

TEST(CheckpointManifest, ResumingPassesOverADamagedVersion) {
  const testing::TemporaryFolder run;
  for (const int64_t step : {1, 2}) {
    const std::string text = Checkpoint{.progress = {.step = step}}.manifest();
    make_folder(checkpoint_folder(run.path(), step));
    append_to_file(checkpoint_folder(run.path(), step) / "manifest.json",
                   step == 2 ? edited(text, "\"version\": 1", "\"version\": 3") : text);
  }
  EXPECT_EQ(newest_checkpoint(run.path(), Verify::kAllFiles)->progress.step, 1);
}

TEST(CheckpointManifest, RefusesWhatNoRunWrites) {
  for (const std::string name : {"../other", "network.", "network.x"}) {
    const Checkpoint checkpoint{.files = {{name, {}}}};
    EXPECT_INPUT_ERROR(Checkpoint::from_manifest(checkpoint.manifest(), {}),
                       "no file of a checkpoint");
  }
  for (const std::string step : {"-1", "0.5", "1e99", "9223372036854775808"}) {
    const std::string text = edited(Checkpoint().manifest(), "\"step\": 0", "\"step\": " + step);
    EXPECT_INPUT_ERROR(Checkpoint::from_manifest(with_fresh_checksum(text), {}),
                       "count must stand");
  }
}

TEST(CheckpointManifest, ReadsBackABestValueThatIsNotFinite) {
  const Checkpoint checkpoint{.progress = {.best = Progress::Best{"psnr", "max", 3, INFINITY}}};
  EXPECT_EQ(Checkpoint::from_manifest(checkpoint.manifest(), {}).progress.best->step, 3);
}

void write_store_of(const fs::path& folder, StoreKind kind, const PackedItem& item) {
  ShardWriter writer(folder / shard_name(0));
  writer.add(item);
  write_manifest(folder, make_manifest({writer.commit({.settings = {kind, 8000}})}));
}

TEST(StoreManifest, RefusesWhatNoPackWrites) {
  const testing::TemporaryFolder store;
  write_store_of(store.path(), StoreKind::kAudio, {"a", Encoding::kInt16, {1, 1}, 0, "xy"});
  const auto read_with = [sound = read_file(store / kManifestName)](const char* from,
                                                                    const char* to) {
    read_manifest(scratch_file("manifest.json", edited(sound, from, to)).parent_path());
  };
  read_with("8000", "16000");
  EXPECT_INPUT_ERROR(read_with("8000", "0"), "is damaged (its audio has no sample rate)");
  EXPECT_INPUT_ERROR(read_with("8000", "1e99"), "is damaged (\"sample_rate\" has 1e+99");
  EXPECT_INPUT_ERROR(read_with("\"bytes\": ", "\"bytes\": -"), "is damaged (\"bytes\" has -");
  EXPECT_INPUT_ERROR(read_with("\"axes\": 2", "\"axes\": 33"), "shard's index cannot be so");
  EXPECT_INPUT_ERROR(read_with("0 int16 0", "1 int16 0"), "is out of place");
  EXPECT_INPUT_ERROR(read_with("0 int16 0 1", "0 int16 0 -1"), "describes no item");
  EXPECT_INPUT_ERROR(read_with(".h5", ".h5\\u0000"), "is damaged");
}

TEST(ShardIndex, RefusesWhatNoPackWrites) {
  const auto open = [](StoreKind kind, const PackedItem& item) {
    const testing::TemporaryFolder store;
    write_store_of(store.path(), kind, item);
    return Store(store.path()).size();
  };
  using enum StoreKind;
  using Shape = std::vector<int64_t>;
  EXPECT_EQ(open(kArray, {"a", Encoding::kUint8, Shape(32, 1), 0, "x"}), 1);
  EXPECT_INPUT_ERROR(open(kArray, {"a", Encoding::kUint8, Shape(33, 1), 0, "x"}), "shape of a");
  EXPECT_INPUT_ERROR(open(kArray, {"a", Encoding::kUint8, {}, -2, "x"}), "the label -2");
  EXPECT_INPUT_ERROR(open(kArray, {"a", Encoding::kUint8, {}, 0, "x", {}, NAN}), "the peak nan");
  EXPECT_INPUT_ERROR(open(kImage, {"a", Encoding::kPng, {3, 0, 1}, 0, "x"}), "shape of a");
  EXPECT_INPUT_ERROR(open(kImage, {"a", Encoding::kPng, {3, INT64_MAX, 1}, 0, "x"}), "shape of a");
}

TEST(ShardIndex, RefusesColumnsOfAnotherTypeOrWidth) {
  const Target target = shard_index_target();
  const std::string sound = target.seeds()[0];
  const std::string labels = little(1, {2, 2, 1}) + little(8, {3, UINT64_MAX});
  EXPECT_TRUE(target.run(edited(sound, labels, little(1, {2, 2, 1}) + little(8, {1, 2}))));
  EXPECT_FALSE(target.run(edited(sound, labels, little(1, {2, 2, 2}) + little(8, {1, 2, 3, 4}))));
  EXPECT_FALSE(target.run(edited(sound, labels, little(1, {3, 2, 1}) + little(4, {0, 0}))));
  EXPECT_FALSE(target.run(edited(sound, little(1, {0, 2, 1}) + "ab", little(1, {5, 2, 1}))));
}

TEST(TextTables, AreUtf8OrRefused) {
  for (const std::string& bytes : {std::string("a\xc0\x80"), std::string("\xf4\x90\x80\x80"),
                                   little(2, {0xfeff, 0xd83d, 'a'})}) {
    EXPECT_INPUT_ERROR(read_text_file(scratch_file("labels", bytes)), ":1: the file's encoding");
  }
  EXPECT_EQ(read_text_file(scratch_file("labels", little(2, {0xfeff, 'a', 0xd83d, 0xde00}))),
            "a\U0001f600");
}

// Each of these once took time in the square of its length.
TEST(TextTables, LongRunsAreRead) {
  const std::vector<CsvRow> rows = parse_csv("a" + std::string(1'000'000, ' ') + "b", ' ');
  EXPECT_THAT(rows.at(0).cells, ::testing::ElementsAre("a", "b"));
  const NameIndex index({"a.wav"});
  EXPECT_EQ(index.find(std::string(4091, '/') + "a.wav"), 0);
  EXPECT_EQ(index.find(std::string(4092, '/') + "a.wav"), std::nullopt);
}

TEST(TomlLimits, DepthIsCheckedBeforeTheLibraryRecurses) {
  EXPECT_NO_THROW(parse_toml(repeated("a.", 63) + "a = 1"));
  EXPECT_INPUT_ERROR(parse_toml(repeated("a.", 64) + "a = 1"), "at most 64 deep");
  EXPECT_INPUT_ERROR(parse_toml("\n[" + repeated("'='.", 500'000) + "a]"), ":2: tables may nest");
  EXPECT_INPUT_ERROR(parse_toml("a = " + nested_lists(100'000)), "depth of 64");
}

TEST(TomlLimits, DotsInValuesAndCommentsAreNoDepth) {
  const std::string dots(100, '.');
  const Node tree = parse_toml(fmt::format(
      "a = \"\\\"{0}\" # {0}\nb = ['\\', '{0}']\nc = \"\"\"\n\"{0}\"\"\"\"\nd = ['{0}', {1}]", dots,
      repeated("0.5, ", 100)));
  EXPECT_EQ(*tree.find("c")->as<std::string>(), '"' + dots + '"');
}

TEST(Toml, AnAccentedLetterIsNoWhiteSpace) {
  EXPECT_EQ(parse_toml("a = \"\"\"\\\n é\"\"\"").text(), "{ a = \"é\" }");
  EXPECT_INPUT_ERROR(parse_toml("a = é1"), "not valid TOML");
}

TEST(SetLimits, WhatIsAcceptedCanBeReadBackOnResuming) {
  Node tree;
  apply_override(tree, repeated("a.", 31) + "a=" + nested_lists(16));
  EXPECT_EQ(parse_toml(to_toml(tree)).text(), tree.text());
  EXPECT_INPUT_ERROR(apply_override(tree, repeated("b.", 32) + "b=1"), "at most 32 parts");
  EXPECT_INPUT_ERROR(apply_override(tree, "b=" + nested_lists(17)), "at most 16 deep");
  EXPECT_INPUT_ERROR(apply_override(tree, "data.x.store=caf\xe9"), "must be UTF-8");
}

TEST(SetLimits, ALengthOfTimeFitsAClock) {
  EXPECT_EQ(parse_duration("73000d"), 73000.0 * 86400);
  EXPECT_INPUT_ERROR(parse_duration("73001d"), "the most is 200 years");
}

}  // namespace
}  // namespace lockstep::fuzz
