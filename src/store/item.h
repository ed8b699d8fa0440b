#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

/// The version of the shard and manifest formats that this program writes (docs/store-format.md).
inline constexpr int kStoreVersion = 2;

enum class StoreKind : uint8_t { kAudio, kImage, kArray, kMask };

/// A kind's name: "audio", "image", "array" or "mask".
std::string_view name_of(StoreKind kind);
std::optional<StoreKind> store_kind_named(std::string_view name);

/// What an item's bytes hold: little-endian numbers in C order, or a whole image file.
///   audio   one channel after another; `kInt16` (full scale is 32768) or `kFloat32`
///   image   a file that `decode_image` reads, `kPng16`, or `kUint8`: rows of interleaved RGB
///   array   any of the numbers
///   mask    `kPng` or `kPng16`: a grey file whose levels are the classes
enum class Encoding : uint8_t {
  kBool,
  kUint8,
  kInt8,
  kUint16,
  kInt16,
  kUint32,
  kInt32,
  kUint64,
  kInt64,
  kFloat16,
  kFloat32,
  kFloat64,
  kJpeg,
  kPng,
  kWebp,
  kBmp,
  kPng16,  ///< A PNG file that is read at 16 bits. A picture in `kPng` is always read at 8.
};

/// NumPy's name for a number ("int16"), else "jpeg", "png", "webp", "bmp" or "png16".
std::string_view name_of(Encoding encoding);
std::optional<Encoding> encoding_named(std::string_view name);
/// The bytes in one number, or 0 for an image file.
int64_t element_size(Encoding encoding);

/// The sums from which the range, mean and standard deviation of some numbers follow.
struct Moments {
  int64_t count = 0;
  double sum = 0;
  double sum_of_squares = 0;
  double min = std::numeric_limits<double>::infinity();
  double max = -std::numeric_limits<double>::infinity();

  void merge(const Moments& other);
  double mean() const;
  double deviation() const;
};

/// Adds `more` to `total`, channel by channel.
void merge_moments(std::vector<Moments>& total, const std::vector<Moments>& more);

/// Whether a shard's record holds the number of an encoding. New ones go at the end of the list.
bool is_encoding(uint8_t number);
/// Whether an item of this encoding and shape can have `size` bytes.
bool fits_bytes(Encoding encoding, std::span<const int64_t> shape, uint64_t size);
/// Whether a store of this kind can hold an item of that encoding and shape.
bool fits_kind(StoreKind kind, Encoding encoding, std::span<const int64_t> shape);

inline constexpr int64_t kNoLabel = -1;

/// A store of masks has a tally for each class, such as "class 3": the masks in which it occurs.
inline constexpr std::string_view kClassTally = "class ";

/// One item on its way into a shard.
struct PackedItem {
  std::string name;  ///< Its path below the source, with "/" between folders. Unique in the store.
  Encoding encoding = Encoding::kUint8;
  /// The decoded shape: audio [channels, samples]; an image [3, height, width] and a mask
  /// [height, width], both upright; an array's own.
  std::vector<int64_t> shape;
  int64_t label = kNoLabel;
  std::string bytes;
  std::vector<std::string> fields;  ///< Its text in each of `StoreSettings::fields`.

  // `measure` or `measure_pixels` sets these, on the scale of the loader's tensors.
  float peak = 0;                ///< The largest magnitude.
  std::vector<Moments> moments;  ///< An image has moments for each channel.
};

/// Sets the peak and moments of audio or an array from its bytes.
void measure(PackedItem& item, StoreKind kind);
/// Sets the peak and moments of an image from its decoded, interleaved RGB pixels.
void measure_pixels(PackedItem& item, std::span<const uint8_t> rgb);
/// Sets the peak and moments of a mask, or of a 16-bit image of 1 or 3 interleaved channels.
void measure_samples(PackedItem& item, StoreKind kind, std::span<const uint16_t> samples,
                     int64_t channels);

/// A source file or row that was left out.
struct Reject {
  std::string name;
  std::string reason;
};

}  // namespace lockstep
