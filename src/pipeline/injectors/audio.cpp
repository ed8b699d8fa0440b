// Injectors for waveforms.

#include <ATen/ATen.h>

#include <numeric>

#include "pipeline/injectors/common.h"
#include "pipeline/injectors/number_file.h"
#include "pipeline/padded_audio.h"
#include "pipeline/true_lengths.h"
#include "signal/mel.h"
#include "signal/sinc_resampler.h"

namespace lockstep {
namespace {

class MelInjector final : public InOutInjector {
 public:
  explicit MelInjector(std::string preset) { options_.preset = std::move(preset); }

  void declare(Options& o) override {
    InOutInjector::declare(o);
    options_.declare(o);
    o.add("mel_norm_file", norm_file_,
          "A positive divisor for each band: an NPY file, or `norm` in a safetensors file.");
  }
  void validate() override {
    options_.validate();
    mel_ = MelTransform(options_.settings());
    if (!norm_file_.given()) return;
    const at::Tensor& norms = norm_file_.rows();
    if (norms.size(1) != mel_.settings().bands) {
      fail_option("mel_norm_file", "must hold {} numbers, one for each band, but holds {}",
                  mel_.settings().bands, norms.size(1));
    }
    if (norms.min().item<double>() <= 0) {
      fail_option("mel_norm_file",
                  "must hold positive numbers, but band {} has {}; to standardise the bands, use "
                  "frequency_bin_normalize",
                  norms.argmin().item<int64_t>(), norms.min().item<double>());
    }
    norms_ = ConstantTensor(norms.t());
  }
  std::optional<int64_t> sample_rate() const override { return mel_.settings().sample_rate; }

  void run(State& state, const Context& /*context*/) const override {
    mel_.check_rate(in_, state.sample_rate(in_));
    const at::Tensor x = state.tensor(in_);
    if (x.dim() != 2 && (x.dim() != 3 || x.size(1) != 1)) {
      fail_shape(in_, x, "mono audio, [B, L] or [B, 1, L] (for_each takes channels one by one)");
    }
    const at::Tensor audio = x.flatten(1);
    Padding padding = state.padding(in_);
    if (!padding.empty()) padding = {1, padding.lengths_along(x, x.dim() - 1), x.size(-1)};
    const PaddedFrames frames(mel_.settings().stft, audio, padding);
    const at::Tensor mel = frames(audio, mel_);
    state.set(out_, norms_.defined() ? mel / norms_.like(mel) : mel);
    if (!padding.empty()) state.set_padding(out_, frames.result_padding());
  }

 private:
  MelOptions options_;
  NumberFile norm_file_{{"norm"}};
  MelTransform mel_;
  ConstantTensor norms_;
};

void declare_clip_lengths(Options& o, TrueLengths& lengths) {
  o.add("lengths", lengths.key,
        "The key of each clip's true length; by default IN_length, or where its padding starts.");
}

at::Tensor clip_lengths(const TrueLengths& lengths, const State& state, const std::string& key) {
  const at::Tensor& audio = state.tensor(key);
  if (audio.dim() < 2 || audio.numel() == 0) fail_shape(key, audio, "audio, [B, ..., L]");
  return lengths.along(state, key, audio.dim() - 1);
}

// Says where the clips of `key` end. With `as_key`, that also becomes KEY_length.
void set_true_lengths(State& state, const std::string& key, const at::Tensor& lengths,
                      bool as_key) {
  const at::Tensor audio = state.tensor(key);
  state.set_padding(key, {audio.dim() - 1, lengths, audio.size(-1)});
  if (as_key) set_length_key(state, key, lengths);
}

class AudioResample final : public InOutInjector {
 public:
  void declare(Options& o) override {
    constexpr double kHighest = SincResampler::kHighestRate;
    declare_keys(o, "Audio [B, ..., L].",
                 "The key to write; OUT_length gets the new true lengths.");
    o.add("input_sample_rate", from_, "In hertz.").required().at_least(1).at_most(kHighest);
    o.add("output_sample_rate", to_, "In hertz.").required().at_least(1).at_most(kHighest);
    declare_clip_lengths(o, lengths_);
  }
  void validate() override { resample_ = SincResampler(from_, to_); }
  std::vector<std::string> inputs(int64_t /*step*/) const override {
    return lengths_.added_to({in_});
  }
  std::vector<std::string> outputs() const override { return {out_, out_ + "_length"}; }
  std::optional<int64_t> sample_rate() const override { return from_; }

  void run(State& state, const Context& /*context*/) const override {
    if (const auto rate = state.sample_rate(in_); rate && *rate != from_) {
      fail_input("'{}' is audio of {} Hz, but input_sample_rate is {}", in_, *rate, from_);
    }
    const at::Tensor lengths = resample_.length(clip_lengths(lengths_, state, in_));
    state.set(out_, resample_(state.padding(in_).fill(state.tensor(in_))), to_);
    set_true_lengths(state, out_, lengths, /*as_key=*/true);
  }

 private:
  int64_t from_ = 1;
  int64_t to_ = 1;
  TrueLengths lengths_;
  SincResampler resample_;
};

class RandomAudioCrop final : public Injector {
 public:
  void declare(Options& o) override {
    o.add("in", in_, "Audio [B, ..., L], then any keys to cut at the same time.").required();
    o.add("out", out_,
          "A key for each of them; after the first, OUT_start and OUT_length say what was cut.")
        .required();
    o.add("crop_size", size_, "The samples to keep.").required().at_least(1);
    o.add("hop_length", hops_,
          "For each key, the samples in one element of its last dimension, such as [1, 256] for "
          "audio and its mel. Crops start on a multiple of all of them. By default all are 1.")
        .at_least(1);
    o.add("short_clips", short_clips_, "What becomes of a clip that is shorter than the crop.")
        .one_of({"pad", "repeat", "error"});
    declare_clip_lengths(o, lengths_);
  }
  void validate() override {
    out_.require_one_for_each(in_);
    if (hops_.empty()) hops_.assign(in_.size(), 1);
    if (hops_.size() != in_.size() || hops_.front() != 1) {
      fail_option("hop_length", "must list a hop for each key of 'in', starting with 1, but is {}",
                  format_shape(hops_));
    }
    for (const int64_t hop : hops_) {
      if (size_ % hop != 0) {
        fail_option("crop_size", "must be a multiple of the hop {}, but is {}", hop, size_);
      }
      grid_ = std::lcm(grid_, hop);
    }
  }
  std::vector<std::string> inputs(int64_t /*step*/) const override {
    return lengths_.added_to(in_);
  }
  std::vector<std::string> outputs() const override {
    return concat_keys(out_.names, {out_.names[0] + "_start", out_.names[0] + "_length"});
  }

  // Lengths that a network made stay on its device, and are waited for only to be checked.
  void run(State& state, const Context& context) const override {
    const at::Tensor lengths = clip_lengths(lengths_, state, in_.front());
    if (short_clips_ == "error" && lengths.min().item<int64_t>() < size_) {
      fail_input("'{}' has a clip of {} samples, but crop_size is {}; see short_clips", in_.front(),
                 lengths.min().item<int64_t>(), size_);
    }
    std::vector<double> draws;
    for (int64_t b = 0; b < lengths.size(0); ++b) {
      draws.push_back(Random(context.key.fold(b)).uniform());
    }
    const at::Tensor choices = (lengths - size_).clamp_min(0).div(grid_, "floor") + 1;
    const at::Tensor starts = (on_device(draws, lengths.device()) * choices).to(at::kLong) * grid_;

    const State before = state;
    const at::Tensor device_starts = to_device_of(starts, before.tensor(in_.front()));
    const at::Tensor device_lengths = to_device_of(lengths, device_starts);
    const at::Tensor kept =
        short_clips_ == "repeat" ? at::full_like(lengths, size_) : lengths.clamp_max(size_);
    for (size_t i = 0; i < in_.size(); ++i) {
      state.set(out_.names[i], cut(before, i, device_starts, device_lengths),
                before.sample_rate(in_[i]));
      set_true_lengths(state, out_.names[i],
                       i == 0 ? kept : (kept + (hops_[i] - 1)).div(hops_[i], "floor"), i == 0);
    }
    state.set(out_.names.front() + "_start", device_starts);
  }

 private:
  at::Tensor cut(const State& state, size_t which, const at::Tensor& starts,
                 const at::Tensor& lengths) const {
    const at::Tensor& x = state.tensor(in_[which]);
    const int64_t hop = hops_[which];
    const int64_t whole = state.tensor(in_.front()).size(-1) / hop;
    const int64_t most = hop == 1 ? whole : whole + 1;  // Centred framing has one frame more.
    if (x.dim() < 2 || x.size(0) != starts.size(0) || x.size(-1) < std::max<int64_t>(whole, 1) ||
        x.size(-1) > most) {
      fail_shape(in_[which], x,
                 fmt::format("[{}, ..., {}] to match '{}' at a hop_length of {}", starts.size(0),
                             whole, in_.front(), hop));
    }
    const int64_t last = x.dim() - 1;
    const at::Tensor index =
        starts.div(hop, "floor").unsqueeze(1) + at::arange(size_ / hop, starts.options());
    if (short_clips_ == "repeat") {
      // Every key repeats after the same time, and so stays aligned.
      const at::Tensor cycle = (lengths.div(grid_, "floor") * (grid_ / hop)).clamp_min(1);
      return gather_per_sample(x, last, index.remainder(cycle.unsqueeze(1)));
    }
    const at::Tensor beyond = index * hop >= lengths.unsqueeze(1);
    return gather_per_sample(x, last, index.clamp_max(x.size(-1) - 1))
        .masked_fill(along_dim(beyond.logical_or(index >= x.size(-1)), x, last), 0);
  }

  std::vector<std::string> in_;
  OutputKeys out_;
  int64_t size_ = 1;
  std::vector<int64_t> hops_;
  int64_t grid_ = 1;
  std::string short_clips_ = "pad";
  TrueLengths lengths_;
};

}  // namespace

void register_audio_injectors(Registry<Injector>& all) {
  all.add<MelInjector>("mel_spectrogram", "Turns audio into a mel spectrogram [B, bands, frames].",
                       "tacotron");
  all.add<MelInjector>("torch_mel_spectrogram",
                       "A mel spectrogram in torchaudio's convention by default.", "torchaudio");
  all.add<AudioResample>("audio_resample", "Changes the rate of audio with a windowed sinc.");
  all.add<RandomAudioCrop>("random_audio_crop", "Cuts each clip at a random place of its own.");
}

}  // namespace lockstep
