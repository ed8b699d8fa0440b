#include <webp/decode.h>
#include <webp/demux.h>

#include <memory>

#include "media/bytes.h"
#include "media/image_codecs.h"

namespace lockstep {
namespace {

Image first_webp_frame(std::string_view bytes) {
  const WebPData data = {unsigned_data(bytes), bytes.size()};
  // The decoder's default output is RGBA, on a transparent canvas.
  const std::unique_ptr<WebPAnimDecoder, void (*)(WebPAnimDecoder*)> decoder(
      WebPAnimDecoderNew(&data, nullptr), WebPAnimDecoderDelete);
  WebPAnimInfo info{};
  uint8_t* canvas = nullptr;
  int time = 0;
  if (!decoder || WebPAnimDecoderGetInfo(decoder.get(), &info) == 0 ||
      WebPAnimDecoderGetNext(decoder.get(), &canvas, &time) == 0) {
    fail_input("damaged: its first frame cannot be decoded");
  }
  Image image{info.canvas_width, info.canvas_height};
  image.pixels.assign(canvas, canvas + (4 * image.width * image.height));
  composite_over_white(image);
  return image;
}

}  // namespace

ImageInfo probe_webp(std::string_view bytes) {
  if (const uint64_t size = little_at(bytes, 4, 4) + 8; size > bytes.size()) {
    fail_input("truncated: its header states {} bytes, but it has {}", size, bytes.size());
  }
  const WebPData data = {unsigned_data(bytes), bytes.size()};
  const std::unique_ptr<WebPDemuxer, void (*)(WebPDemuxer*)> chunks(WebPDemux(&data),
                                                                    WebPDemuxDelete);
  if (!chunks) fail_input("damaged: its WebP chunks cannot be read");
  ImageInfo info{Format::kWebp, WebPDemuxGetI(chunks.get(), WEBP_FF_CANVAS_WIDTH),
                 WebPDemuxGetI(chunks.get(), WEBP_FF_CANVAS_HEIGHT)};
  WebPChunkIterator exif{};
  if (WebPDemuxGetChunk(chunks.get(), "EXIF", 1, &exif) != 0) {
    info.orientation =
        exif_orientation({reinterpret_cast<const char*>(exif.chunk.bytes), exif.chunk.size});
    WebPDemuxReleaseChunkIterator(&exif);
  }
  return info;
}

Image decode_webp(std::string_view bytes) {
  WebPBitstreamFeatures features{};
  if (WebPGetFeatures(unsigned_data(bytes), bytes.size(), &features) != VP8_STATUS_OK) {
    fail_input("damaged: its WebP header cannot be read");
  }
  if (features.has_animation != 0) return first_webp_frame(bytes);
  const bool has_alpha = features.has_alpha != 0;
  const int row_size = (has_alpha ? 4 : 3) * features.width;
  Image image{features.width, features.height};
  image.pixels.resize(row_size * image.height);
  const auto decode = has_alpha ? WebPDecodeRGBAInto : WebPDecodeRGBInto;
  if (decode(unsigned_data(bytes), bytes.size(), image.pixels.data(), image.pixels.size(),
             row_size) == nullptr) {
    fail_input("damaged: its pixels cannot be decoded");
  }
  if (has_alpha) composite_over_white(image);
  return image;
}

}  // namespace lockstep
