#pragma once

#include <c10/core/ScalarType.h>

#include <span>
#include <vector>

#include "loader/data_options.h"
#include "media/resampler.h"

namespace lockstep {

/// What a table's `peak`, `scale`, `normalize`, `dtype` and `reshape` do to an item.
class ValueRule {
 public:
  ValueRule(const DataOptions& options, StoreKind kind);

  /// A stored number times `gain`, plus `offset`, is the tensor's.
  struct Affine {
    double gain;
    double offset;
  };
  /// The map for one channel of an item whose largest magnitude, uncropped, is `peak`.
  Affine affine(Encoding encoding, float peak, int64_t channel) const;
  ChannelLevels levels() const;

  /// How many channels `normalize` tells apart: 1 if it treats all alike.
  int64_t channels() const { return std::ssize(mean_); }
  /// Throws an `OptionError` unless `normalize` suits items of that many channels.
  void check_channels(int64_t count) const;

  c10::ScalarType dtype(Encoding encoding) const;
  /// Throws an `OptionError` if `reshape` does not fit.
  std::vector<int64_t> reshaped(std::span<const int64_t> shape) const;

 private:
  StoreKind kind_;
  std::optional<double> peak_;
  double scale_;
  std::vector<double> mean_ = {0};
  std::vector<double> deviation_ = {1};
  std::string dtype_;
  bool changes_values_;
  std::vector<int64_t> reshape_;
};

/// A type's name, as the `dtype` option spells it.
std::string_view dtype_name(c10::ScalarType dtype);

/// Converts the stored numbers of one item into one sample, run by run.
struct NumberWriter {
  const ValueRule& rule;
  Encoding encoding;
  float peak;
  c10::ScalarType dtype;
  void* sample;
  int64_t channel_stride;  ///< Elements of the sample from one channel to the next.

  /// Fills `count` elements of the sample from `position`.
  void write(const void* stored, int64_t position, int64_t count) const;
};

}  // namespace lockstep
