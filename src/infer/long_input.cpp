#include "infer/long_input.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <cmath>

#include "infer/scratch_file.h"
#include "loader/sample_values.h"
#include "media/audio_stream.h"
#include "store/numbers.h"

namespace lockstep {
namespace {

// A store holds one channel after another.
void stream_stored_audio(const Store& store, int64_t item, int64_t wanted_channels,
                         const AudioSink& take) {
  constexpr int64_t kBlockFrames = 1 << 16;
  const ItemRecord record = store.record(item);
  const int64_t channels = record.shape().front();
  const int64_t frames = record.shape().back();
  const Encoding encoding = record.encoding;
  const int64_t element = element_size(encoding);
  const auto gain = static_cast<float>(1 / full_scale(StoreKind::kAudio, encoding));
  std::vector<uint8_t> buffer;
  for (int64_t first = 0; first < frames; first += kBlockFrames) {
    const int64_t count = std::min(kBlockFrames, frames - first);
    Audio planar{.sample_rate = store.settings().sample_rate,
                 .samples = std::vector<float>(channels * count),
                 .channels = channels};
    for (int64_t channel = 0; channel < channels; ++channel) {
      const auto bytes =
          store.read(item, record, ((channel * frames) + first) * element, count * element, buffer);
      convert_numbers(encoding, bytes.data(), count, &planar.samples[channel * count], gain, 0.0F);
    }
    planar = with_channels(std::move(planar), wanted_channels);
    const at::Tensor block =
        at::from_blob(planar.samples.data(), {wanted_channels, count}, at::kFloat).t().contiguous();
    take({block.const_data_ptr<float>(), static_cast<size_t>(block.numel())}, planar.sample_rate);
  }
}

}  // namespace

LongInput long_input_of(LoadedFile loaded) {
  return {loaded.tensor.sizes().vec(), loaded.sample_rate,
          [whole = std::move(loaded.tensor)](std::span<const Cut> cuts) {
            at::Tensor part = whole;
            for (const Cut& cut : cuts) part = part.narrow(cut.dim, cut.start, cut.length);
            return part.contiguous();
          }};
}

bool can_spool(const InputPreparation& how) {
  return how.kind == StoreKind::kAudio && !how.options.has_python_transform() &&
         how.options.reshape.empty();
}

LongInput spool_audio(const TaskFile& file, const InputPreparation& how, const fs::path& folder) {
  const int64_t channels = how.channels;
  const ValueRule rule(how.options, StoreKind::kAudio);
  rule.check_channels(channels);
  const auto spool = std::make_shared<ScratchFile>(ScratchFile::Nameless{folder});
  float peak = 0;
  int64_t rate = 0;
  std::optional<StreamResampler> resampler;
  const auto keep = [&](std::span<const float> block) {
    for (const float value : block) peak = std::max(peak, std::abs(value));
    spool->append({reinterpret_cast<const char*>(block.data()), block.size_bytes()});
  };
  const auto take = [&](std::span<const float> block, int64_t own_rate) {
    rate = how.sample_rate.value_or(own_rate);
    if (!resampler) resampler.emplace(own_rate, rate, channels, keep);
    resampler->add(block);
  };
  if (file.store) {
    stream_stored_audio(*file.store, file.item, channels, take);
  } else {
    stream_audio_file(file.path, channels, take);
  }
  if (resampler) resampler->finish();
  const int64_t frame_bytes = channels * static_cast<int64_t>(sizeof(float));
  const int64_t frames = static_cast<int64_t>(spool->size()) / frame_bytes;
  if (frames == 0) fail_input("empty: it has no samples at {} Hz", rate);

  const auto read = [=](std::span<const Cut> cuts) {
    const Cut cut = cuts.empty() ? Cut{2, 0, frames} : cuts.front();
    const at::Tensor interleaved = at::empty({cut.length, channels}, at::kFloat);
    spool->read(cut.start * frame_bytes, interleaved.data_ptr(), interleaved.nbytes());
    const at::Tensor planar = interleaved.t().contiguous();
    at::Tensor part = at::empty({1, channels, cut.length}, rule.dtype(Encoding::kFloat32));
    NumberWriter{rule, Encoding::kFloat32, peak, part.scalar_type(), part.data_ptr(), cut.length}
        .write(planar.const_data_ptr(), 0, part.numel());
    return part;
  };
  return {{1, channels, frames}, rate, read};
}

}  // namespace lockstep
