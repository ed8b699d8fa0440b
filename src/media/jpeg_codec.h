#pragma once

#include <cstdio>  // jpeglib.h needs this first.
// clang-format off
#include <jpeglib.h>
#include <jerror.h>
// clang-format on

#include <array>
#include <csetjmp>

#include "core/error.h"
#include "media/bytes.h"
#include "media/image_codecs.h"

/// These classes wrap libjpeg with exceptions and destructors.
namespace lockstep {

/// Turns libjpeg's errors, and those of its warnings that mean lost pixels, into exceptions.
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

  /// Returns the EXIF orientation, once the header is read.
  int orientation() const {
    for (const auto* marker = codec.marker_list; marker != nullptr; marker = marker->next) {
      const std::string_view data(reinterpret_cast<const char*>(marker->data), marker->data_length);
      if (data.starts_with("Exif")) return exif_orientation(data);
    }
    return 1;
  }

  JpegErrors errors;
  jpeg_decompress_struct codec{};
};

}  // namespace lockstep
