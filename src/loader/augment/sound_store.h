#pragma once

#include <span>

#include "loader/sample_reader.h"

namespace lockstep {

/// A stretch of one item of audio.
struct Sound {
  at::Tensor values;  ///< The samples, float32 [1, channels, length].

  /// A single channel serves for every `index`.
  std::span<const float> channel(int64_t index) const {
    const int64_t length = values.size(2);
    return {values.const_data_ptr<float>() + (index % values.size(1) * length),
            static_cast<size_t>(length)};
  }
};

/// A store of noises or impulse responses, for a table of audio. It is thread-safe.
class SoundStore {
 public:
  /// Throws `InputError` unless it holds audio at that rate, of one or of that many channels.
  SoundStore(const fs::path& folder, int64_t sample_rate, int64_t channels);

  int64_t size() const { return reader_.store().size(); }
  int64_t length(int64_t item) const { return reader_.extent(item).width; }
  Sound read(int64_t item, int64_t first, int64_t count) const;

 private:
  SampleReader reader_;
};

}  // namespace lockstep
