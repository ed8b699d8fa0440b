#include <cstdlib>

#include "media/bytes.h"
#include "media/image_codecs.h"
#include "media/jpeg_codec.h"

namespace lockstep {
namespace {

// Real encoders write about ten scans. Each costs a pass over the whole picture.
constexpr int kMaxJpegScans = 500;

void limit_jpeg_scans(j_common_ptr codec) {
  if (reinterpret_cast<j_decompress_ptr>(codec)->input_scan_number <= kMaxJpegScans) return;
  codec->err->msg_code = JERR_BAD_SCAN_SCRIPT;
  codec->err->msg_parm.i[0] = kMaxJpegScans;
  JpegErrors::on_error(codec);
}

// CMYK values are stored inverted, as Adobe's programs write them and every reader assumes.
void cmyk_to_rgb(const uint8_t* cmyk, int64_t width, uint8_t* rgb) {
  for (int64_t x = 0; x < width; ++x) {
    for (int64_t c = 0; c < 3; ++c) {
      rgb[(3 * x) + c] = divide_by_255(cmyk[(4 * x) + c] * cmyk[(4 * x) + 3]);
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
  return {Format::kJpeg, jpeg.codec.image_width, jpeg.codec.image_height, jpeg.orientation()};
}

Image decode_jpeg(std::string_view bytes) {
  JpegDecompressor jpeg;
  jpeg.read_header(bytes);
  jpeg_decompress_struct& codec = jpeg.codec;
  const bool is_cmyk = codec.out_color_space == JCS_CMYK;
  if (!is_cmyk) codec.out_color_space = JCS_RGB;
  jpeg_progress_mgr monitor{.progress_monitor = limit_jpeg_scans};
  codec.progress = &monitor;

  Image image{codec.image_width, codec.image_height};
  const size_t row_size = 3 * image.width;
  // Memory is touched row by row, so a header that lies costs nothing.
  image.pixels.reserve(row_size * image.height);
  std::vector<uint8_t> cmyk(is_cmyk ? 4 * image.width : 0);
  jpeg.errors.guard([&] {
    jpeg_start_decompress(&codec);
    while (codec.output_scanline < codec.output_height) {
      image.pixels.resize(row_size * (codec.output_scanline + 1));
      uint8_t* rgb = &image.pixels[row_size * codec.output_scanline];
      JSAMPROW row = is_cmyk ? cmyk.data() : rgb;
      jpeg_read_scanlines(&codec, &row, 1);
      if (is_cmyk) cmyk_to_rgb(row, image.width, rgb);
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
