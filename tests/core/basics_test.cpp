#include <ATen/ATen.h>
#include <rapidcheck.h>

#include <set>

#include "core/checksum.h"
#include "core/random.h"
#include "core/tensor/noise.h"
#include "core/tensor/safetensors.h"
#include "core/text.h"
#include "support/files.h"

namespace lockstep {
namespace {

// Checkpoints rely on these for ever: see kRandomVersion.
TEST(Random, IsPinned) {
  EXPECT_EQ(Key(0).bits(), 0xe220a8397b1dcdafULL);  // SplitMix64's first output from a zero state.
  EXPECT_EQ(Key(1).fold("step").fold(7).bits(), 0xe0ebf9d9912c5b5eULL);
  EXPECT_EQ(Random(Key(5)).integer(0, 999), 669);
  EXPECT_EQ(uniform_noise(Key(5), {2}, at::kFloat)[0].item<float>(), 16439010 * 0x1p-24F);
  EXPECT_NEAR(normal_noise(Key(5), {2}, at::kFloat)[0].item<float>(), 1.705139, 1e-5);
}

TEST(Random, PermutedIsAShuffle) {
  EXPECT_TRUE(rc::check([](int64_t seed) {
    const auto size = *rc::gen::inRange<int64_t>(1, 300);
    std::set<int64_t> seen;
    for (int64_t i = 0; i < size; ++i) seen.insert(permuted(Key(seed), i, size));
    RC_ASSERT(std::ssize(seen) == size);
    RC_ASSERT(*seen.begin() == 0 && *seen.rbegin() == size - 1);
  }));
}

TEST(Random, NoiseHasTheRightMomentsAndKeysAreIndependent) {
  const at::Tensor a = normal_noise(Key(1).fold(2).fold(3), {100'001}, at::kDouble);
  const at::Tensor b = normal_noise(Key(1).fold(3).fold(2), {100'001}, at::kDouble);
  EXPECT_NEAR(a.mean().item<double>(), 0, 0.01);
  EXPECT_NEAR(a.square().mean().item<double>(), 1, 0.02);
  EXPECT_NEAR(a.pow(4).mean().item<double>(), 3, 0.1);
  EXPECT_NEAR((a * b).mean().item<double>(), 0, 0.01);
}

TEST(Text, Durations) {
  EXPECT_EQ(parse_duration("90s"), 90);
  EXPECT_EQ(parse_duration("1.5h"), 5400);
  EXPECT_EQ(parse_duration("04:00:30"), 14430);
  EXPECT_EQ(parse_duration("1-02:00:00"), 93600);
  for (const char* bad : {"", "10", "m", "1m1h", "-5s", "1:2"}) {
    EXPECT_INPUT_ERROR(parse_duration(bad), "not a length of time");
  }
}

TEST(Text, PatternsAndEscapes) {
  EXPECT_TRUE(matches_pattern("blocks.*.bias", "blocks.0.conv.bias"));
  EXPECT_FALSE(matches_pattern("blocks.?", "blocks.10"));
  EXPECT_EQ(printable("é\x1b[2J\xff\n"), "é\\x1b[2J\\xff\\x0a");
  EXPECT_EQ(format_count(-1234567), "-1,234,567");
}

TEST(Files, AnUncommittedWriteLeavesTheOldFileAlone) {
  const testing::TemporaryFolder folder;
  write_file(folder / "a", "old");
  AtomicFile(folder / "a").write("new");
  EXPECT_EQ(read_file(folder / "a"), "old");
  EXPECT_EQ(std::distance(fs::directory_iterator(folder.path()), {}), 1);
}

TEST(Safetensors, RoundTripsWhateverTheOrder) {
  const testing::TemporaryFolder folder;
  const NamedTensors tensors = {{"b", at::arange(6, at::kFloat).view({2, 3}).t()},
                                {"a", at::scalar_tensor(7, at::kLong)},
                                {"none", at::zeros({0, 2}, at::kBFloat16)}};
  const WrittenFile written = write_safetensors(folder / "x", tensors, {{"k", "v"}});
  write_safetensors(folder / "y", {tensors.rbegin(), tensors.rend()}, {{"k", "v"}});
  EXPECT_EQ(written.checksum, checksum_of_file(folder / "y"));
  const SafetensorsFile file(folder / "x");
  for (const auto& [name, tensor] : tensors) EXPECT_TRUE(file.read(name).equal(tensor)) << name;
  EXPECT_EQ(file.header().metadata.at("k"), "v");
}

TEST(Safetensors, RefusesDamageByName) {
  const auto parse = [](const std::string& entry) {
    SafetensorsHeader::parse("{\"w\":" + entry + "}", 8);
  };
  EXPECT_INPUT_ERROR(parse(R"({"dtype":"F32","shape":[3],"data_offsets":[0,8]})"),
                     "'w' needs 12 bytes");
  EXPECT_INPUT_ERROR(parse(R"({"dtype":"F32","shape":[3],"data_offsets":[0,12]})"), "truncated");
  EXPECT_INPUT_ERROR(parse(R"({"dtype":"F32","shape":[1],"data_offsets":[4,8]})"), "hole");
  EXPECT_INPUT_ERROR(parse(R"({"dtype":"F32","shape":[-2],"data_offsets":[0,8]})"), "where a size");
  EXPECT_INPUT_ERROR(parse(R"({"dtype":"F64","shape":[4611686018427387904],"data_offsets":[0,0]})"),
                     "impossibly large");
  EXPECT_INPUT_ERROR(parse("[[[[[[1]]]]]]"), "nests too deeply");
  EXPECT_INPUT_ERROR(parse("7"), "'w' is malformed");
}

}  // namespace
}  // namespace lockstep
