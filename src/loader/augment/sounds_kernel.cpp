#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numbers>
#include <numeric>

#include "loader/augment/sounds.h"
#include "loader/augment/vectorised.h"

namespace lockstep {
namespace {

// Sums are kept in lanes, which fix the order of the additions whatever the width of the vectors.
constexpr int64_t kLanes = 8;
constexpr int64_t kZeroCrossings = 6;
constexpr double kRollOff = 0.99;

/// The Hann-windowed sinc at a distance in zero crossings. Every sample has a speed, and so a
/// filter, of its own; a table makes one quickly, and is within 4e-7.
double windowed_sinc(double distance) {
  constexpr int64_t kSteps = 1024;
  static const std::vector<double> table = [] {
    std::vector<double> values((kZeroCrossings * kSteps) + 1, 1.0);
    for (size_t i = 1; i < values.size(); ++i) {
      const double angle = std::numbers::pi * static_cast<double>(i) / kSteps;
      const double window = std::cos(angle / (2 * kZeroCrossings));
      values[i] = std::sin(angle) / angle * window * window;
    }
    return values;
  }();
  const double place = std::abs(distance) * kSteps;
  const auto step = static_cast<size_t>(place);
  if (step + 1 >= table.size()) return 0;
  return table[step] + ((table[step + 1] - table[step]) * (place - static_cast<double>(step)));
}

LOCKSTEP_VECTORISED void filter_run(const float* input, const float* weights, int64_t taps,
                                    int64_t inputs, int64_t outputs, int64_t phase,
                                    std::span<float> out) {
  const int64_t whole = inputs / outputs;
  const int64_t part = inputs % outputs;
  for (float& value : out) {
    const float* own = weights + (phase * taps);
    std::array<float, kLanes> s{};
    for (int64_t k = 0; k < taps; k += kLanes) {
#pragma GCC unroll 1
      for (int64_t lane = 0; lane < kLanes; ++lane) s[lane] += input[k + lane] * own[k + lane];
    }
    value = ((s[0] + s[4]) + (s[2] + s[6])) + ((s[1] + s[5]) + (s[3] + s[7]));
    const bool carries = phase + part >= outputs;
    phase += carries ? part - outputs : part;
    input += carries ? whole + 1 : whole;
  }
}

LOCKSTEP_VECTORISED double add_squares(std::span<const float> values) {
  std::array<double, kLanes> sums{};
  for (; std::ssize(values) >= kLanes; values = values.subspan(kLanes)) {
    for (int64_t lane = 0; lane < kLanes; ++lane) {
      sums[lane] += static_cast<double>(values[lane]) * values[lane];
    }
  }
  for (const float value : values) sums[0] += static_cast<double>(value) * value;
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

struct ComplexRun {
  explicit ComplexRun(int64_t size) : real(size), imaginary(size) {}

  std::vector<float> real;
  std::vector<float> imaginary;
};

/// Element half + j is exp(-pi i j / half), for each power of two `half` below `size`.
const ComplexRun& thread_twiddles(int64_t size) {
  thread_local ComplexRun twiddles(0);
  if (std::ssize(twiddles.real) >= size) return twiddles;
  twiddles = ComplexRun(size);
  for (int64_t half = 1; half < size; half *= 2) {
    for (int64_t j = 0; j < half; ++j) {
      const double angle = -std::numbers::pi * static_cast<double>(j) / static_cast<double>(half);
      twiddles.real[half + j] = static_cast<float>(std::cos(angle));
      twiddles.imaginary[half + j] = static_cast<float>(std::sin(angle));
    }
  }
  return twiddles;
}

/// One radix-2 step on the runs a and b, or with `kInverse` twice its inverse.
template <bool kInverse>
[[gnu::always_inline]] inline void butterflies(float* __restrict a_re, float* __restrict a_im,
                                               float* __restrict b_re, float* __restrict b_im,
                                               const float* __restrict cosine,
                                               const float* __restrict sine, int64_t count) {
  for (int64_t j = 0; j < count; ++j) {
    if constexpr (kInverse) {
      const float re = (b_re[j] * cosine[j]) + (b_im[j] * sine[j]);
      const float im = (b_im[j] * cosine[j]) - (b_re[j] * sine[j]);
      b_re[j] = a_re[j] - re;
      b_im[j] = a_im[j] - im;
      a_re[j] += re;
      a_im[j] += im;
    } else {
      const float re = a_re[j] - b_re[j];
      const float im = a_im[j] - b_im[j];
      a_re[j] += b_re[j];
      a_im[j] += b_im[j];
      b_re[j] = (re * cosine[j]) - (im * sine[j]);
      b_im[j] = (re * sine[j]) + (im * cosine[j]);
    }
  }
}

template <bool kInverse>
[[gnu::always_inline]] inline void stage(ComplexRun& run, const ComplexRun& twiddles,
                                         int64_t half) {
  for (int64_t a = 0; a < std::ssize(run.real); a += 2 * half) {
    butterflies<kInverse>(&run.real[a], &run.imaginary[a], &run.real[a + half],
                          &run.imaginary[a + half], &twiddles.real[half], &twiddles.imaginary[half],
                          half);
  }
}

// The spectrum is left in bit-reversed order, which a product does not mind. The shortest stages
// are spelt out, so that the compiler knows their lengths.
LOCKSTEP_VECTORISED void to_spectrum(ComplexRun& run, const ComplexRun& twiddles) {
  for (int64_t half = std::ssize(run.real) / 2; half > 4; half /= 2) {
    stage<false>(run, twiddles, half);
  }
  stage<false>(run, twiddles, 4);
  stage<false>(run, twiddles, 2);
  stage<false>(run, twiddles, 1);
}

/// Multiplies two spectra, and transforms the product back, times its length.
LOCKSTEP_VECTORISED void from_product(ComplexRun& run, const ComplexRun& other,
                                      const ComplexRun& twiddles) {
  for (size_t i = 0; i < run.real.size(); ++i) {
    const float re = run.real[i];
    run.real[i] = (re * other.real[i]) - (run.imaginary[i] * other.imaginary[i]);
    run.imaginary[i] = (re * other.imaginary[i]) + (run.imaginary[i] * other.real[i]);
  }
  stage<true>(run, twiddles, 1);
  stage<true>(run, twiddles, 2);
  stage<true>(run, twiddles, 4);
  for (int64_t half = 8; half < std::ssize(run.real); half *= 2) stage<true>(run, twiddles, half);
}

}  // namespace

SpeedFilter::SpeedFilter(int64_t inputs, int64_t outputs) : inputs_(inputs), outputs_(outputs) {
  // The cutoff is the number of the sinc's zero crossings in each input sample.
  const double cutoff =
      kRollOff * static_cast<double>(std::min(inputs, outputs)) / static_cast<double>(inputs);
  reach_ = static_cast<int64_t>(std::ceil(kZeroCrossings / cutoff));
  taps_ = ((2 * reach_) + kLanes - 1) / kLanes * kLanes;
  weights_.resize(outputs * taps_);
  for (int64_t phase = 0; phase < outputs; ++phase) {
    const double place = static_cast<double>(reach_ - 1) +
                         (static_cast<double>(phase) / static_cast<double>(outputs));
    for (int64_t k = 0; k < 2 * reach_; ++k) {
      weights_[(phase * taps_) + k] =
          static_cast<float>(cutoff * windowed_sinc((static_cast<double>(k) - place) * cutoff));
    }
  }
}

void SpeedFilter::run(const float* input, int64_t first, std::span<float> out) const {
  filter_run(input, weights_.data(), taps_, inputs_, outputs_, first * inputs_ % outputs_, out);
}

// This is the overlap-add method. The response is real, so two blocks of the signal go through at
// once, as the real and the imaginary part.
void convolve_in_place(std::span<float> signal, std::span<const float> response, int64_t first) {
  const int64_t length = std::ssize(signal);
  response = response.first(std::min(std::ssize(response), first + length));
  const int64_t tail = std::ssize(response) - 1;
  const int64_t least_block = std::min((length + 1) / 2, std::max<int64_t>(tail, 1024));
  const auto size = static_cast<int64_t>(std::bit_ceil<uint64_t>(least_block + tail + 8));
  const int64_t block = size - tail;
  const ComplexRun& twiddles = thread_twiddles(size);
  ComplexRun filter(size);
  std::ranges::transform(response, filter.real.begin(),
                         [&](float value) { return value / static_cast<float>(size); });
  to_spectrum(filter, twiddles);

  std::vector<float> whole(length + block + size);
  ComplexRun run(size);
  const auto load = [&](int64_t start, std::vector<float>& part) {
    std::ranges::fill(part, 0.F);
    if (start < length) std::copy_n(&signal[start], std::min(block, length - start), part.begin());
  };
  const auto add = [&](int64_t start, const std::vector<float>& part) {
    for (int64_t i = 0; i < size; ++i) whole[start + i] += part[i];
  };
  for (int64_t start = 0; start < length; start += 2 * block) {
    load(start, run.real);
    load(start + block, run.imaginary);
    to_spectrum(run, twiddles);
    from_product(run, filter, twiddles);
    add(start, run.real);
    add(start + block, run.imaginary);
  }
  std::copy_n(&whole[first], length, signal.begin());
}

double energy_of(std::span<const float> values) {
  return add_squares(values);
}

}  // namespace lockstep
