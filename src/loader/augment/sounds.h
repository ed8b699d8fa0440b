#pragma once

#include <cstdint>
#include <span>
#include <vector>

/// Filters for one channel of audio. They are not LibTorch's, whose bits depend on the processor
/// and on the number of threads.
namespace lockstep {

/// Makes `outputs` samples of every `inputs`, with the filter of `SincResampler` and of torchaudio.
class SpeedFilter {
 public:
  SpeedFilter(int64_t inputs, int64_t outputs);

  /// The inputs that an output depends on are [first_input, end_input). They may be negative.
  int64_t first_input(int64_t output) const { return (output * inputs_ / outputs_) - reach_ + 1; }
  int64_t end_input(int64_t output) const { return first_input(output) + taps_; }
  /// Fills `out` with the outputs from `first`. `input` points to `first_input(first)`.
  void run(const float* input, int64_t first, std::span<float> out) const;

 private:
  int64_t inputs_;
  int64_t outputs_;
  int64_t reach_ = 0;
  int64_t taps_ = 0;
  std::vector<float> weights_;  ///< [outputs_, taps_], by an output's place between two inputs.
};

/// Replaces `signal` by as many samples of its full convolution with `response`, from `first` on.
/// `first` lies inside the response.
void convolve_in_place(std::span<float> signal, std::span<const float> response, int64_t first);

/// The sum of the squares.
double energy_of(std::span<const float> values);

}  // namespace lockstep
