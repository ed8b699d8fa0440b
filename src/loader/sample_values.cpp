#include "loader/sample_values.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "store/numbers.h"

namespace lockstep {

ValueRule::ValueRule(const DataOptions& options, StoreKind kind)
    : kind_(kind),
      peak_(options.peak),
      scale_(options.scale.value),
      dtype_(options.dtype),
      changes_values_(options.changes_values()),
      reshape_(options.reshape) {
  if (!options.normalize) return;
  mean_ = options.normalize->mean;
  deviation_ = options.normalize->std;
  const size_t count = std::max(mean_.size(), deviation_.size());
  mean_.resize(count, options.normalize->mean.front());
  deviation_.resize(count, options.normalize->std.front());
}

ValueRule::Affine ValueRule::affine(Encoding encoding, float peak, int64_t channel) const {
  const size_t index = channel % channels();
  // Silence, or what is too faint to divide by, stays as it is.
  const double to_peak = peak_ && peak > 1e-30F ? *peak_ / peak : 1;
  return {to_peak * scale_ / full_scale(kind_, encoding) / deviation_[index],
          -mean_[index] / deviation_[index]};
}

ChannelLevels ValueRule::levels() const {
  ChannelLevels levels;
  for (int64_t channel = 0; channel < 3; ++channel) {
    const Affine map = affine(Encoding::kUint8, 1, channel);
    levels.divisor[channel] = static_cast<float>(1 / map.gain);
    levels.offset[channel] = static_cast<float>(map.offset);
  }
  return levels;
}

void ValueRule::check_channels(int64_t count) const {
  if (channels() == 1 || channels() == count) return;
  fail_option("normalize", "has numbers for {} channels, but the items have {}", channels(), count);
}

c10::ScalarType ValueRule::dtype(Encoding encoding) const {
  if (dtype_ == "float64") return c10::kDouble;
  const bool wide_integer = encoding == Encoding::kInt32 || encoding == Encoding::kUint32 ||
                            encoding == Encoding::kInt64 || encoding == Encoding::kUint64;
  const bool counts = wide_integer || kind_ == StoreKind::kMask;
  const bool integral = dtype_ == "int64" || (dtype_ == "auto" && counts && !changes_values_);
  return integral ? c10::kLong : c10::kFloat;
}

std::vector<int64_t> ValueRule::reshaped(std::span<const int64_t> shape) const {
  if (reshape_.empty()) return {shape.begin(), shape.end()};
  const int64_t elements = std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
  int64_t rest = elements;
  bool fits = true;
  for (const int64_t length : reshape_) {
    if (length == -1) continue;
    fits = fits && rest % length == 0;
    rest /= length;
  }
  std::vector<int64_t> result = reshape_;
  const auto open = std::ranges::find(result, -1);
  if (!fits || (open == result.end() && rest != 1)) {
    fail_option("reshape", "[{}] does not fit an array of shape [{}]", fmt::join(reshape_, ", "),
                fmt::join(shape, ", "));
  }
  if (open != result.end()) *open = rest;
  return result;
}

std::string_view dtype_name(c10::ScalarType dtype) {
  if (dtype == c10::kLong) return "int64";
  return dtype == c10::kDouble ? "float64" : "float32";
}

void NumberWriter::write(const void* stored, int64_t position, int64_t count) const {
  const auto* bytes = static_cast<const uint8_t*>(stored);
  while (count > 0) {
    const int64_t run = rule.channels() == 1
                            ? count
                            : std::min(count, channel_stride - (position % channel_stride));
    const auto [gain, offset] = rule.affine(encoding, peak, position / channel_stride);
    if (dtype == c10::kFloat) {
      convert_numbers(encoding, bytes, run, static_cast<float*>(sample) + position,
                      static_cast<float>(gain), static_cast<float>(offset));
    } else if (dtype == c10::kDouble) {
      convert_numbers(encoding, bytes, run, static_cast<double*>(sample) + position, gain, offset);
    } else {
      convert_numbers(encoding, bytes, run, static_cast<int64_t*>(sample) + position);
    }
    bytes += run * element_size(encoding);
    position += run;
    count -= run;
  }
}

}  // namespace lockstep
