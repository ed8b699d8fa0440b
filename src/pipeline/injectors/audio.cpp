// Injectors for waveforms.

#include <ATen/ATen.h>

#include "media/tensor/mel.h"
#include "pipeline/injectors/common.h"

namespace lockstep {
namespace {

class MelInjector final : public UnaryInjector {
 public:
  explicit MelInjector(std::string preset) { options_.preset = std::move(preset); }

  void declare(Options& o) override {
    UnaryInjector::declare(o);
    options_.declare(o);
  }
  void validate() override {
    options_.validate();
    mel_ = MelTransform(options_.settings());
  }
  std::optional<int64_t> sample_rate() const override { return mel_.settings().sample_rate; }

  void run(State& state, const Context& context) const override {
    mel_.check_rate(in_, state.sample_rate(in_));
    UnaryInjector::run(state, context);
  }

 private:
  bool keeps_sample_rate() const override { return false; }
  at::Tensor apply(const at::Tensor& x, const Context& /*context*/) const override {
    if (x.dim() != 2 && (x.dim() != 3 || x.size(1) != 1)) {
      fail_shape(in_, x, "mono audio, [B, L] or [B, 1, L] (for_each takes channels one by one)");
    }
    return mel_(x.flatten(1));
  }

  MelOptions options_;
  MelTransform mel_;
};

}  // namespace

void register_audio_injectors(Registry<Injector>& all) {
  all.add<MelInjector>("mel_spectrogram", "Turns audio into a mel spectrogram [B, bands, frames].",
                       "tacotron");
  all.add<MelInjector>("torch_mel_spectrogram", "The same, with torchaudio's preset by default.",
                       "torchaudio");
}

}  // namespace lockstep
