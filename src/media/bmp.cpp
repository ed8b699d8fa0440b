// python/lockstep/store/bmp.py must give the same pixels as this decoder.

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "media/bytes.h"
#include "media/image_codecs.h"

namespace lockstep {
namespace {

constexpr size_t kBmpFileHeader = 14;
constexpr uint64_t kBmpPlain = 0;
constexpr uint64_t kBmpRle8 = 1;
constexpr uint64_t kBmpRle4 = 2;
constexpr uint64_t kBmpMasks = 3;
constexpr uint64_t kBmpAlphaMasks = 6;

struct BmpLayout {
  int64_t width = 0;
  int64_t height = 0;
  bool top_down = false;
  uint64_t bits = 0;
  uint64_t compression = kBmpPlain;
  std::array<uint64_t, 4> masks{};  // The masks select red, green, blue and alpha.
  std::array<std::array<uint8_t, 3>, 256> palette{};
  std::string_view data;

  bool is_rle() const { return compression == kBmpRle8 || compression == kBmpRle4; }
  bool has_masks() const { return compression == kBmpMasks || compression == kBmpAlphaMasks; }
  int64_t shown_row(int64_t stored) const { return top_down ? stored : height - 1 - stored; }
  uint64_t row_size() const { return ((width * bits) + 31) / 32 * 4; }
};

void check_bmp_encoding(const BmpLayout& bmp) {
  const uint64_t bits = bmp.bits;
  if ((bmp.compression == kBmpPlain && (bits == 24 || (std::has_single_bit(bits) && bits <= 32))) ||
      (bmp.compression == kBmpRle8 && bits == 8) || (bmp.compression == kBmpRle4 && bits == 4) ||
      (bmp.has_masks() && (bits == 16 || bits == 32))) {
    return;
  }
  fail_input("unsupported: a BMP of {} bits a pixel with compression {}", bits, bmp.compression);
}

void read_bmp_masks(std::string_view bytes, uint64_t header_size, BmpLayout& bmp) {
  if (!bmp.has_masks()) {
    bmp.masks = bmp.bits == 16 ? std::array<uint64_t, 4>{0x7c00, 0x3e0, 0x1f, 0}
                               : std::array<uint64_t, 4>{0xff0000, 0xff00, 0xff, 0};
    return;
  }
  const size_t count = header_size >= 56 || bmp.compression == kBmpAlphaMasks ? 4 : 3;
  for (size_t i = 0; i < count; ++i) bmp.masks[i] = little_at(bytes, 54 + (4 * i), 4);
}

BmpLayout parse_bmp(std::string_view bytes) {
  BmpLayout bmp;
  const uint64_t header_size = little_at(bytes, kBmpFileHeader, 4);
  const bool is_os2 = header_size == 12;
  if (is_os2) {
    bmp.width = static_cast<int64_t>(little_at(bytes, 18, 2));
    bmp.height = static_cast<int64_t>(little_at(bytes, 20, 2));
    bmp.bits = little_at(bytes, 24, 2);
  } else {
    bmp.width = static_cast<int32_t>(little_at(bytes, 18, 4));
    bmp.height = static_cast<int32_t>(little_at(bytes, 22, 4));
    bmp.bits = little_at(bytes, 28, 2);
    if (header_size >= 40) bmp.compression = little_at(bytes, 30, 4);
  }
  bmp.top_down = bmp.height < 0;
  bmp.height = std::abs(bmp.height);
  check_bmp_encoding(bmp);
  read_bmp_masks(bytes, header_size, bmp);

  uint64_t data_start = little_at(bytes, 10, 4);
  if (data_start > bytes.size()) fail_input("truncated: the file ends before its pixels start");
  if (data_start < kBmpFileHeader + header_size)
    fail_input("damaged: its pixels overlap its header");
  const size_t entry_size = is_os2 ? 3 : 4;
  size_t at = kBmpFileHeader + header_size;
  if (data_start == at && bmp.bits <= 8 && !bmp.is_rle()) {
    // Some writers state where the palette starts in place of where the pixels do.
    const uint64_t colours = header_size >= 40 ? little_at(bytes, 46, 4) : 0;
    const uint64_t end = at + ((colours > 0 ? colours : uint64_t{1} << bmp.bits) * entry_size);
    if (end <= bytes.size() && bmp.row_size() * bmp.height <= bytes.size() - end) data_start = end;
  }
  bmp.data = bytes.substr(data_start);
  for (size_t i = 0; i < bmp.palette.size() && at + entry_size <= data_start; ++i) {
    const uint8_t* entry = unsigned_data(bytes) + at;
    bmp.palette[i] = {entry[2], entry[1], entry[0]};
    at += entry_size;
  }
  return bmp;
}

// Returns the `index`-th value of `bits` bits. The first lies in a byte's high bits.
uint8_t packed_index(const uint8_t* row, uint64_t index, uint64_t bits) {
  const uint64_t bit = index * bits;
  return (row[bit / 8] >> (8 - bits - (bit % 8))) & ((1U << bits) - 1);
}

void paint_bmp_pixel(const BmpLayout& bmp, int64_t x, int64_t y, uint8_t index, Image& image) {
  if (x >= bmp.width || y >= bmp.height) return;
  std::memcpy(&image.pixels[3 * ((bmp.shown_row(y) * bmp.width) + x)], bmp.palette[index].data(),
              3);
}

// Pixels that the runs pass over keep the palette's first colour.
Image decode_bmp_rle(const BmpLayout& bmp) {
  Image image{bmp.width, bmp.height, std::vector<uint8_t>(3 * bmp.width * bmp.height)};
  for (size_t i = 0; i < image.pixels.size(); ++i) image.pixels[i] = bmp.palette[0][i % 3];
  size_t at = 0;
  const auto take = [&](size_t size) {
    if (at + size > bmp.data.size()) fail_input("truncated: the file ends before the picture does");
    at += size;
    return unsigned_data(bmp.data) + at - size;
  };
  int64_t x = 0;
  for (int64_t y = 0; y < bmp.height && (y + 1 < bmp.height || x < bmp.width);) {
    const uint8_t* code = take(2);
    if (code[0] > 0) {
      for (uint64_t i = 0; i < code[0]; ++i) {
        paint_bmp_pixel(bmp, x++, y, packed_index(code + 1, i % (8 / bmp.bits), bmp.bits), image);
      }
    } else if (code[1] == 0) {
      x = 0;
      ++y;
    } else if (code[1] == 1) {
      break;
    } else if (code[1] == 2) {
      const uint8_t* move = take(2);
      x += move[0];
      y += move[1];
    } else {
      const uint8_t* literal = take(((code[1] * bmp.bits) + 15) / 16 * 2);
      for (uint64_t i = 0; i < code[1]; ++i) {
        paint_bmp_pixel(bmp, x++, y, packed_index(literal, i, bmp.bits), image);
      }
    }
  }
  return image;
}

uint8_t masked_level(uint64_t pixel, uint64_t mask) {
  if (mask == 0) return 0;
  const int shift = std::countr_zero(mask);
  const uint64_t level = (pixel & mask) >> shift;
  return mask >> shift == 255 ? level : level * 255 / (mask >> shift);
}

Image decode_bmp_colours(const BmpLayout& bmp) {
  Image image{bmp.width, bmp.height, std::vector<uint8_t>(4 * bmp.width * bmp.height)};
  bool uses_alpha = false;
  for (int64_t y = 0; y < bmp.height; ++y) {
    uint8_t* out = &image.pixels[4 * bmp.shown_row(y) * bmp.width];
    for (int64_t x = 0; x < bmp.width; ++x, out += 4) {
      const uint64_t pixel =
          little_at(bmp.data, (y * bmp.row_size()) + (x * bmp.bits / 8), bmp.bits / 8);
      for (size_t c = 0; c < 4; ++c) out[c] = masked_level(pixel, bmp.masks[c]);
      uses_alpha = uses_alpha || out[3] != 0;
    }
  }
  // Many writers declare an alpha channel and leave it zero, meaning opaque.
  for (size_t i = 3; !uses_alpha && i < image.pixels.size(); i += 4) image.pixels[i] = 255;
  composite_over_white(image);
  return image;
}

Image paint_bmp(const BmpLayout& bmp) {
  if (bmp.is_rle()) return decode_bmp_rle(bmp);
  // The last row may lack its padding.
  const uint64_t size = (bmp.row_size() * (bmp.height - 1)) + (((bmp.width * bmp.bits) + 7) / 8);
  if (size > bmp.data.size()) {
    fail_input("truncated: its header states {} bytes of pixels, but it has {}", size,
               bmp.data.size());
  }
  if (bmp.bits > 8) return decode_bmp_colours(bmp);
  Image image{bmp.width, bmp.height, std::vector<uint8_t>(3 * bmp.width * bmp.height)};
  for (int64_t y = 0; y < bmp.height; ++y) {
    const uint8_t* row = unsigned_data(bmp.data) + (y * bmp.row_size());
    for (int64_t x = 0; x < bmp.width; ++x) {
      paint_bmp_pixel(bmp, x, y, packed_index(row, x, bmp.bits), image);
    }
  }
  return image;
}

}  // namespace

ImageInfo probe_bmp(std::string_view bytes) {
  const BmpLayout bmp = parse_bmp(bytes);
  return {Format::kBmp, bmp.width, bmp.height};
}

Image decode_bmp(std::string_view bytes) {
  return paint_bmp(parse_bmp(bytes));
}

Image decode_bmp_indices(std::string_view bytes) {
  BmpLayout bmp = parse_bmp(bytes);
  for (size_t i = 0; i < bmp.palette.size(); ++i) bmp.palette[i].fill(static_cast<uint8_t>(i));
  return paint_bmp(bmp);
}

}  // namespace lockstep
