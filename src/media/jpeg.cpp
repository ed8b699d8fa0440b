#include <cstdio>  // Before jpeglib.h, which needs it.
// clang-format off
#include <jpeglib.h>
#include <jerror.h>
// clang-format on

#include <array>
#include <csetjmp>
#include <cstdlib>

#include "media/bytes.h"
#include "media/image_codecs.h"

namespace lockstep {
namespace {

// Real encoders write about ten. Each costs a pass over the whole picture.
constexpr int kMaxJpegScans = 500;

// Turns libjpeg's errors, and those of its warnings that mean lost pixels, into exceptions.
class JpegErrors : public jpeg_error_mgr {
 public:
  JpegErrors() : jpeg_error_mgr{} {
    jpeg_std_error(this);
    error_exit = on_error;
    emit_message = on_message;
  }

  /// `step` is left by longjmp, so it must hold nothing that has a destructor.
  template <class Step>
  void guard(const Step& step) {
    if (setjmp(jump_) == 0) return step();
    if (msg_code == JWRN_JPEG_EOF) fail_input("truncated: the file ends before the picture does");
    if (msg_code == JERR_OUT_OF_MEMORY) throw std::bad_alloc();
    fail_input("damaged or unsupported: {}", text_.data());
  }

  [[noreturn]] static void on_error(j_common_ptr codec) {
    auto& self = *static_cast<JpegErrors*>(codec->err);
    self.format_message(codec, self.text_.data());
    std::longjmp(self.jump_, 1);
  }

 private:
  static void on_message(j_common_ptr codec, int level) {
    const int code = codec->err->msg_code;
    const bool harmless = code == JWRN_EXTRANEOUS_DATA || code == JWRN_JFIF_MAJOR ||
                          code == JWRN_ADOBE_XFORM || code == JWRN_NOT_SEQUENTIAL;
    if (level < 0 && !harmless) on_error(codec);
  }

  std::jmp_buf jump_{};
  std::array<char, JMSG_LENGTH_MAX> text_{};
};

class JpegDecompressor {
 public:
  JpegDecompressor() { codec.err = &errors; }
  JpegDecompressor(const JpegDecompressor&) = delete;
  JpegDecompressor& operator=(const JpegDecompressor&) = delete;
  ~JpegDecompressor() { jpeg_destroy_decompress(&codec); }

  void read_header(std::string_view bytes) {
    errors.guard([&] {
      jpeg_create_decompress(&codec);
      jpeg_mem_src(&codec, unsigned_data(bytes), bytes.size());
      jpeg_save_markers(&codec, JPEG_APP0 + 1, 0xffff);
      jpeg_read_header(&codec, TRUE);
    });
  }

  JpegErrors errors;
  jpeg_decompress_struct codec{};
};

void limit_jpeg_scans(j_common_ptr codec) {
  if (reinterpret_cast<j_decompress_ptr>(codec)->input_scan_number <= kMaxJpegScans) return;
  codec->err->msg_code = JERR_BAD_SCAN_SCRIPT;
  codec->err->msg_parm.i[0] = kMaxJpegScans;
  JpegErrors::on_error(codec);
}

// Inks are stored inverted, as Adobe's programs write them and every reader assumes.
void inks_to_rgb(const uint8_t* inks, int64_t width, uint8_t* rgb) {
  for (int64_t x = 0; x < width; ++x) {
    for (int64_t c = 0; c < 3; ++c) {
      rgb[(3 * x) + c] = divide_by_255(inks[(4 * x) + c] * inks[(4 * x) + 3]);
    }
  }
}

struct JpegCompressor {
  JpegCompressor() { codec.err = &errors; }
  JpegCompressor(const JpegCompressor&) = delete;
  JpegCompressor& operator=(const JpegCompressor&) = delete;
  ~JpegCompressor() {
    jpeg_destroy_compress(&codec);
    std::free(output);
  }

  JpegErrors errors;
  jpeg_compress_struct codec{};
  unsigned char* output = nullptr;
  unsigned long output_size = 0;
};

}  // namespace

ImageInfo probe_jpeg(std::string_view bytes) {
  JpegDecompressor jpeg;
  jpeg.read_header(bytes);
  ImageInfo info{Format::kJpeg, jpeg.codec.image_width, jpeg.codec.image_height};
  for (const auto* marker = jpeg.codec.marker_list; marker != nullptr; marker = marker->next) {
    const std::string_view data(reinterpret_cast<const char*>(marker->data), marker->data_length);
    if (!data.starts_with("Exif")) continue;
    info.orientation = exif_orientation(data);
    break;
  }
  return info;
}

Image decode_jpeg(std::string_view bytes) {
  JpegDecompressor jpeg;
  jpeg.read_header(bytes);
  jpeg_decompress_struct& codec = jpeg.codec;
  const bool has_inks = codec.out_color_space == JCS_CMYK;
  if (!has_inks) codec.out_color_space = JCS_RGB;
  jpeg_progress_mgr monitor{.progress_monitor = limit_jpeg_scans};
  codec.progress = &monitor;

  Image image{codec.image_width, codec.image_height};
  const size_t row_size = 3 * image.width;
  // Memory is touched row by row, so a header that lies costs nothing.
  image.pixels.reserve(row_size * image.height);
  std::vector<uint8_t> inks(has_inks ? 4 * image.width : 0);
  jpeg.errors.guard([&] {
    jpeg_start_decompress(&codec);
    while (codec.output_scanline < codec.output_height) {
      image.pixels.resize(row_size * (codec.output_scanline + 1));
      uint8_t* rgb = &image.pixels[row_size * codec.output_scanline];
      JSAMPROW row = has_inks ? inks.data() : rgb;
      jpeg_read_scanlines(&codec, &row, 1);
      if (has_inks) inks_to_rgb(row, image.width, rgb);
    }
    jpeg_finish_decompress(&codec);
  });
  return image;
}

std::string encode_jpeg(const Image& image, int quality) {
  JpegCompressor jpeg;
  jpeg_compress_struct& codec = jpeg.codec;
  jpeg.errors.guard([&] {
    jpeg_create_compress(&codec);
    jpeg_mem_dest(&codec, &jpeg.output, &jpeg.output_size);
    codec.image_width = image.width;
    codec.image_height = image.height;
    codec.input_components = 3;
    codec.in_color_space = JCS_RGB;
    jpeg_set_defaults(&codec);
    jpeg_set_quality(&codec, quality, TRUE);
    codec.comp_info[0].h_samp_factor = 1;
    codec.comp_info[0].v_samp_factor = 1;
    codec.optimize_coding = TRUE;
    jpeg_start_compress(&codec, TRUE);
    for (int64_t y = 0; y < image.height; ++y) {
      auto* row = const_cast<uint8_t*>(&image.pixels[3 * y * image.width]);
      jpeg_write_scanlines(&codec, &row, 1);
    }
    jpeg_finish_compress(&codec);
  });
  return {reinterpret_cast<const char*>(jpeg.output), jpeg.output_size};
}

}  // namespace lockstep
