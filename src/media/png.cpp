#include <png.h>

#include <algorithm>
#include <array>
#include <csetjmp>
#include <cstdio>
#include <cstring>

#include "media/bytes.h"
#include "media/image_codecs.h"

namespace lockstep {
namespace {

constexpr const char* kPngEnded = "the file ends before the picture does";

class PngReader {
 public:
  explicit PngReader(std::string_view bytes)
      : png(png_create_read_struct(PNG_LIBPNG_VER_STRING, this, on_error,
                                   [](png_structp, png_const_charp) {})),
        info(png_create_info_struct(png)),
        size_(bytes.size()),
        rest_(bytes) {
    if (info == nullptr) throw std::bad_alloc();
    png_set_read_fn(png, this, on_read);
    png_set_user_limits(png, PNG_UINT_31_MAX, PNG_UINT_31_MAX);  // The caller checks sizes.
    // Every chunk that holds neither pixels nor transparency is skipped.
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
  }
  PngReader(const PngReader&) = delete;
  PngReader& operator=(const PngReader&) = delete;
  ~PngReader() { png_destroy_read_struct(&png, &info, nullptr); }

  /// `step` is left by longjmp, so it must hold nothing that has a destructor.
  template <class Step>
  void guard(const Step& step) {
    if (setjmp(png_jmpbuf(png)) == 0) return step();
    const std::string_view reason = reason_.data();
    fail_input("{}: {}", reason == kPngEnded ? "truncated" : "damaged", reason);
  }

  void read_header() {
    guard([&] { png_read_info(png, info); });
    width = png_get_image_width(png, info);
    height = png_get_image_height(png, info);
    if (png_get_rowbytes(png, info) * height > size_ * kMaxDeflateRatio) {
      fail_input("truncated: {} bytes cannot hold the {}x{} pixels that its header states", size_,
                 width, height);
    }
  }

  /// Reads the pixels, as the transformations that were set make them.
  template <class Sample>
  void read_pixels(std::vector<Sample>& out) {
    guard([&] {
      const int passes = png_set_interlace_handling(png);
      png_read_update_info(png, info);
      const size_t row_size = png_get_rowbytes(png, info) / sizeof(Sample);
      out.resize(row_size * height);
      for (int pass = 0; pass < passes; ++pass) {
        for (int64_t y = 0; y < height; ++y) {
          png_read_row(png, reinterpret_cast<png_bytep>(&out[row_size * y]), nullptr);
        }
      }
      png_read_end(png, nullptr);
    });
  }

  png_structp png;
  png_infop info;
  int64_t width = 0;
  int64_t height = 0;

 private:
  static void on_error(png_structp png, png_const_charp text) {
    auto& reason = static_cast<PngReader*>(png_get_error_ptr(png))->reason_;
    std::snprintf(reason.data(), reason.size(), "%s", text);
    png_longjmp(png, 1);
  }

  static void on_read(png_structp png, png_bytep out, size_t size) {
    std::string_view& rest = static_cast<PngReader*>(png_get_io_ptr(png))->rest_;
    if (size > rest.size()) png_error(png, kPngEnded);
    std::memcpy(out, rest.data(), size);
    rest.remove_prefix(size);
  }

  size_t size_;
  std::string_view rest_;
  std::array<char, 200> reason_{};
};

// Returns false if libpng fails. It leaves by longjmp, so nothing here has a destructor.
bool write_png(const Raster& raster, std::vector<uint8_t>& row, std::string& out) {
  png_structp png = png_create_write_struct(
      PNG_LIBPNG_VER_STRING, nullptr,
      [](png_structp self, png_const_charp) { png_longjmp(self, 1); },
      [](png_structp, png_const_charp) {});
  png_infop info = png_create_info_struct(png);
  if (info == nullptr) throw std::bad_alloc();
  if (setjmp(png_jmpbuf(png)) != 0) {
    png_destroy_write_struct(&png, &info);
    return false;
  }
  const auto append = [](png_structp self, png_bytep data, size_t size) {
    static_cast<std::string*>(png_get_io_ptr(self))->append(reinterpret_cast<char*>(data), size);
  };
  png_set_write_fn(png, &out, append, [](png_structp) {});
  png_set_user_limits(png, PNG_UINT_31_MAX, PNG_UINT_31_MAX);
  png_set_IHDR(png, info, raster.width, raster.height, raster.bits,
               raster.channels == 1 ? PNG_COLOR_TYPE_GRAY : PNG_COLOR_TYPE_RGB, PNG_INTERLACE_NONE,
               PNG_COMPRESSION_TYPE_DEFAULT, PNG_FILTER_TYPE_DEFAULT);
  png_write_info(png, info);
  png_set_swap(png);
  const int64_t count = raster.width * raster.channels;
  for (int64_t y = 0; y < raster.height; ++y) {
    const uint16_t* samples = &raster.samples[y * count];
    if (raster.bits == 8) std::copy_n(samples, count, row.data());
    png_write_row(png, raster.bits == 8 ? row.data() : reinterpret_cast<png_const_bytep>(samples));
  }
  png_write_end(png, nullptr);
  png_destroy_write_struct(&png, &info);
  return true;
}

}  // namespace

ImageInfo probe_png(std::string_view bytes) {
  ImageInfo info{Format::kPng, static_cast<int64_t>(big_at(bytes, 16, 4)),
                 static_cast<int64_t>(big_at(bytes, 20, 4))};
  if (!has_text_at(bytes, 12, "IHDR")) fail_input("damaged: its first chunk is not IHDR");
  if (has_text_at(bytes, 24, "\x10")) info.bits = 16;
  // EXIF may follow the pixels, where libpng would find it only after decoding them.
  for (size_t at = 8; at + 12 <= bytes.size(); at += 12 + big_at(bytes, at, 4)) {
    if (!has_text_at(bytes, at + 4, "eXIf")) continue;
    info.orientation = exif_orientation(bytes.substr(at + 8, big_at(bytes, at, 4)));
    break;
  }
  return info;
}

Image decode_png(std::string_view bytes) {
  PngReader reader(bytes);
  reader.read_header();
  reader.guard([&] {
    png_set_expand(reader.png);
    png_set_scale_16(reader.png);
    png_set_gray_to_rgb(reader.png);
  });
  Image image{reader.width, reader.height};
  reader.read_pixels(image.pixels);
  if (png_get_channels(reader.png, reader.info) == 4) composite_over_white(image);
  return image;
}

Raster decode_png_raster(std::string_view bytes, RasterUse use, const DecodeLimits& limits) {
  PngReader reader(bytes);
  png_structp png = reader.png;
  reader.read_header();
  check_raster_size(reader.width, reader.height, png_get_channels(png, reader.info), limits);
  Raster raster{reader.width, reader.height, 1, png_get_bit_depth(png, reader.info) == 16 ? 16 : 8};
  reader.guard([&] {
    if (use == RasterUse::kPicture) png_set_expand(png);
    png_set_packing(png);
    png_set_swap(png);
  });
  if (raster.bits == 16) {
    reader.read_pixels(raster.samples);
  } else {
    std::vector<uint8_t> samples;
    reader.read_pixels(samples);
    raster.samples.assign(samples.begin(), samples.end());
  }
  raster.channels = png_get_channels(png, reader.info);
  if (use == RasterUse::kPicture) composite_over_white(raster, /*premultiplied=*/false);
  return raster;
}

std::string encode_raster_png(const Raster& raster) {
  std::vector<uint8_t> row(raster.width * raster.channels);
  std::string bytes;
  if (!write_png(raster, row, bytes)) {
    fail_input("cannot write {}x{} pixels as PNG", raster.width, raster.height);
  }
  return bytes;
}

std::string encode_png(const Image& image) {
  png_image header{.version = PNG_IMAGE_VERSION,
                   .width = static_cast<png_uint_32>(image.width),
                   .height = static_cast<png_uint_32>(image.height),
                   .format = PNG_FORMAT_RGB};
  png_alloc_size_t size = PNG_IMAGE_PNG_SIZE_MAX(header);
  std::string bytes(size, '\0');
  if (png_image_write_to_memory(&header, bytes.data(), &size, 0, image.pixels.data(), 0, nullptr) ==
      0) {
    fail_input("cannot write {}x{} pixels as PNG: {}", image.width, image.height, header.message);
  }
  bytes.resize(size);
  bytes.shrink_to_fit();
  return bytes;
}

}  // namespace lockstep
