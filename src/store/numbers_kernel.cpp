#include <bit>
#include <cstring>
#include <type_traits>

#include "core/error.h"
#include "store/numbers.h"

// A fused multiply-add would round differently from processors that lack one.
#if defined(__clang__)
#pragma clang fp contract(off)
#else
#pragma GCC optimize("fp-contract=off")
#endif

namespace lockstep {
namespace {

static_assert(std::endian::native == std::endian::little, "stores are little-endian");

struct Half {
  uint16_t bits;

  explicit operator float() const {
    const uint32_t magnitude = (bits & 0x7fffU) << 13U;
    // Multiplying moves the exponent's bias from 15 to 127, and normalises subnormal numbers.
    const float value = magnitude >= 0x0f800000U ? std::bit_cast<float>(magnitude | 0x7f800000U)
                                                 : std::bit_cast<float>(magnitude) * 0x1p112F;
    return (bits & 0x8000U) != 0 ? -value : value;
  }
};

template <class In, class Out>
[[gnu::always_inline]] inline void convert_run(const void* stored, int64_t count,
                                               Out* __restrict out, Out gain, Out offset) {
  using Plain = std::conditional_t<std::is_same_v<In, Half>, float, In>;
  for (int64_t i = 0; i < count; ++i) {
    In value;
    std::memcpy(&value, static_cast<const char*>(stored) + (i * sizeof(In)), sizeof(In));
    // NOLINTNEXTLINE(bugprone-signed-char-misuse): an int8 array holds numbers.
    out[i] = static_cast<Out>(static_cast<Plain>(value));
    if constexpr (std::is_floating_point_v<Out>) out[i] = (out[i] * gain) + offset;
  }
}

template <class Out>
[[gnu::always_inline]] inline void convert_any(Encoding encoding, const void* in, int64_t count,
                                               Out* out, Out gain, Out offset) {
  switch (encoding) {
    case Encoding::kBool:
    case Encoding::kUint8:
      return convert_run<uint8_t>(in, count, out, gain, offset);
    case Encoding::kInt8:
      return convert_run<int8_t>(in, count, out, gain, offset);
    case Encoding::kUint16:
      return convert_run<uint16_t>(in, count, out, gain, offset);
    case Encoding::kInt16:
      return convert_run<int16_t>(in, count, out, gain, offset);
    case Encoding::kUint32:
      return convert_run<uint32_t>(in, count, out, gain, offset);
    case Encoding::kInt32:
      return convert_run<int32_t>(in, count, out, gain, offset);
    case Encoding::kUint64:
      return convert_run<uint64_t>(in, count, out, gain, offset);
    case Encoding::kInt64:
      return convert_run<int64_t>(in, count, out, gain, offset);
    case Encoding::kFloat16:
      return convert_run<Half>(in, count, out, gain, offset);
    case Encoding::kFloat32:
      return convert_run<float>(in, count, out, gain, offset);
    case Encoding::kFloat64:
      return convert_run<double>(in, count, out, gain, offset);
    default:
      return;  // The callers have refused image files.
  }
}

#if defined(__x86_64__)
[[gnu::target_clones("avx2", "default")]]
#endif
void convert_floats(Encoding encoding, const void* in, int64_t count, float* out, float gain,
                    float offset) {
  convert_any(encoding, in, count, out, gain, offset);
}

void require_numbers(Encoding encoding) {
  if (encoding > Encoding::kFloat64) fail("a {} item holds no plain numbers", name_of(encoding));
}

}  // namespace

void convert_numbers(Encoding encoding, const void* stored, int64_t count, float* out, float gain,
                     float offset) {
  require_numbers(encoding);
  convert_floats(encoding, stored, count, out, gain, offset);
}

void convert_numbers(Encoding encoding, const void* stored, int64_t count, double* out, double gain,
                     double offset) {
  require_numbers(encoding);
  convert_any(encoding, stored, count, out, gain, offset);
}

void convert_numbers(Encoding encoding, const void* stored, int64_t count, int64_t* out) {
  require_numbers(encoding);
  convert_any<int64_t>(encoding, stored, count, out, 1, 0);
}

}  // namespace lockstep
