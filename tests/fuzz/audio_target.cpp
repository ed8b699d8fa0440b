// An input is a sound file. WAV, ID3 tags, Ogg pages and the sizes in the other containers are
// parsed by lockstep; the codecs behind them are not instrumented, so the fuzzer does not dwell
// there.
#include <sndfile.h>

#include <algorithm>
#include <cmath>

#include "fuzz/target.h"
#include "media/audio.h"
#include "media/containers.h"

namespace lockstep::fuzz {
namespace {

bool run_audio(std::string_view input) {
  if (is_for_ffmpeg(sniff_format(input))) return false;  // containers_target.cpp has these.
  Audio audio;
  if (!accepts([&] { audio = decode_audio(input, kSmallLimits); })) return false;
  require(audio.sample_rate > 0 && audio.source_channels > 0, "sound has a rate and a channel");
  require(!audio.samples.empty() && std::ssize(audio.samples) * 4 <= kSmallLimits.max_bytes,
          "the length is within the limits");
  require(std::ranges::all_of(audio.samples, [](float x) { return std::abs(x) <= kMaxAudioPeak; }),
          "samples are finite and in range");
  const Audio again = decode_audio(encode_wav(audio));
  require(again.sample_rate == audio.sample_rate && again.samples == audio.samples,
          "sound reads back");
  return true;
}

std::string sound_seed(int format, int channels = 1) {
  const fs::path file = scratch_folder() / "seed";
  const std::vector<float> samples = {0, 0.5F, -0.25F, 0.75F, -0.5F, 0.125F};
  SF_INFO info{.samplerate = 8000, .channels = channels, .format = format};
  SNDFILE* sound = sf_open(file.c_str(), SFM_WRITE, &info);
  require(sound != nullptr, sf_strerror(nullptr));
  sf_write_float(sound, samples.data(), std::ssize(samples));
  sf_close(sound);
  return read_file(file);
}

std::vector<std::string> audio_seeds() {
  const std::string tag = "ID3" + big(1, {3, 0, 0, 0, 0, 0, 2, 0, 0});
  const std::string silent_mp3_frame = big(4, {0xffe318c0}) + std::string(68, '\0');
  return {sound_seed(SF_FORMAT_WAV | SF_FORMAT_PCM_16, 2),
          sound_seed(SF_FORMAT_WAV | SF_FORMAT_DOUBLE | SF_ENDIAN_BIG),
          sound_seed(SF_FORMAT_WAV | SF_FORMAT_ULAW),
          sound_seed(SF_FORMAT_WAV | SF_FORMAT_IMA_ADPCM),
          sound_seed(SF_FORMAT_WAVEX | SF_FORMAT_PCM_24, 3),
          sound_seed(SF_FORMAT_RF64 | SF_FORMAT_FLOAT),
          tag + sound_seed(SF_FORMAT_WAV | SF_FORMAT_PCM_U8),
          sound_seed(SF_FORMAT_AIFF | SF_FORMAT_PCM_16),
          sound_seed(SF_FORMAT_AU | SF_FORMAT_PCM_16),
          sound_seed(SF_FORMAT_W64 | SF_FORMAT_PCM_16),
          sound_seed(SF_FORMAT_NIST | SF_FORMAT_PCM_16),
          sound_seed(SF_FORMAT_FLAC | SF_FORMAT_PCM_16),
          sound_seed(SF_FORMAT_OGG | SF_FORMAT_OPUS),
          tag + repeated(silent_mp3_frame, 4)};
}

}  // namespace

Target audio_target() {
  using namespace std::string_view_literals;
  return {"audio",
          run_audio,
          audio_seeds,
          {"RIFF", "RIFX", "BW64", "fmt ", "data", "ds64", "LIST", "OggS", "\177FLAC", "ID3", "TAG",
           "\xfe\xff", "\x55\0"sv, "\0\0\0\0"sv, "\xff\xff\xff\xff", "\xff\xff\xff\x7f"}};
}

}  // namespace lockstep::fuzz
