// libtiff undoes the container and the compression. The samples are read here, because its own
// conversion keeps only 8 bits, loses a palette's indices, and drops bands in silence.

#include <tiffio.h>

#include <algorithm>
#include <array>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <memory>
#include <span>

#include "media/bytes.h"
#include "media/image_codecs.h"

namespace lockstep {
namespace {

constexpr int kMostTiffDirectories = 64;

class TiffFile {
 public:
  explicit TiffFile(std::string_view bytes) : file_{bytes} {
    const std::unique_ptr<TIFFOpenOptions, void (*)(TIFFOpenOptions*)> options(
        TIFFOpenOptionsAlloc(), TIFFOpenOptionsFree);
    if (!options) throw std::bad_alloc();
    TIFFOpenOptionsSetErrorHandlerExtR(options.get(), on_error, this);
    TIFFOpenOptionsSetWarningHandlerExtR(options.get(), on_warning, this);
    tiff_.reset(TIFFClientOpenExt(
        "the file", "rm", &file_,
        [](thandle_t self, void* out, tmsize_t size) -> tmsize_t {
          return static_cast<MemoryFile*>(self)->read(out, size);
        },
        [](thandle_t, void*, tmsize_t) -> tmsize_t { return -1; },
        [](thandle_t self, toff_t offset, int whence) -> toff_t {
          return static_cast<MemoryFile*>(self)->seek(static_cast<int64_t>(offset), whence);
        },
        [](thandle_t) { return 0; },
        [](thandle_t self) -> toff_t { return static_cast<MemoryFile*>(self)->bytes.size(); },
        nullptr, nullptr, options.get()));
    require(tiff_ != nullptr);
  }
  TiffFile(const TiffFile&) = delete;
  TiffFile& operator=(const TiffFile&) = delete;

  TIFF* get() const { return tiff_.get(); }

  template <class Number>
  Number tag(uint32_t name, Number absent = 0) const {
    TIFFGetField(get(), name, &absent);
    return absent;
  }

  /// Throws the library's first complaint unless the step succeeded.
  void require(bool succeeded) {
    if (!succeeded) {
      fail_input("truncated or damaged: {}",
                 complained() ? reason_.data() : "its pixels cannot be read");
    }
    reason_[0] = '\0';  // Complaints about tags that do not matter are dropped.
  }
  bool complained() const { return reason_[0] != '\0'; }

 private:
  static int on_error(TIFF* /*tiff*/, void* self, const char* /*module*/, const char* text,
                      va_list values) {
    auto& file = *static_cast<TiffFile*>(self);
    if (!file.complained()) std::vsnprintf(file.reason_.data(), file.reason_.size(), text, values);
    return 1;
  }

  // These codecs only warn when they lose pixels.
  static int on_warning(TIFF* tiff, void* self, const char* module, const char* text,
                        va_list values) {
    const std::string_view codec = module != nullptr ? module : "";
    const bool loses_pixels =
        codec == "JPEGLib" || codec.starts_with("Fax") || codec.starts_with("PackBits");
    return loses_pixels ? on_error(tiff, self, module, text, values) : 1;
  }

  MemoryFile file_;
  std::array<char, 200> reason_{};
  std::unique_ptr<TIFF, void (*)(TIFF*)> tiff_{nullptr, TIFFClose};
};

struct TiffLayout {
  explicit TiffLayout(const TiffFile& tiff)
      : width(tiff.tag<uint32_t>(TIFFTAG_IMAGEWIDTH)),
        height(tiff.tag<uint32_t>(TIFFTAG_IMAGELENGTH)),
        channels(tiff.tag<uint16_t>(TIFFTAG_SAMPLESPERPIXEL, 1)),
        bits(tiff.tag<uint16_t>(TIFFTAG_BITSPERSAMPLE, 1)),
        numbers(tiff.tag<uint16_t>(TIFFTAG_SAMPLEFORMAT, SAMPLEFORMAT_UINT)),
        colours(tiff.tag<uint16_t>(TIFFTAG_PHOTOMETRIC, PHOTOMETRIC_MINISBLACK)),
        compression(tiff.tag<uint16_t>(TIFFTAG_COMPRESSION, COMPRESSION_NONE)),
        in_planes(tiff.tag<uint16_t>(TIFFTAG_PLANARCONFIG) == PLANARCONFIG_SEPARATE) {
    uint16_t count = 0;
    const uint16_t* extras = nullptr;
    if (TIFFGetField(tiff.get(), TIFFTAG_EXTRASAMPLES, &count, &extras) == 1 && count == 1) {
      alpha = extras[0];
    }
  }

  bool has_alpha() const { return alpha != EXTRASAMPLE_UNSPECIFIED; }
  bool is_grey() const {
    return colours == PHOTOMETRIC_MINISBLACK || colours == PHOTOMETRIC_MINISWHITE;
  }
  bool has_palette() const { return colours == PHOTOMETRIC_PALETTE; }
  /// Whether the samples are levels or indices, as CMYK, YCbCr and Lab are not.
  bool is_plain() const { return is_grey() || has_palette() || colours == PHOTOMETRIC_RGB; }

  int64_t width;
  int64_t height;
  int64_t channels;
  int bits;
  int numbers;
  int colours;
  int compression;
  bool in_planes;
  int alpha = EXTRASAMPLE_UNSPECIFIED;
};

// Smaller copies of the picture may follow it, as thumbnails and the levels of a pyramid do.
void require_one_page(TiffFile& tiff) {
  const auto is_copy = [&] {
    return (tiff.tag<uint32_t>(TIFFTAG_SUBFILETYPE) & FILETYPE_REDUCEDIMAGE) != 0;
  };
  if (is_copy()) {
    fail_input("unsupported: it starts with a preview, as a camera's raw file does; save a PNG");
  }
  bool has_pages = tiff.tag<uint32_t>(TIFFTAG_IMAGEDEPTH, 1) > 1;
  for (int i = 1; !has_pages && TIFFLastDirectory(tiff.get()) == 0; ++i) {
    tiff.require(TIFFReadDirectory(tiff.get()) == 1);
    has_pages = !is_copy() || i == kMostTiffDirectories;
  }
  if (has_pages) {
    fail_input(
        "unsupported: it has several pages; save each as a file, or the stack as NPY for "
        "`pack arrays`");
  }
}

void check_tiff_samples(const TiffLayout& layout, RasterUse use) {
  constexpr std::string_view kCure = "save it as NPY for `pack arrays`";
  const bool is_signed = layout.numbers == SAMPLEFORMAT_INT;
  if (layout.numbers != SAMPLEFORMAT_UINT && !is_signed) {
    fail_input("unsupported: its samples are floats; {}, or as 16-bit integers", kCure);
  }
  const bool is_usual = !is_signed && layout.bits >= 1 && layout.bits <= 16;
  const bool is_whole_word =
      layout.bits == 8 || layout.bits == 16 || layout.bits == 32 || layout.bits == 64;
  if (!is_usual && !(use == RasterUse::kMask && is_whole_word && layout.channels == 1)) {
    fail_input("unsupported: its samples are {} {}-bit integers; {}, or as unsigned 16-bit ones",
               is_signed ? "signed" : "unsigned", layout.bits, kCure);
  }
  const int64_t colours = layout.is_grey() || layout.has_palette()  ? 1
                          : layout.colours == PHOTOMETRIC_SEPARATED ? 4
                                                                    : 3;
  if (layout.channels != colours + (layout.is_plain() && layout.has_alpha() ? 1 : 0)) {
    fail_input("unsupported: its {} bands are not grey or colour with or without alpha; {}",
               layout.channels, kCure);
  }
  if (TIFFIsCODECConfigured(layout.compression) == 0) {
    fail_input("unsupported: its compression is number {}; save it with LZW or Deflate",
               layout.compression);
  }
  const bool is_lossy =
      layout.compression == COMPRESSION_JPEG || layout.compression == COMPRESSION_OJPEG;
  if (use == RasterUse::kMask && is_lossy) fail_input("{}", kLossyMask);
  if (!layout.is_plain() && (use == RasterUse::kMask || layout.bits != 8)) {
    fail_input("unsupported: its colours are CMYK, YCbCr or the like; save it as {}",
               use == RasterUse::kMask ? "a palette or grey PNG of class numbers" : "RGB");
  }
}

template <class Number>
Number number_in_row(const uint8_t* row, int64_t index) {
  Number number = 0;
  std::memcpy(&number, row + (index * sizeof(Number)), sizeof(Number));
  return number;
}

// Only a mask may have signed or wide samples, and each must be a class number.
uint16_t wide_sample(const TiffLayout& layout, const uint8_t* row, int64_t index) {
  const int64_t value = layout.bits == 8    ? int64_t{number_in_row<int8_t>(row, index)}
                        : layout.bits == 16 ? number_in_row<int16_t>(row, index)
                        : layout.bits == 32 ? number_in_row<int32_t>(row, index)
                                            : number_in_row<int64_t>(row, index);
  if (value < 0 || value > UINT16_MAX) {
    fail_input("out of range: it holds {}, but a mask's classes are 0 to 65535", value);
  }
  return static_cast<uint16_t>(value);
}

// Whole words are in the machine's order by now. Other samples are packed, high bits first.
uint16_t tiff_sample(const TiffLayout& layout, const uint8_t* row, int64_t index) {
  if (layout.bits > 16 || layout.numbers == SAMPLEFORMAT_INT)
    return wide_sample(layout, row, index);
  if (layout.bits == 8) return row[index];
  if (layout.bits == 16) return number_in_row<uint16_t>(row, index);
  const int64_t end = (index + 1) * layout.bits;
  uint32_t window = 0;
  for (int64_t at = (end - layout.bits) / 8; at * 8 < end; ++at) window = (window << 8U) | row[at];
  return static_cast<uint16_t>((window >> ((8 - (end % 8)) % 8)) & ((1U << layout.bits) - 1));
}

/// The size of a tile, or of a strip, which is a tile as wide as the picture.
struct TiffBlock {
  TiffBlock(const TiffFile& tiff, const TiffLayout& layout, const DecodeLimits& limits)
      : is_tile(TIFFIsTiled(tiff.get()) != 0),
        width(is_tile ? tiff.tag<uint32_t>(TIFFTAG_TILEWIDTH) : layout.width),
        height(is_tile ? tiff.tag<uint32_t>(TIFFTAG_TILELENGTH)
                       : std::min<int64_t>(tiff.tag<uint32_t>(TIFFTAG_ROWSPERSTRIP, UINT32_MAX),
                                           layout.height)),
        channels(layout.in_planes ? 1 : layout.channels),
        row_bytes(((width * channels * layout.bits) + 7) / 8) {
    constexpr int64_t kMostOverhang = 4096;
    if (width < 1 || height < 1 || width > layout.width + kMostOverhang ||
        height > layout.height + kMostOverhang) {
      fail_input("damaged: its {}x{} pixels are cut into parts of {}x{}", layout.width,
                 layout.height, width, height);
    }
    check_byte_limit("a strip or tile takes",
                     static_cast<double>(row_bytes) * static_cast<double>(height), limits);
  }

  bool is_tile;
  int64_t width;
  int64_t height;
  int64_t channels;
  int64_t row_bytes;
};

Raster read_tiff_samples(TiffFile& tiff, const TiffLayout& layout, const TiffBlock& block) {
  Raster raster{layout.width, layout.height, layout.channels, layout.bits > 8 ? 16 : 8,
                std::vector<uint16_t>(layout.width * layout.height * layout.channels)};
  std::vector<uint8_t> bytes(block.row_bytes * block.height);
  const auto read = block.is_tile ? TIFFReadEncodedTile : TIFFReadEncodedStrip;
  const int64_t step = layout.channels / block.channels;
  uint32_t number = 0;
  for (int64_t plane = 0; plane < step; ++plane) {
    for (int64_t top = 0; top < layout.height; top += block.height) {
      const int64_t rows = std::min(block.height, layout.height - top);
      for (int64_t left = 0; left < layout.width; left += block.width) {
        const tmsize_t size = (block.is_tile ? block.height : rows) * block.row_bytes;
        tiff.require(read(tiff.get(), number++, bytes.data(), size) == size && !tiff.complained());
        const int64_t count = std::min(block.width, layout.width - left) * block.channels;
        for (int64_t y = 0; y < rows; ++y) {
          const uint8_t* row = &bytes[y * block.row_bytes];
          uint16_t* out =
              &raster.samples[((((top + y) * layout.width) + left) * layout.channels) + plane];
          for (int64_t i = 0; i < count; ++i) out[i * step] = tiff_sample(layout, row, i);
        }
      }
    }
  }
  return raster;
}

Raster read_tiff_as_rgb(TiffFile& tiff, const TiffLayout& layout) {
  std::vector<uint32_t> pixels(layout.width * layout.height);
  // Asked for the file's own orientation, the library leaves the pixels in their stored order.
  const int orientation = tiff.tag<uint16_t>(TIFFTAG_ORIENTATION, ORIENTATION_TOPLEFT);
  tiff.require(TIFFReadRGBAImageOriented(tiff.get(), layout.width, layout.height, pixels.data(),
                                         orientation, /*stop=*/1) == 1 &&
               !tiff.complained());
  Raster raster{layout.width, layout.height, 3, 8};
  raster.samples.reserve(3 * pixels.size());
  for (const uint32_t pixel : pixels) {
    for (const uint32_t shift : {0U, 8U, 16U}) raster.samples.push_back((pixel >> shift) & 255U);
  }
  return raster;
}

void stretch_levels(const TiffLayout& layout, Raster& raster) {
  const uint32_t most = (1U << layout.bits) - 1;
  const uint32_t white = (1U << raster.bits) - 1;
  if (most != white) {
    for (uint16_t& level : raster.samples) level = ((level * white) + (most / 2)) / most;
  }
  if (layout.colours != PHOTOMETRIC_MINISWHITE) return;
  for (size_t at = 0; at < raster.samples.size(); at += raster.channels) {
    raster.samples[at] = white - raster.samples[at];
  }
}

Raster paint_palette(TiffFile& tiff, const TiffLayout& layout, const Raster& indices) {
  const uint16_t* red = nullptr;
  const uint16_t* green = nullptr;
  const uint16_t* blue = nullptr;
  tiff.require(TIFFGetField(tiff.get(), TIFFTAG_COLORMAP, &red, &green, &blue) == 1);
  const std::array maps = {red, green, blue};
  const uint32_t entries = 1U << layout.bits;
  // The standard's colours have 16 bits, but some writers give 8.
  const bool is_wide = std::ranges::any_of(
      maps, [&](const uint16_t* map) { return std::ranges::max(std::span(map, entries)) > 255; });
  Raster raster{indices.width, indices.height, indices.channels + 2, 8};
  raster.samples.reserve(raster.width * raster.height * raster.channels);
  for (size_t at = 0; at < indices.samples.size(); at += indices.channels) {
    for (const uint16_t* map : maps) {
      raster.samples.push_back(map[indices.samples[at]] >> (is_wide ? 8 : 0));
    }
    if (layout.has_alpha()) raster.samples.push_back(indices.samples[at + 1] * 255 / (entries - 1));
  }
  return raster;
}

}  // namespace

ImageInfo probe_tiff(std::string_view bytes) {
  TiffFile tiff(bytes);
  const TiffLayout layout(tiff);
  const int orientation = tiff.tag<uint16_t>(TIFFTAG_ORIENTATION, 1);
  require_one_page(tiff);
  return {Format::kTiff, layout.width, layout.height,
          orientation >= 1 && orientation <= 8 ? orientation : 1,
          layout.bits > 8 && !layout.has_palette() ? 16 : 8};
}

Raster decode_tiff_raster(std::string_view bytes, RasterUse use, const DecodeLimits& limits) {
  TiffFile tiff(bytes);
  const TiffLayout layout(tiff);
  check_tiff_samples(layout, use);
  check_raster_size(layout.width, layout.height, layout.channels, limits);
  const TiffBlock block(tiff, layout, limits);
  if (!layout.is_plain()) return read_tiff_as_rgb(tiff, layout);
  Raster raster = read_tiff_samples(tiff, layout, block);
  if (use == RasterUse::kMask) return raster;
  if (layout.has_palette()) {
    raster = paint_palette(tiff, layout, raster);
  } else {
    stretch_levels(layout, raster);
  }
  composite_over_white(raster, layout.alpha == EXTRASAMPLE_ASSOCALPHA);
  return raster;
}

Image decode_tiff(std::string_view bytes, const DecodeLimits& limits) {
  const Raster raster = decode_tiff_raster(bytes, RasterUse::kPicture, limits);
  Image image{raster.width, raster.height, std::vector<uint8_t>(3 * raster.width * raster.height)};
  for (size_t at = 0; at < image.pixels.size(); ++at) {
    const unsigned level = raster.samples[raster.channels == 3 ? at : at / 3];
    image.pixels[at] = static_cast<uint8_t>(raster.bits == 8 ? level : (level + 128) / 257);
  }
  return image;
}

}  // namespace lockstep
