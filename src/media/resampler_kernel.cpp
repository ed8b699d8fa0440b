#include <algorithm>
#include <cstring>

#include "media/resampler.h"

#if defined(__x86_64__)
#include <immintrin.h>
#define LOCKSTEP_VECTORISED [[gnu::target_clones("avx2", "default")]]
#else
#define LOCKSTEP_VECTORISED
#endif

// Rows are blended first, since that pass works on whole vectors of neighbouring bytes and leaves
// the dearer pass along the row only the output's rows to do.

namespace lockstep {
namespace {

constexpr int32_t kHalf = 1 << (Taps::kBits - 1);

uint8_t to_byte(int32_t sum) {
  return static_cast<uint8_t>(std::clamp(sum >> Taps::kBits, 0, 255));
}

void blend_rows(const uint8_t* first, int64_t stride, const int16_t* weights, int64_t taps,
                int64_t bytes, uint8_t* out) {
  constexpr int64_t kRun = 16;  // The compiler vectorises a short, fixed run.
  for (int64_t x = 0; x < bytes; x += kRun) {
    std::array<int32_t, kRun> sums{};
    for (int64_t k = 0; k < taps; ++k) {
      for (int64_t i = 0; i < kRun; ++i) sums[i] += first[(k * stride) + x + i] * weights[k];
    }
    for (int64_t i = 0; i < kRun; ++i) out[x + i] = to_byte(sums[i] + kHalf);
  }
}

void blend_columns(const uint8_t* row, const Taps& taps, int64_t first, uint8_t* out) {
  for (int64_t x = first; x < std::ssize(taps.starts); ++x) {
    const uint8_t* pixels = row + (taps.starts[x] * kPixelBytes);
    const int16_t* weights = &taps.weights[x * taps.count];
    std::array<int32_t, kPixelBytes> sums{};
    for (int64_t k = 0; k < taps.lengths[x]; ++k) {
      for (int64_t c = 0; c < kPixelBytes; ++c)
        sums[c] += pixels[(k * kPixelBytes) + c] * weights[k];
    }
    for (int64_t c = 0; c < kPixelBytes; ++c) out[(x * kPixelBytes) + c] = to_byte(sums[c] + kHalf);
  }
}

#if defined(__x86_64__)

[[gnu::target("avx2")]] inline __m256i load_vector(const void* data) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(data));
}

[[gnu::target("avx2")]] inline __m256i load_halves(const void* low, const void* high) {
  return _mm256_loadu2_m128i(static_cast<const __m128i*>(high), static_cast<const __m128i*>(low));
}

[[gnu::target("avx2")]] inline __m256i add_products(__m256i sums, __m256i pairs, __m256i weights) {
  return _mm256_add_epi32(sums, _mm256_madd_epi16(pairs, weights));
}

/// Packs four vectors of sums into one of bytes, each 128-bit lane by itself.
[[gnu::target("avx2")]] inline __m256i to_bytes(__m256i a, __m256i b, __m256i c, __m256i d) {
  return _mm256_packus_epi16(
      _mm256_packs_epi32(_mm256_srai_epi32(a, Taps::kBits), _mm256_srai_epi32(b, Taps::kBits)),
      _mm256_packs_epi32(_mm256_srai_epi32(c, Taps::kBits), _mm256_srai_epi32(d, Taps::kBits)));
}

[[gnu::target("avx2")]] void blend_rows_avx2(const uint8_t* first, int64_t stride,
                                             const int16_t* weights, int64_t taps, int64_t bytes,
                                             uint8_t* out) {
  const __m256i zero = _mm256_setzero_si256();
  for (int64_t x = 0; x < bytes; x += 32) {
    __m256i a = _mm256_set1_epi32(kHalf);
    __m256i b = a;
    __m256i c = a;
    __m256i d = a;
    for (int64_t k = 0; k < taps; k += 2) {
      int32_t pair = 0;  // After an odd number of taps comes a zero.
      std::memcpy(&pair, weights + k, sizeof pair);
      const __m256i both = _mm256_set1_epi32(pair);
      const __m256i upper = load_vector(first + (k * stride) + x);
      const __m256i lower = load_vector(first + (std::min(k + 1, taps - 1) * stride) + x);
      const __m256i left = _mm256_unpacklo_epi8(upper, lower);
      const __m256i right = _mm256_unpackhi_epi8(upper, lower);
      a = add_products(a, _mm256_unpacklo_epi8(left, zero), both);
      b = add_products(b, _mm256_unpackhi_epi8(left, zero), both);
      c = add_products(c, _mm256_unpacklo_epi8(right, zero), both);
      d = add_products(d, _mm256_unpackhi_epi8(right, zero), both);
    }
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(out + x), to_bytes(a, b, c, d));
  }
}

/// Returns the sums of two neighbouring outputs, one a lane. `kCount` is `count`, or 0 if unknown.
template <int64_t kCount>
[[gnu::target("avx2")]] inline __m256i blend_pair(const uint8_t* row, const int32_t* starts,
                                                  const int16_t* weights, int64_t count) {
  // These spread two pixels into 16-bit pairs: R0 R1 G0 G1 B0 B1 X0 X1.
  const __m256i first_two = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(0, -1, 4, -1, 1, -1, 5, -1, 2, -1, 6, -1, 3, -1, 7, -1));
  const __m256i last_two = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(8, -1, 12, -1, 9, -1, 13, -1, 10, -1, 14, -1, 11, -1, 15, -1));
  const int64_t taps = kCount != 0 ? kCount : count;
  __m256i sums = _mm256_set1_epi32(kHalf);
  for (int64_t k = 0; k < taps; k += 4) {
    const __m256i pixels =
        load_halves(row + ((starts[0] + k) * kPixelBytes), row + ((starts[1] + k) * kPixelBytes));
    int64_t low = 0;
    int64_t high = 0;
    std::memcpy(&low, weights + k, sizeof low);
    std::memcpy(&high, weights + taps + k, sizeof high);
    const __m256i four =
        _mm256_blend_epi32(_mm256_set1_epi64x(low), _mm256_set1_epi64x(high), 0xf0);
    sums = add_products(sums, _mm256_shuffle_epi8(pixels, first_two),
                        _mm256_shuffle_epi32(four, 0x00));
    sums =
        add_products(sums, _mm256_shuffle_epi8(pixels, last_two), _mm256_shuffle_epi32(four, 0x55));
  }
  return sums;
}

template <int64_t kCount>
[[gnu::target("avx2")]] void blend_columns_avx2(const uint8_t* row, const Taps& taps,
                                                uint8_t* out) {
  const __m256i in_order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
  const int64_t count = kCount != 0 ? kCount : taps.count;
  const int64_t outputs = std::ssize(taps.starts);
  const int32_t* starts = taps.starts.data();
  const int16_t* weights = taps.weights.data();
  int64_t x = 0;
  for (; x + 8 <= outputs; x += 8, starts += 8, weights += 8 * count) {
    const __m256i bytes =
        to_bytes(blend_pair<kCount>(row, starts, weights, count),
                 blend_pair<kCount>(row, starts + 2, weights + (2 * count), count),
                 blend_pair<kCount>(row, starts + 4, weights + (4 * count), count),
                 blend_pair<kCount>(row, starts + 6, weights + (6 * count), count));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(out + (x * kPixelBytes)),
                        _mm256_permutevar8x32_epi32(bytes, in_order));
  }
  blend_columns(row, taps, x, out);
}

#endif

template <bool kReversed>
[[gnu::always_inline]] inline void spread_planes(const uint8_t* __restrict pixels, int64_t count,
                                                 ChannelLevels levels, float* __restrict red,
                                                 float* __restrict green, float* __restrict blue) {
  for (int64_t x = 0; x < count; ++x) {
    int32_t pixel = 0;
    std::memcpy(&pixel, pixels + ((kReversed ? count - 1 - x : x) * kPixelBytes), sizeof pixel);
    red[x] = (static_cast<float>(pixel & 255) / levels.divisor[0]) + levels.offset[0];
    green[x] = (static_cast<float>((pixel >> 8) & 255) / levels.divisor[1]) + levels.offset[1];
    blue[x] = (static_cast<float>((pixel >> 16) & 255) / levels.divisor[2]) + levels.offset[2];
  }
}

LOCKSTEP_VECTORISED void spread_row(const uint8_t* pixels, int64_t count, bool reversed,
                                    const ChannelLevels& levels, float* out, int64_t plane) {
  if (reversed)
    return spread_planes<true>(pixels, count, levels, out, out + plane, out + (2 * plane));
  spread_planes<false>(pixels, count, levels, out, out + plane, out + (2 * plane));
}

LOCKSTEP_VECTORISED void widen_pixels(const uint8_t* __restrict rgb, int64_t count,
                                      uint8_t* __restrict pixels) {
  for (int64_t x = 0; x < count; ++x) {
    for (int64_t c = 0; c < 3; ++c) pixels[(x * kPixelBytes) + c] = rgb[(x * 3) + c];
    pixels[(x * kPixelBytes) + 3] = 0;
  }
}

}  // namespace

void resample_row(const uint8_t* pixels, int64_t stride, const Taps& rows, const Taps& columns,
                  int64_t y, uint8_t* scratch, uint8_t* out,
                  [[maybe_unused]] Instructions instructions) {
  const uint8_t* first = pixels + (rows.starts[y] * stride);
  const int16_t* weights = &rows.weights[y * rows.count];
  const int64_t bytes = (columns.end_input - columns.first_input) * kPixelBytes;
#if defined(__x86_64__)
  if (instructions == Instructions::kBest && __builtin_cpu_supports("avx2")) {
    blend_rows_avx2(first, stride, weights, rows.lengths[y], bytes, scratch);
    if (columns.count == 4) return blend_columns_avx2<4>(scratch, columns, out);
    return blend_columns_avx2<0>(scratch, columns, out);
  }
#endif
  blend_rows(first, stride, weights, rows.lengths[y], bytes, scratch);
  blend_columns(scratch, columns, 0, out);
}

void rgb_to_pixels(const uint8_t* rgb, int64_t count, uint8_t* pixels) {
  widen_pixels(rgb, count, pixels);
}

void pixels_to_planes(const uint8_t* pixels, int64_t count, bool reversed,
                      const ChannelLevels& levels, float* out, int64_t plane_stride) {
  spread_row(pixels, count, reversed, levels, out, plane_stride);
}

}  // namespace lockstep
