#include "media/audio.h"

#include <soxr.h>

#include <algorithm>
#include <cmath>

#include "core/text.h"
#include "media/audio_codecs.h"
#include "media/bytes.h"
#include "media/ffmpeg.h"

namespace lockstep {
namespace {

constexpr int64_t kMaxSampleRate = 100'000'000;

[[noreturn]] void refuse_sample(float value, int64_t frame) {
  if (!std::isfinite(value)) fail_input("not finite: sample {} is {}", frame, value);
  fail_input("out of range: sample {} is {:g}, but full scale is 1 and the most allowed is {:g}",
             frame, value, kMaxAudioPeak);
}

std::vector<float> transposed_samples(const std::vector<float>& samples, int64_t rows) {
  const int64_t columns = std::ssize(samples) / rows;
  std::vector<float> result(samples.size());
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; ++column) {
      result[(column * rows) + row] = samples[(row * columns) + column];
    }
  }
  return result;
}

void decode_any_audio(std::string_view bytes, Downmix& out) {
  if (bytes.empty()) fail_input("empty: the file has no bytes");
  const Format format = sniff_format(bytes);
  while (const size_t tag = id3_tag_size(bytes)) {
    if (tag > bytes.size()) fail_input("truncated: the file ends inside its ID3 tag");
    bytes.remove_prefix(tag);
  }
  if (is_for_ffmpeg(format)) return decode_with_ffmpeg(bytes, format, out);
  switch (format) {
    case Format::kWav:
      return decode_wav(bytes, out);
    case Format::kFlac:
      return decode_flac(bytes, /*in_ogg=*/false, out);
    case Format::kMp3:
      return decode_mp3(bytes, out);
    case Format::kOgg:
      return decode_ogg(bytes, out);
    case Format::kOtherAudio:
      return decode_other_audio(bytes, out);
    default:
      fail_input(
          "unsupported: its format is {}, and audio must be WAV, FLAC, MP3, Vorbis or Opus, "
          "or be in MP4, Matroska or AVI",
          format_name(format));
  }
}

}  // namespace

void Downmix::expect(uint64_t frames) const {
  const auto frame_bytes = static_cast<double>(audio_.channels * sizeof(float));
  check_byte_limit("its samples take", static_cast<double>(frames) * frame_bytes, limits_);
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
  std::vector<float>& samples = audio_.samples;
  if (channels == audio_.channels) {
    samples.insert(samples.end(), interleaved.begin(), interleaved.begin() + (count * channels));
  } else if (channels == 1) {
    for (const float value : interleaved) samples.insert(samples.end(), audio_.channels, value);
  } else if (audio_.channels == 1) {
    for (int64_t frame = 0; frame < count; ++frame) {
      double sum = 0;
      for (const float value : interleaved.subspan(frame * channels, channels)) sum += value;
      samples.push_back(static_cast<float>(sum / static_cast<double>(channels)));
    }
  } else {
    fail_input(
        "channels: it has {}, but {} are wanted; only mono is copied to several, and "
        "several are mixed only to mono",
        channels, audio_.channels);
  }
  frames_ += count;
  if (!sink_) return;
  sink_(samples, sample_rate);
  samples.clear();
}

Audio Downmix::finish() {
  if (frames_ == 0) fail_input("empty: it has a header but no samples");
  if (audio_.channels == 1 || sink_) return std::move(audio_);
  audio_.samples = transposed_samples(audio_.samples, frames_);
  return std::move(audio_);
}

Audio decode_audio(std::string_view bytes, const DecodeLimits& limits, int64_t channels) {
  Downmix out(limits, channels);
  decode_any_audio(bytes, out);
  return out.finish();
}

Audio decode_audio(const InputFile& file, const DecodeLimits& limits, int64_t channels) {
  const Format format = sniff_format(file);
  if (!is_for_ffmpeg(format)) return decode_audio(read_media(file, limits), limits, channels);
  Downmix out(limits, channels);
  decode_with_ffmpeg(file, format, out);
  return out.finish();
}

void decode_audio_blocks(std::string_view bytes, int64_t channels, const AudioSink& take) {
  Downmix out({.max_bytes = INT64_MAX}, channels, take);
  decode_any_audio(bytes, out);
  out.finish();
}

Audio read_audio(const fs::path& file, const DecodeLimits& limits, int64_t channels) {
  return decode_file(file, [&](auto& in) { return decode_audio(in, limits, channels); });
}

Audio with_channels(Audio audio, int64_t channels) {
  if (audio.channels == channels) return audio;
  Downmix out({.max_bytes = INT64_MAX}, channels);
  out.add(transposed_samples(audio.samples, audio.channels), audio.channels, audio.sample_rate);
  return out.finish();
}

Audio audio_segment(const Audio& whole, double offset, std::optional<double> duration) {
  constexpr double kMostOvershoot = 0.1;
  const auto rate = static_cast<double>(whole.sample_rate);
  const auto frames = static_cast<double>(whole.frames());
  const double first = std::round(offset * rate);
  const double count = duration ? std::round(*duration * rate) : frames - first;
  // The condition is negated so that NaN fails too.
  if (!(first >= 0 && first < frames && first + count <= frames + (kMostOvershoot * rate))) {
    fail_input("out of range: the segment is from {:g} s to {:g} s, but the file lasts {:g} s",
               offset, duration ? offset + *duration : std::max(offset, frames / rate),
               frames / rate);
  }
  if (count < 1) fail_input("empty: the segment lasts {:g} s", duration.value_or(0));
  const auto length = static_cast<int64_t>(std::min(count, frames - first));
  Audio part{whole.sample_rate, {}, whole.source_channels, whole.channels};
  part.samples.reserve(length * whole.channels);
  for (int64_t channel = 0; channel < whole.channels; ++channel) {
    const float* start = &whole.samples[(channel * whole.frames()) + static_cast<int64_t>(first)];
    part.samples.insert(part.samples.end(), start, start + length);
  }
  return part;
}

Audio resample(Audio audio, int64_t sample_rate, const DecodeLimits& limits) {
  if (sample_rate == audio.sample_rate) return audio;
  const auto from = static_cast<double>(audio.sample_rate);
  const auto to = static_cast<double>(sample_rate);
  const double length = std::round(static_cast<double>(audio.frames()) * to / from);
  check_byte_limit("resampled, it would take",
                   length * static_cast<double>(audio.channels * sizeof(float)), limits);
  if (length < 1) {
    fail_input("empty: its {} samples at {} Hz make none at {} Hz", audio.frames(),
               audio.sample_rate, sample_rate);
  }
  const auto frames = static_cast<int64_t>(length);
  std::vector<float> samples(frames * audio.channels);
  const soxr_quality_spec_t quality = soxr_quality_spec(SOXR_HQ, 0);
  for (int64_t channel = 0; channel < audio.channels; ++channel) {
    const soxr_error_t error =
        soxr_oneshot(from, to, 1, &audio.samples[channel * audio.frames()], audio.frames(), nullptr,
                     &samples[channel * frames], frames, nullptr, nullptr, &quality, nullptr);
    if (error != nullptr) {
      fail_input("cannot resample {} Hz to {} Hz: {}", audio.sample_rate, sample_rate, error);
    }
  }
  audio.sample_rate = sample_rate;
  audio.samples = std::move(samples);
  return audio;
}

}  // namespace lockstep
