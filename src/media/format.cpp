#include "media/format.h"

#include <zlib.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <string>

#include "core/text.h"
#include "media/bytes.h"

namespace lockstep {
namespace {

using namespace std::string_view_literals;

constexpr size_t kHeadSize = 8192;

struct Signature {
  std::string_view start;
  Format format;
};

constexpr std::array kSignatures = {
    Signature{"\xff\xd8\xff", Format::kJpeg},
    Signature{"\x89PNG\r\n\x1a\n", Format::kPng},
    Signature{"fLaC", Format::kFlac},
    Signature{"\x93NUMPY", Format::kNpy},
    Signature{".snd", Format::kOtherAudio},
    Signature{"NIST_1A\n", Format::kOtherAudio},
    Signature{"riff\x2e\x91\xcf\x11", Format::kOtherAudio},
    Signature{"GIF87a", Format::kGif},
    Signature{"GIF89a", Format::kGif},
    Signature{"II*\0"sv, Format::kTiff},
    Signature{"MM\0*"sv, Format::kTiff},
    Signature{"II+\0\x08\0"sv, Format::kTiff},
    Signature{"MM\0+\0\x08"sv, Format::kTiff},
    Signature{"\x1a\x45\xdf\xa3", Format::kMatroska},
    Signature{"caff\0\x01"sv, Format::kCaf},
};

bool is_one_of(std::string_view text, std::initializer_list<std::string_view> choices) {
  return std::ranges::find(choices, text) != choices.end();
}

// Containers say what they hold after their own name and size.
Format container_format(std::string_view head) {
  if (head.size() < 12) return Format::kUnknown;
  const std::string_view outer = head.substr(0, 4);
  const std::string_view inner = head.substr(8, 4);
  if (is_one_of(outer, {"RIFF", "RIFX", "RF64", "BW64"}) && inner == "WAVE") return Format::kWav;
  if (outer == "RIFF" && inner == "WEBP") return Format::kWebp;
  if (outer == "FORM" && is_one_of(inner, {"AIFF", "AIFC"})) return Format::kOtherAudio;
  if (outer == "OggS") return Format::kOgg;
  if (outer == "RIFF" && inner == "AVI ") return Format::kAvi;
  // QuickTime's older files do not name their type. Text has no zero in front of such words.
  const std::string_view box = head.substr(4, 4);
  if (box == "mdat" || (head[0] == '\0' && is_one_of(box, {"moov", "wide"}))) return Format::kMp4;
  if (head[0] != '\0' || box != "ftyp" || inner == "crx ") return Format::kUnknown;
  const bool is_picture =
      is_one_of(inner, {"heic", "heix", "hevc", "mif1", "msf1", "avif", "avis"});
  return is_picture ? Format::kHeif : Format::kMp4;
}

bool looks_like_bmp(std::string_view head) {
  if (head.size() < 18 || !head.starts_with("BM")) return false;
  constexpr std::array<uint64_t, 8> kHeaderSizes = {12, 16, 40, 52, 56, 64, 108, 124};
  return std::ranges::find(kHeaderSizes, little_at(head, 14, 4)) != kHeaderSizes.end();
}

bool looks_like_idx(std::string_view head) {
  return head.size() >= 8 && head.starts_with("\0\0"sv) &&
         "\x08\x09\x0b\x0c\x0d\x0e"sv.find(head[2]) != std::string_view::npos && head[3] >= 1 &&
         head[3] <= 8;
}

bool looks_like_npz(std::string_view head) {
  return head.size() >= 30 && head.starts_with("PK\x03\x04") &&
         head.substr(30, little_at(head, 26, 2)).ends_with(".npy");
}

// A user block, such as MATLAB's, may stand before the signature.
bool looks_like_hdf5(std::string_view head) {
  return std::ranges::any_of(std::array<size_t, 5>{0, 512, 1024, 2048, 4096},
                             [&](size_t at) { return has_text_at(head, at, "\x89HDF\r\n\x1a\n"); });
}

Format gzipped_format(std::string_view head) {
  std::array<char, 16> start{};
  z_stream stream{};
  if (inflateInit2(&stream, MAX_WBITS + 16) != Z_OK) throw std::bad_alloc();
  stream.next_in = const_cast<uint8_t*>(unsigned_data(head));
  stream.avail_in = head.size();
  stream.next_out = reinterpret_cast<uint8_t*>(start.data());
  stream.avail_out = start.size();
  inflate(&stream, Z_SYNC_FLUSH);
  const std::string_view inside(start.data(), stream.total_out);
  inflateEnd(&stream);
  if (inside.starts_with("\x93NUMPY")) return Format::kNpy;
  return looks_like_idx(inside) ? Format::kIdx : Format::kUnknown;
}

// Returns the size of the MPEG layer II or III frame that starts at `at`, or 0.
size_t mpeg_frame_size(std::string_view head, size_t at) {
  if (at + 4 > head.size() || head[at] != '\xff') return 0;
  const uint64_t header = big_at(head, at, 4);
  const uint64_t version = (header >> 19U) & 3U;  // 3: MPEG-1, 2: MPEG-2, 0: MPEG-2.5
  const uint64_t layer = 4 - ((header >> 17U) & 3U);
  const uint64_t bitrate = (header >> 12U) & 15U;
  const uint64_t rate = (header >> 10U) & 3U;
  if ((header >> 21U) != 0x7ff || version == 1 || (layer != 2 && layer != 3) || bitrate == 0 ||
      bitrate == 15 || rate == 3) {
    return 0;
  }
  constexpr std::array<std::array<size_t, 14>, 3> kKilobits = {{
      {8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160},
      {32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384},
      {32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320},
  }};
  constexpr std::array<size_t, 3> kRates = {44100, 48000, 32000};
  const size_t hertz = kRates[rate] / (version == 0 ? 4 : 4 - version);
  const size_t samples = layer == 3 && version != 3 ? 576 : 1152;
  const size_t kilobits = kKilobits[version == 3 ? layer - 1 : 0][bitrate - 1];
  return (samples * 125 * kilobits / hertz) + ((header >> 9U) & 1U);
}

// MPEG audio has no signature, so it takes three frames in a row.
bool looks_like_mpeg(std::string_view head) {
  for (size_t start = head.find('\xff'); start < head.size();
       start = head.find('\xff', start + 1)) {
    size_t at = start;
    int frames = 0;
    for (size_t size = 0; frames < 3 && (size = mpeg_frame_size(head, at)) > 0; ++frames) {
      at += size;
    }
    if (frames == 3) return true;
  }
  return false;
}

Format format_of_head(std::string_view head) {
  for (const auto& [start, format] : kSignatures) {
    if (head.starts_with(start)) return format;
  }
  if (const Format format = container_format(head); format != Format::kUnknown) return format;
  if (head.starts_with("\x1f\x8b")) return gzipped_format(head);
  if (head.starts_with("PK")) return looks_like_npz(head) ? Format::kNpz : Format::kUnknown;
  if (looks_like_bmp(head)) return Format::kBmp;
  if (looks_like_hdf5(head)) return Format::kHdf5;
  if (looks_like_idx(head)) return Format::kIdx;
  // ADTS has MPEG's sync word, with a layer of 0.
  if (head.size() >= 2 && (big_at(head, 0, 2) & 0xfff6U) == 0xfff0) return Format::kAac;
  return looks_like_mpeg(head) ? Format::kMp3 : Format::kUnknown;
}

// ID3 tags, of any size, stand before MP3 as a rule and before other audio now and then.
template <class HeadAt>
Format format_behind_tags(uint64_t size, const HeadAt& head_at) {
  for (uint64_t offset = 0; offset < size;) {
    const auto head = head_at(offset);
    if (const size_t tag = id3_tag_size(head); tag > 0) {
      offset += tag;
      continue;
    }
    const Format format = format_of_head(head);
    return offset == 0 || kind_of(format) == MediaKind::kAudio ? format : Format::kMp3;
  }
  return size == 0 ? Format::kUnknown : Format::kMp3;
}

}  // namespace

Format sniff_format(std::string_view bytes) {
  return format_behind_tags(bytes.size(),
                            [&](uint64_t offset) { return bytes.substr(offset, kHeadSize); });
}

Format sniff_format(const InputFile& file) {
  return format_behind_tags(file.size(), [&](uint64_t offset) {
    std::string head(std::min<uint64_t>(kHeadSize, file.size() - offset), '\0');
    file.read(offset, head.data(), head.size());
    return head;
  });
}

MediaKind kind_of(Format format) {
  if (format == Format::kUnknown) return MediaKind::kOther;
  if (format < Format::kJpeg) return MediaKind::kAudio;
  return format < Format::kNpy ? MediaKind::kImage : MediaKind::kArray;
}

std::string_view format_name(Format format) {
  constexpr std::array kNames = {"unknown",
                                 "WAV",
                                 "FLAC",
                                 "MP3",
                                 "Ogg",
                                 "AIFF, AU, Wave64 or SPHERE",
                                 "AAC",
                                 "MP4, M4A or MOV",
                                 "Matroska or WebM",
                                 "AVI",
                                 "CAF",
                                 "JPEG",
                                 "PNG",
                                 "WebP",
                                 "BMP",
                                 "GIF",
                                 "TIFF",
                                 "HEIF or AVIF",
                                 "NPY",
                                 "NPZ",
                                 "HDF5",
                                 "IDX"};
  static_assert(kNames.size() == static_cast<size_t>(Format::kIdx) + 1);
  return kNames[static_cast<size_t>(format)];
}

MediaKind kind_by_extension(std::string_view name) {
  const size_t dot = name.rfind('.');
  if (dot == std::string_view::npos) return MediaKind::kOther;
  std::string extension(name.substr(dot + 1));
  for (char& c : extension) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  if (is_one_of(extension,
                {"wav", "wave", "flac", "mp3", "ogg", "oga", "opus", "aif", "aiff", "aifc", "au",
                 "w64", "sph",  "caf",  "m4a", "m4b", "aac", "wma",  "amr", "mka",  "weba"}) ||
      is_one_of(extension, {"mp4", "m4v", "mov", "3gp", "webm", "mkv", "avi", "wmv", "flv", "mpg",
                            "mpeg", "mts", "m2ts", "ogv"})) {
    return MediaKind::kAudio;
  }
  if (is_one_of(extension, {"jpg", "jpeg", "jpe", "jfif", "png", "webp", "bmp", "gif", "tif",
                            "tiff", "heic", "avif", "jxl", "jp2", "ppm", "pgm", "exr"})) {
    return MediaKind::kImage;
  }
  return is_one_of(extension, {"npy", "npz", "h5", "hdf5", "idx"}) ? MediaKind::kArray
                                                                   : MediaKind::kOther;
}

void check_byte_limit(std::string_view what, double bytes, const DecodeLimits& limits) {
  if (bytes <= static_cast<double>(limits.max_bytes)) return;
  fail_input("too large: {} {}, and the limit is {} (--max-item-size)", what, format_bytes(bytes),
             format_bytes(static_cast<double>(limits.max_bytes)));
}

std::string read_media(const InputFile& file, const DecodeLimits& limits) {
  check_byte_limit("the file has", static_cast<double>(file.size()), limits);
  std::string bytes(file.size(), '\0');
  file.read(0, bytes.data(), bytes.size());
  return bytes;
}

}  // namespace lockstep
