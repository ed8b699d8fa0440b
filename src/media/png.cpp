#include <png.h>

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

  png_structp png;
  png_infop info;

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

  std::string_view rest_;
  std::array<char, 200> reason_{};
};

}  // namespace

ImageInfo probe_png(std::string_view bytes) {
  ImageInfo info{Format::kPng, static_cast<int64_t>(big_at(bytes, 16, 4)),
                 static_cast<int64_t>(big_at(bytes, 20, 4))};
  if (!has_text_at(bytes, 12, "IHDR")) fail_input("damaged: its first chunk is not IHDR");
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
  png_structp png = reader.png;
  reader.guard([&] { png_read_info(png, reader.info); });
  Image image{png_get_image_width(png, reader.info), png_get_image_height(png, reader.info)};
  if (png_get_rowbytes(png, reader.info) * image.height > bytes.size() * kMaxDeflateRatio) {
    fail_input("truncated: {} bytes cannot hold the {}x{} pixels that its header states",
               bytes.size(), image.width, image.height);
  }
  reader.guard([&] {
    png_set_expand(png);
    png_set_scale_16(png);
    png_set_gray_to_rgb(png);
    const int passes = png_set_interlace_handling(png);
    png_read_update_info(png, reader.info);
    const size_t row_size = png_get_rowbytes(png, reader.info);
    image.pixels.resize(row_size * image.height);
    for (int pass = 0; pass < passes; ++pass) {
      for (int64_t y = 0; y < image.height; ++y) {
        png_read_row(png, &image.pixels[row_size * y], nullptr);
      }
    }
    png_read_end(png, nullptr);
  });
  if (png_get_channels(png, reader.info) == 4) composite_over_white(image);
  return image;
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
