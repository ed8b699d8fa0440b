#include "media/image_window.h"

#include <ATen/ATen.h>
#include <rapidcheck.h>

#include "core/random.h"
#include "media/image.h"
#include "support/files.h"

namespace lockstep::testing {
namespace {

/// Smooth waves under some noise, so that both misplacement and a wrong filter show.
Image wavy_image(PixelSize size, int64_t noise = 40) {
  Image image{size.width, size.height};
  Random random(Key(size.width));
  for (int64_t y = 0; y < size.height; ++y) {
    for (int64_t x = 0; x < size.width; ++x) {
      for (const double phase : {0.0, 2.0, 4.0}) {
        const double wave = std::sin((static_cast<double>(x) / 17) + phase) *
                            std::cos((static_cast<double>(y) / 23) - phase);
        image.pixels.push_back(static_cast<uint8_t>(107 + (100 * wave)) + random.integer(0, noise));
      }
    }
  }
  return image;
}

at::Tensor bytes_of(Image image) {
  return at::from_blob(image.pixels.data(), {image.height, image.width, 3}, at::kByte)
      .permute({2, 0, 1})
      .to(at::kFloat);
}

/// LibTorch's antialiased resize, in floats, of the whole; then the crop. On a scale of 255.
at::Tensor expected_window(const Image& image, const WindowRequest& request) {
  const at::Tensor used = bytes_of(image)
                              .narrow(1, request.origin.height, request.used.height)
                              .narrow(2, request.origin.width, request.used.width)
                              .unsqueeze(0);
  const std::array size = {request.size.height, request.size.width};
  const at::Tensor resized = request.filter == ResizeFilter::kBilinear
                                 ? at::_upsample_bilinear2d_aa(used.contiguous(), size, false)
                                 : at::_upsample_bicubic2d_aa(used.contiguous(), size, false);
  const PixelWindow& window = request.window;
  const at::Tensor crop =
      resized[0].narrow(1, window.top, window.height).narrow(2, window.left, window.width);
  return (request.flip ? crop.flip(2) : crop).clamp(0, 255);
}

at::Tensor decoded_window(std::string_view file, WindowRequest request) {
  const PixelWindow& window = request.window;
  request.levels.divisor = {1, 1, 1};
  at::Tensor planes = at::empty({3, window.height, window.width});
  decode_window(file, request, {planes.data_ptr<float>(), window.width, planes.stride(0)});
  return planes;
}

float worst(const at::Tensor& a, const at::Tensor& b) {
  return (a - b).abs().max().item<float>();
}

WindowRequest random_request(PixelSize picture, Random& random, bool resizes) {
  WindowRequest request{picture};
  request.used = {picture.height - random.integer(0, picture.height / 3),
                  picture.width - random.integer(0, picture.width / 3)};
  request.origin = {random.integer(0, picture.height - request.used.height),
                    random.integer(0, picture.width - request.used.width)};
  request.size = resizes ? PixelSize{random.integer(2, 150), random.integer(2, 150)} : request.used;
  PixelWindow& window = request.window;
  window.height = random.integer(1, std::min<int64_t>(request.size.height, 100));
  window.width = random.integer(1, std::min<int64_t>(request.size.width, 100));
  window.top = random.integer(0, request.size.height - window.height);
  window.left = random.integer(0, request.size.width - window.width);
  request.flip = random.integer(0, 1) == 1;
  return request;
}

std::string with_orientation(std::string jpeg, char orientation) {
  using namespace std::string_literals;
  return jpeg.insert(2,
                     "\xff\xe1\0\x22"s
                     "Exif\0\0MM\0*\0\0\0\x08\0\1\x01\x12\0\3\0\0\0\1\0"s +
                         orientation + "\0\0\0\0\0\0"s);
}

// Each of the two passes rounds to a byte, and the bicubic filter magnifies the first's error.
constexpr float kRounding = 1.25F;

TEST(ImageWindow, MatchesLibTorchsAntialiasedResize) {
  EXPECT_TRUE(rc::check([](int64_t seed, bool cubic) {
    Random random{Key(seed)};
    const PixelSize size{random.integer(1, 120), random.integer(1, 120)};
    const Image image = wavy_image(size);
    WindowRequest request = random_request(size, random, true);
    request.filter = cubic ? ResizeFilter::kBicubic : ResizeFilter::kBilinear;
    RC_ASSERT(worst(decoded_window(encode_png(image), request), expected_window(image, request)) <
              kRounding);
  }));
}

TEST(ImageWindow, WholePicturesResizeAndFlatOnesStayFlat) {
  const Image image = wavy_image({70, 91});
  const PixelSize size = with_short_side({70, 91}, 33);
  ASSERT_EQ(size, (PixelSize{33, 42}));
  const Image small{42, 33, resize_rgb(image.pixels.data(), {70, 91}, size)};
  EXPECT_LT(
      worst(bytes_of(small), expected_window(image, {{70, 91}, {70, 91}, size, {0, 0, 33, 42}})),
      kRounding);
  const std::vector<uint8_t> white(3 * 5000 * 3, 255);
  EXPECT_THAT(resize_rgb(white.data(), {3, 5000}, {7, 2}, ResizeFilter::kBicubic),
              ::testing::Each(255));
}

TEST(ImageWindow, VectorAndPortableKernelsGiveTheSameBytes) {
  EXPECT_TRUE(rc::check([](int64_t seed, bool cubic) {
    Random random{Key(seed)};
    const int64_t side = random.integer(1, 90);
    const int64_t size = random.integer(1, 90);
    const Taps taps = make_taps({static_cast<double>(side), size, 0, size},
                                cubic ? ResizeFilter::kBicubic : ResizeFilter::kBilinear);
    std::vector<uint8_t> pixels((side * side * kPixelBytes) + kPixelSlack);
    for (uint8_t& byte : pixels) byte = random.integer(0, 1) * 255;
    const int64_t y = random.integer(0, size - 1);
    const auto row_with = [&](Instructions instructions) {
      std::vector<uint8_t> scratch(((side + taps.count) * kPixelBytes) + kPixelSlack);
      std::vector<uint8_t> row(size * kPixelBytes);
      resample_row(pixels.data(), side * kPixelBytes, taps, taps, y, scratch.data(), row.data(),
                   instructions);
      return row;
    };
    RC_ASSERT(row_with(Instructions::kBest) == row_with(Instructions::kPortable));
  }));
}

TEST(ImageWindow, EveryOrientationOfAJpegIsCroppedUpright) {
  const std::string plain = encode_jpeg(wavy_image({83, 117}));
  Random random(Key(1));
  for (char orientation = 1; orientation <= 8; ++orientation) {
    const std::string file = with_orientation(plain, orientation);
    ASSERT_EQ(probe_image(file).orientation, orientation);
    const Image upright = decode_image(file);
    for (int trial = 0; trial < 20; ++trial) {
      const bool resizes = trial % 2 == 1;
      const WindowRequest request =
          random_request({upright.height, upright.width}, random, resizes);
      EXPECT_LE(worst(decoded_window(file, request), expected_window(upright, request)),
                resizes ? kRounding : 0);
    }
  }
}

TEST(ImageWindow, ShrinkingInTheDecoderStaysClose) {
  const std::string plain = encode_jpeg(wavy_image({523, 661}));
  for (const char orientation : {1, 3, 6}) {
    const std::string file = with_orientation(plain, orientation);
    const Image upright = decode_image(file);
    const PixelSize picture{upright.height, upright.width};
    for (const int64_t side : {200, 120, 60, 30}) {
      const PixelSize size = with_short_side(picture, side);
      const WindowRequest request{
          picture, picture, size, {3, 5, side - 3, side - 5}, false, ResizeFilter::kBilinear, true};
      const at::Tensor error =
          (decoded_window(file, request) - expected_window(upright, request)).abs();
      EXPECT_LT(error.mean().item<float>(), 1) << side;
      EXPECT_LT(error.max().item<float>(), side == 200 ? kRounding : 6) << side;
    }
  }
}

TEST(ImageWindow, CropsOfOddFilesEqualThoseOfTheWholePicture) {
  SKIP_WITHOUT_SHARED_DATA();
  int files = 0;
  Random random(Key(2));
  for (const auto& entry : fs::directory_iterator(shared_folder() / "data" / "odd-files")) {
    const std::string file = read_file(entry);
    if (sniff_format(file) != Format::kJpeg) continue;
    const Image image = decode_image(file);
    const at::Tensor whole = bytes_of(image);
    ++files;
    for (int trial = 0; trial < (image.width < 500 ? 30 : 2); ++trial) {
      const WindowRequest request = random_request({image.height, image.width}, random, false);
      const auto [top, left, height, width] = request.window;
      const at::Tensor crop = whole.narrow(1, request.origin.height + top, height)
                                  .narrow(2, request.origin.width + left, width);
      ASSERT_EQ(worst(decoded_window(file, request), request.flip ? crop.flip(2) : crop), 0)
          << entry << fmt::format(" at {}, {}: {}x{}", top, left, height, width);
    }
  }
  EXPECT_GT(files, 30);
}

}  // namespace
}  // namespace lockstep::testing
