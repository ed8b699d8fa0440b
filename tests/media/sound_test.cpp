#include <fcntl.h>

#include <cmath>
#include <csignal>
#include <numeric>

#include "media/audio.h"
#include "media/child_process.h"
#include "support/files.h"

namespace lockstep::testing {
namespace {

using namespace std::chrono_literals;
using ::testing::ElementsAre;

TEST(Channels, AreKeptMixedOrCopied) {
  const std::string stereo = encode_wav({8000, {0.5, 0.25, 0, -0.5, 0.75, 1}, 2, 2});
  EXPECT_THAT(decode_audio(stereo, {}, 2).samples, ElementsAre(0.5, 0.25, 0, -0.5, 0.75, 1));
  EXPECT_THAT(decode_audio(stereo).samples, ElementsAre(0, 0.5, 0.5));
  EXPECT_THAT(with_channels(decode_audio(stereo, {}, 2), 1).samples, ElementsAre(0, 0.5, 0.5));
  EXPECT_THAT(decode_audio(encode_wav({8000, {0.5, 1}}), {}, 2).samples,
              ElementsAre(0.5, 1, 0.5, 1));
  EXPECT_INPUT_ERROR(decode_audio(stereo, {}, 3), "it has 2, but 3 are wanted");
  EXPECT_INPUT_ERROR(decode_audio(stereo, {.max_bytes = 23}, 2), "too large");

  std::vector<float> streamed;
  decode_audio_blocks(stereo, 2, [&](std::span<const float> block, int64_t /*rate*/) {
    streamed.insert(streamed.end(), block.begin(), block.end());
  });
  EXPECT_THAT(streamed, ElementsAre(0.5, -0.5, 0.25, 0.75, 0, 1));
}

TEST(Segments, AreCutFromEveryChannel) {
  Audio whole{100, std::vector<float>(200), 2, 2};
  std::iota(whole.samples.begin(), whole.samples.end(), 0.0F);
  EXPECT_THAT(audio_segment(whole, 0.29, 0.02).samples, ElementsAre(29, 30, 129, 130));
  EXPECT_THAT(audio_segment(whole, 0.98, {}).samples, ElementsAre(98, 99, 198, 199));
  EXPECT_THAT(audio_segment(whole, 0.99, 0.1).samples, ElementsAre(99, 199));
  EXPECT_INPUT_ERROR(audio_segment(whole, 0.9, 0.3), "0.9 s to 1.2 s, but the file lasts 1 s");
  for (const double offset : {-0.1, 1.0, 1e300, double{NAN}}) {
    EXPECT_INPUT_ERROR(audio_segment(whole, offset, {}), "out of range");
  }
  EXPECT_INPUT_ERROR(audio_segment(whole, 0.5, 0.001), "empty");
}

ChildResult run_script(
    const std::string& script, std::chrono::milliseconds patience,
    const std::function<void(std::string_view)>& take = [](auto) {}) {
  const Descriptor input(open("/dev/null", O_RDONLY | O_CLOEXEC), "open /dev/null");
  return run_child("/bin/sh", {"-c", script}, input, patience, take);
}

TEST(ChildProcess, GivesItsOutputLogAndEnd) {
  std::string output;
  const ChildResult result = run_script("echo out; head -c 200000 /dev/zero >&2; exit 3", 60s,
                                        [&](std::string_view bytes) { output += bytes; });
  EXPECT_EQ(output, "out\n");
  EXPECT_EQ(result.log.size(), 65536);
  EXPECT_EQ(result.exit_code, 3);
  EXPECT_EQ(run_script("kill -KILL $$", 60s).signal, SIGKILL);
}

TEST(ChildProcess, IsEndedWhenItHangsOrWritesTooMuch) {
  EXPECT_TRUE(run_script("sleep 600", 50ms).timed_out);
  EXPECT_TRUE(run_script("exec >&- 2>&-; sleep 600", 50ms).timed_out);
  EXPECT_INPUT_ERROR(run_script("yes", 60s, [](auto) { fail_input("enough"); }), "enough");
}

}  // namespace
}  // namespace lockstep::testing
