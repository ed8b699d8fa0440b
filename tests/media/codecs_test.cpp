#include <rapidcheck.h>

#include <cmath>
#include <functional>

#include "media/array.h"
#include "media/audio.h"
#include "media/image.h"
#include "support/files.h"

namespace lockstep {
namespace {

using testing::TemporaryFolder;

Image any_picture() {
  Image image{*rc::gen::inRange(1, 40), *rc::gen::inRange(1, 40)};
  image.pixels = *rc::gen::container<std::vector<uint8_t>>(3 * image.width * image.height,
                                                           rc::gen::arbitrary<uint8_t>());
  return image;
}

Audio any_sixteen_bit_audio() {
  Audio audio{*rc::gen::inRange(1, 200'000)};
  for (const int16_t level : *rc::gen::nonEmpty<std::vector<int16_t>>()) {
    audio.samples.push_back(static_cast<float>(level) / 32768);
  }
  return audio;
}

TEST(Codecs, WavRoundTrips) {
  EXPECT_TRUE(rc::check([](bool as_float) {
    const Audio audio = any_sixteen_bit_audio();
    const Audio read =
        decode_audio(encode_wav(audio, as_float ? WavSamples::kFloat32 : WavSamples::kInt16));
    RC_ASSERT(read.sample_rate == audio.sample_rate);
    RC_ASSERT(read.samples == audio.samples);
  }));
}

TEST(Codecs, SixteenBitWavClips) {
  const Audio loud{8000, {-2, 2, NAN}};
  EXPECT_THAT(decode_audio(encode_wav(loud, WavSamples::kInt16)).samples,
              ::testing::ElementsAre(-1, 32767.0F / 32768, 0));
}

TEST(Codecs, ResamplingScalesTheLength) {
  EXPECT_EQ(resample({48000, std::vector<float>(1000)}, 22050).samples.size(), 459);
  EXPECT_INPUT_ERROR(resample({48000, {0}}, 8000), "make none at 8000 Hz");
  EXPECT_INPUT_ERROR(resample({1, std::vector<float>(100'000)}, 48000), "too large");
}

TEST(Codecs, PngRoundTrips) {
  EXPECT_TRUE(rc::check([] {
    const Image image = any_picture();
    const std::string bytes = encode_png(image);
    RC_ASSERT(probe_image(bytes).width == image.width);
    RC_ASSERT(decode_image(bytes).pixels == image.pixels);
  }));
}

TEST(Codecs, OrientationsTurnAndMirror) {
  // Grey levels 1 2 3 above 4 5 6, as each EXIF orientation shows them.
  const std::vector<std::vector<uint8_t>> shown = {
      {1, 2, 3, 4, 5, 6}, {3, 2, 1, 6, 5, 4}, {6, 5, 4, 3, 2, 1}, {4, 5, 6, 1, 2, 3},
      {1, 4, 2, 5, 3, 6}, {4, 1, 5, 2, 6, 3}, {6, 3, 5, 2, 4, 1}, {3, 6, 2, 5, 1, 4}};
  const auto as_rgb = [](const std::vector<uint8_t>& levels) {
    std::vector<uint8_t> rgb;
    for (const uint8_t level : levels) rgb.insert(rgb.end(), 3, level);
    return rgb;
  };
  for (int orientation = 1; orientation <= 8; ++orientation) {
    const Image image = apply_orientation({3, 2, as_rgb(shown[0])}, orientation);
    EXPECT_EQ(image.width, orientation < 5 ? 3 : 2);
    EXPECT_EQ(image.pixels, as_rgb(shown[orientation - 1])) << orientation;
  }
}

TEST(Codecs, NpyRoundTrips) {
  const TemporaryFolder folder;
  EXPECT_TRUE(rc::check([&] {
    Array array{static_cast<ElementType>(*rc::gen::inRange(0, 12))};
    array.shape = *rc::gen::container<std::vector<int64_t>>(*rc::gen::inRange<size_t>(0, 4),
                                                            rc::gen::inRange<int64_t>(0, 5));
    array.bytes = *rc::gen::container<std::string>(array_bytes(array.type, array.shape),
                                                   rc::gen::arbitrary<char>());
    write_file(folder / "x", encode_npy(array), /*durable=*/false);
    const Array read = read_array(folder / "x");
    RC_ASSERT(read.type == array.type && read.shape == array.shape && read.bytes == array.bytes);
  }));
}

TEST(Codecs, AFileIsNamedInItsError) {
  const TemporaryFolder folder;
  write_file(folder / "notes", "hello");
  EXPECT_INPUT_ERROR(read_audio(folder / "notes"), "notes: unsupported");
  EXPECT_INPUT_ERROR(read_image(folder / "notes"), "notes: unsupported");
  EXPECT_INPUT_ERROR(read_array(folder / "notes"), "notes: unsupported");
}

struct CodecSample {
  std::string bytes;
  std::function<size_t(const std::string&)> decode;  // Returns the size of what it found.
};

std::vector<CodecSample> codec_samples(const fs::path& scratch) {
  constexpr DecodeLimits kLimits = {.max_pixels = 100'000, .max_bytes = 1'000'000};
  const Image image{9, 7, std::vector<uint8_t>(size_t{9} * 7 * 3, 99)};
  const auto picture = [=](const std::string& bytes) {
    const Image read = decode_image(bytes, kLimits);
    EXPECT_EQ(std::ssize(read.pixels), 3 * read.width * read.height);
    return read.pixels.size();
  };
  const auto sound = [=](const std::string& bytes) {
    return decode_audio(bytes, kLimits).samples.size();
  };
  const auto array = [=](const std::string& bytes) {
    write_file(scratch, bytes, /*durable=*/false);
    return read_array(scratch, "", kLimits).bytes.size();
  };
  return {{encode_png(image), picture},
          {encode_jpeg(image), picture},
          {encode_wav({8000, {0.5, -0.5, 0.25}}), sound},
          {encode_npy({ElementType::kInt16, {2, 2}, "abcdefgh"}), array}};
}

TEST(Codecs, EveryTruncationIsRefused) {
  const TemporaryFolder folder;
  for (const auto& [bytes, decode] : codec_samples(folder / "x")) {
    EXPECT_GT(decode(bytes), 0);
    for (size_t size = 0; size < bytes.size(); ++size) {
      EXPECT_THROW(decode(bytes.substr(0, size)), InputError) << size << " of " << bytes.size();
    }
  }
}

TEST(Codecs, DamageIsAnInputErrorOrHarmless) {
  const TemporaryFolder folder;
  const std::vector<CodecSample> samples = codec_samples(folder / "x");
  EXPECT_TRUE(rc::check([&](const std::vector<std::pair<uint16_t, char>>& changes) {
    for (auto [bytes, decode] : samples) {
      for (size_t i = 0; i < std::min<size_t>(3, changes.size()); ++i) {
        bytes[changes[i].first % bytes.size()] = changes[i].second;
      }
      try {
        RC_ASSERT(decode(bytes) <= size_t{1'000'000});
      } catch (const InputError& error) {
        RC_ASSERT(std::string_view(error.what()).size() > size_t{10});
      }
    }
  }));
}

}  // namespace
}  // namespace lockstep
