#include "media/audio.h"

#include <soxr.h>

#include <cmath>

#include "core/text.h"
#include "media/audio_codecs.h"
#include "media/bytes.h"

namespace lockstep {
namespace {

constexpr int64_t kMaxSampleRate = 100'000'000;

[[noreturn]] void refuse_sample(float value, int64_t frame) {
  if (!std::isfinite(value)) fail_input("not finite: sample {} is {}", frame, value);
  fail_input("out of range: sample {} is {:g}, but full scale is 1 and the most allowed is {:g}",
             frame, value, kMaxAudioPeak);
}

}  // namespace

void Downmix::expect(uint64_t frames) const {
  check_byte_limit("its samples take", static_cast<double>(frames) * sizeof(float), limits_);
}

void Downmix::add(std::span<const float> interleaved, int64_t channels, int64_t sample_rate) {
  if (sample_rate < 1 || sample_rate > kMaxSampleRate) {
    fail_input("damaged: its sample rate is {} Hz", sample_rate);
  }
  if (audio_.sample_rate != 0 && audio_.sample_rate != sample_rate) {
    fail_input("its sample rate changes from {} Hz to {} Hz at sample {}", audio_.sample_rate,
               sample_rate, frames());
  }
  audio_.sample_rate = sample_rate;
  audio_.source_channels = std::max(audio_.source_channels, channels);

  // The comparison is negated so that NaN fails too.
  const auto wild = std::ranges::find_if(
      interleaved, [](float value) { return !(std::abs(value) <= kMaxAudioPeak); });
  if (wild != interleaved.end()) {
    refuse_sample(*wild, frames() + ((wild - interleaved.begin()) / channels));
  }
  const int64_t count = std::ssize(interleaved) / channels;
  expect(frames() + count);
  if (channels == 1) {
    audio_.samples.insert(audio_.samples.end(), interleaved.begin(), interleaved.end());
    return;
  }
  for (int64_t frame = 0; frame < count; ++frame) {
    double sum = 0;
    for (const float value : interleaved.subspan(frame * channels, channels)) sum += value;
    audio_.samples.push_back(static_cast<float>(sum / static_cast<double>(channels)));
  }
}

Audio Downmix::finish() {
  if (audio_.samples.empty()) fail_input("empty: it has a header but no samples");
  return std::move(audio_);
}

Audio decode_audio(std::string_view bytes, const DecodeLimits& limits) {
  if (bytes.empty()) fail_input("empty: the file has no bytes");
  const Format format = sniff_format(bytes);
  while (const size_t tag = id3_tag_size(bytes)) {
    if (tag > bytes.size()) fail_input("truncated: the file ends inside its ID3 tag");
    bytes.remove_prefix(tag);
  }
  Downmix out(limits);
  switch (format) {
    case Format::kWav:
      decode_wav(bytes, out);
      break;
    case Format::kFlac:
      decode_flac(bytes, /*in_ogg=*/false, out);
      break;
    case Format::kMp3:
      decode_mp3(bytes, out);
      break;
    case Format::kOgg:
      decode_ogg(bytes, out);
      break;
    case Format::kOtherAudio:
      decode_other_audio(bytes, out);
      break;
    default:
      fail_input("unsupported: its format is {}, and audio must be WAV, FLAC, MP3, Vorbis or Opus",
                 format_name(format));
  }
  return out.finish();
}

Audio read_audio(const fs::path& file, const DecodeLimits& limits) {
  return decode_file(file, [&](auto& in) { return decode_audio(read_media(in, limits), limits); });
}

Audio resample(Audio audio, int64_t sample_rate, const DecodeLimits& limits) {
  if (sample_rate == audio.sample_rate) return audio;
  const auto from = static_cast<double>(audio.sample_rate);
  const auto to = static_cast<double>(sample_rate);
  const double length = std::round(static_cast<double>(audio.samples.size()) * to / from);
  check_byte_limit("resampled, it would take", length * sizeof(float), limits);
  if (length < 1) {
    fail_input("empty: its {} samples at {} Hz make none at {} Hz", audio.samples.size(),
               audio.sample_rate, sample_rate);
  }
  std::vector<float> samples(static_cast<size_t>(length));
  const soxr_quality_spec_t quality = soxr_quality_spec(SOXR_HQ, 0);
  const soxr_error_t error =
      soxr_oneshot(from, to, 1, audio.samples.data(), audio.samples.size(), nullptr, samples.data(),
                   samples.size(), nullptr, nullptr, &quality, nullptr);
  if (error != nullptr) {
    fail_input("cannot resample {} Hz to {} Hz: {}", audio.sample_rate, sample_rate, error);
  }
  audio.sample_rate = sample_rate;
  audio.samples = std::move(samples);
  return audio;
}

}  // namespace lockstep
