#include "media/image_window.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "core/error.h"
#include "media/image.h"
#include "media/jpeg_codec.h"

namespace lockstep {
namespace {

/// A request in the coordinates of the stored pixels, which EXIF may turn and a decoder shrink.
struct StoredWindow {
  StoredWindow(const WindowRequest& request, int orientation, int64_t shrink)
      : transposed(orientation >= 5),
        reversed_rows(orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7),
        reversed_columns(orientation == 2 || orientation == 3 || orientation >= 7) {
    const auto axis = [&](bool is_height, bool reversed) {
      const auto pick = [&](PixelSize size) { return is_height ? size.height : size.width; };
      const int64_t first = is_height ? request.window.top : request.window.left;
      const int64_t count = is_height ? request.window.height : request.window.width;
      const int64_t size = pick(request.size);
      const int64_t before = pick(request.origin);
      const int64_t after = pick(request.picture) - pick(request.used) - before;
      return ResizeAxis{
          static_cast<double>(pick(request.used)) / static_cast<double>(shrink), size,
          reversed ? size - first - count : first, count,
          static_cast<double>(reversed ? after : before) / static_cast<double>(shrink)};
    };
    const ResizeAxis down = axis(!transposed, reversed_rows);
    const ResizeAxis across = axis(transposed, reversed_columns);
    resizes = request.size != request.used;
    if (resizes) {
      rows = make_taps(down, request.filter);
      columns = make_taps(across, request.filter);
      inputs = {rows.first_input, columns.first_input, rows.end_input - rows.first_input,
                columns.end_input - columns.first_input};
    } else {
      inputs = {static_cast<int64_t>(down.origin) + down.first,
                static_cast<int64_t>(across.origin) + across.first, down.count, across.count};
    }
    outputs = {down.count, across.count};
    (transposed ? reversed_rows : reversed_columns) ^= request.flip;
  }

  bool transposed;
  bool reversed_rows;
  bool reversed_columns;
  bool resizes = false;
  Taps rows;
  Taps columns;
  PixelWindow inputs;
  PixelSize outputs;
};

/// Returns this thread's scratch buffer, which outlives a sample so that it stays in the cache.
uint8_t* thread_pixels(int64_t bytes) {
  thread_local std::vector<uint8_t> pixels;
  constexpr int64_t kMostKept = 64 << 20;  // The buffer shrinks again after a huge picture.
  const int64_t needed = bytes + kPixelSlack;
  if (std::ssize(pixels) < needed || std::ssize(pixels) > std::max(4 * needed, kMostKept)) {
    pixels = std::vector<uint8_t>(needed);
  }
  return pixels.data();
}

/// `pixels` points to the top left pixel of `window.inputs`.
void write_window(const uint8_t* pixels, int64_t stride, const StoredWindow& window,
                  const ChannelLevels& levels, const Planes& out) {
  const auto [height, width] = window.outputs;
  std::vector<uint8_t> scratch(((window.inputs.width + window.columns.count) * kPixelBytes) +
                               kPixelSlack);
  std::vector<uint8_t> resized((width * kPixelBytes) + kPixelSlack);
  std::vector<float> column(window.transposed ? 3 * width : 0);
  for (int64_t y = 0; y < height; ++y) {
    if (window.resizes) {
      resample_row(pixels, stride, window.rows, window.columns, y, scratch.data(), resized.data());
    }
    const uint8_t* row = window.resizes ? resized.data() : pixels + (y * stride);
    const int64_t place = window.reversed_rows ? height - 1 - y : y;
    if (!window.transposed) {
      pixels_to_planes(row, width, window.reversed_columns, levels,
                       out.data + (place * out.row_stride), out.plane_stride);
      continue;
    }
    pixels_to_planes(row, width, window.reversed_columns, levels, column.data(), width);
    for (int64_t channel = 0; channel < 3; ++channel) {
      float* top = out.data + (channel * out.plane_stride) + place;
      for (int64_t x = 0; x < width; ++x) top[x * out.row_stride] = column[(channel * width) + x];
    }
  }
}

int64_t decoder_shrink(const WindowRequest& request) {
  if (!request.shrink_in_decoder) return 1;
  const int64_t factor =
      std::min(request.used.height / request.size.height, request.used.width / request.size.width);
  return static_cast<int64_t>(std::bit_floor<uint64_t>(std::clamp<int64_t>(factor / 2, 1, 8)));
}

void require_size(PixelSize found, PixelSize expected) {
  if (found == expected) return;
  fail_input("it is {}x{}, not {}x{}", found.height, found.width, expected.height, expected.width);
}

/// Returns false for the rare kinds that libjpeg cannot crop or turn into RGB.
bool decode_jpeg_window(std::string_view file, const WindowRequest& request, const Planes& out) {
  JpegDecompressor jpeg;
  jpeg.read_header(file);
  jpeg_decompress_struct& codec = jpeg.codec;
  const bool is_lossless =
      codec.quant_tbl_ptrs[codec.comp_info[0].quant_tbl_no % NUM_QUANT_TBLS] == nullptr;
  if (is_lossless || (codec.out_color_space != JCS_RGB && codec.out_color_space != JCS_GRAYSCALE))
    return false;
  const int orientation = jpeg.orientation();
  require_size(orientation >= 5 ? PixelSize{codec.image_width, codec.image_height}
                                : PixelSize{codec.image_height, codec.image_width},
               request.picture);
  const int64_t shrink = decoder_shrink(request);
  const StoredWindow window(request, orientation, shrink);
  const PixelWindow& inputs = window.inputs;

  codec.out_color_space = JCS_EXT_RGBX;
  codec.scale_denom = shrink;
  // Chroma is interpolated, so the crop's own edges must lie outside the window.
  constexpr int64_t kMargin = 4;
  auto left = static_cast<JDIMENSION>(std::max<int64_t>(inputs.left - kMargin, 0));
  JDIMENSION width = 0;
  jpeg.errors.guard([&] {
    jpeg_start_decompress(&codec);
    width = std::min<int64_t>(inputs.left + inputs.width + kMargin, codec.output_width) - left;
    jpeg_crop_scanline(&codec, &left, &width);
  });
  const int64_t stride = width * kPixelBytes;
  uint8_t* pixels = thread_pixels(inputs.height * stride);
  std::vector<JSAMPROW> rows(inputs.height);
  for (int64_t y = 0; y < inputs.height; ++y) rows[y] = pixels + (y * stride);
  jpeg.errors.guard([&] {
    jpeg_skip_scanlines(&codec, inputs.top);
    for (size_t done = 0; done < rows.size();) {
      done += jpeg_read_scanlines(&codec, &rows[done], rows.size() - done);
    }
  });
  write_window(pixels + ((inputs.left - left) * kPixelBytes), stride, window, request.levels, out);
  return true;
}

}  // namespace

void decode_window(std::string_view file, const WindowRequest& request, const Planes& out) {
  if (sniff_format(file) == Format::kJpeg && decode_jpeg_window(file, request, out)) return;
  // The caller knows the size, and has accepted it.
  const Image image = decode_image(
      file, {request.picture.height * request.picture.width, std::numeric_limits<int64_t>::max()});
  require_size({image.height, image.width}, request.picture);
  rgb_window(image.pixels.data(), request, out);
}

void rgb_window(const uint8_t* rgb, const WindowRequest& request, const Planes& out) {
  const StoredWindow window(request, 1, 1);
  const PixelWindow& inputs = window.inputs;
  const int64_t stride = inputs.width * kPixelBytes;
  uint8_t* pixels = thread_pixels(inputs.height * stride);
  for (int64_t y = 0; y < inputs.height; ++y) {
    rgb_to_pixels(rgb + ((((inputs.top + y) * request.picture.width) + inputs.left) * 3),
                  inputs.width, pixels + (y * stride));
  }
  write_window(pixels, stride, window, request.levels, out);
}

}  // namespace lockstep
