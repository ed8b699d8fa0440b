#pragma once

#include <string>
#include <vector>

#include "models/flowavenet/block.h"
#include "nn/recompute.h"

namespace lockstep::flowavenet {

/// FloWaveNet (Kim et al., "FloWaveNet: A Generative Flow for Raw Audio", 2019), under the names of
/// its authors' checkpoints. Audio and noise are [batch, 1, samples]; a mel spectrogram is
/// [batch, bands, samples / hop], and one more frame, as a centred STFT gives, is dropped.
///
///   forward(audio, mel)                           log_p and logdet: scalars, in nats a sample
///   synthesize(mel, temperature = 0.8, length)    audio of hop * frames samples, or of `length`
///   encode(audio, mel), decode(z, mel)            the flow from audio to noise, and its inverse
class FloWaveNet : public NativeNetwork, public Segmented {
 public:
  /// Long clips are decoded in overlapping windows of about this many samples, to bound the memory.
  static constexpr int64_t kWindow = int64_t{1} << 17;

  FloWaveNet(const Config& config, const Init& init);

  bool initializes_from_data() const override { return true; }
  void initialize(const std::string& method, const std::vector<Values>& arguments,
                  const SumOverMicroBatches& sum, const std::vector<std::string>& loaded) override;
  std::vector<std::string> methods() const override;
  std::vector<std::string> argument_names(const std::string& method) const override;
  Values call(const std::string& method, const Values& arguments) override;

  /// These implement `call`'s methods, on arguments that `call` has checked.
  Encoding start(const at::Tensor& audio, const at::Tensor& mel) const;
  const std::vector<Block>& blocks() const { return blocks_; }
  at::Tensor decode(const at::Tensor& z, const at::Tensor& mel, int64_t window = kWindow) const;

 private:
  struct Clip {
    at::Tensor samples;
    at::Tensor mel;
  };
  at::Tensor checked_mel(const Value& value) const;
  Clip checked_clip(const std::string& method, const Values& arguments) const;

  Encoding run_blocks(const Clip& clip) const;
  Values likelihood(const Clip& clip) const;
  at::Tensor encode(const Clip& clip) const;
  at::Tensor decode_at_once(at::Tensor z, const at::Tensor& mel) const;
  at::Tensor synthesize(const Values& arguments) const;

  Config config_;
  at::TensorOptions options_;
  std::vector<Block> blocks_;
  Upsampler upsampler_;
};

}  // namespace lockstep::flowavenet
